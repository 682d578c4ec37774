"""What is particular to GPUs. Tests marked `on_both`, in other files, check their results."""

import json
import re

import pytest
import torch

import plait
from checkpoints import random_ids, write_model
from devices import BUILT_MODULE, CALLERS_STREAM, STAND_IN, Tally, needs_real_gpu, needs_stand_in, on_gpu
from plait import _native, ops
from processes import error_line, run_plait, run_python
from reference import Reference
from waiting import POSITIONS

ENDLESS = {"eos_token_id": []}


def test_cuda_requests_come_and_go_around_replayed_steps(tiny):
    cpu, gpu = (plait.Generator(tiny, device=device, max_batch_size=3, prefill_chunk=40) for device in ("cpu", "cuda"))
    shared = random_ids(120)  # The lengths then pass 128, where a step's shape changes.
    work = [
        (shared, {"max_new_tokens": 14}),
        (shared[:70], {"max_new_tokens": 9, "num_beams": 2}),
        (random_ids(3, 1), {"max_new_tokens": 5, "repetition_penalty": 1.5}),
        ([*shared, 7], {"max_new_tokens": 11, "do_sample": True, "seed": 1, "top_p": 0.9}),
        ([5, 6, 7] * 4, {"max_new_tokens": 8, "prompt_lookup_num_tokens": 3}),
    ]
    for _ in range(2):
        requests = [[each.submit(prompt, **options, **ENDLESS) for prompt, options in work] for each in (cpu, gpu)]
        for expected, found in zip(*requests, strict=True):
            assert found.result().tokens == expected.result().tokens
            assert found.result().log_probs == pytest.approx(expected.result().log_probs, abs=2e-4)
    assert gpu.stats().reused_tokens > 0


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "t5", "bart", "mixtral", "gemma3_text", "lfm2"])
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_cuda_16_bit_decoding_is_as_close_as_pytorchs(tmp_path, family, dtype):
    reference, prompt = Reference(write_model(tmp_path, family)), random_ids(37)
    generator = plait.Generator(tmp_path, weight_dtype=dtype, device="cuda")
    result = generator.submit(prompt, max_new_tokens=12, **ENDLESS).result()
    exact = torch.tensor(reference.target_log_probs(prompt, result.tokens))
    reference.model.to({"bf16": torch.bfloat16, "f16": torch.float16}[dtype])
    theirs = torch.tensor(reference.target_log_probs(prompt, result.tokens))
    assert (torch.tensor(result.log_probs) - exact).norm() < 2 * (theirs - exact).norm()


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_cuda_quantises_as_closely_as_the_cpu(tmp_path, dtype):
    model, ids = write_model(tmp_path, hidden_size=64, num_attention_heads=2, num_hidden_layers=1), random_ids(100)
    exact = torch.tensor(Reference(model).log_probs(ids))
    generators = [plait.Generator(model, weight_dtype=dtype, device=device) for device in ("cpu", "cuda")]
    cpu, gpu = ((torch.tensor(each.log_probs([ids])[0]) - exact).norm() for each in generators)
    assert gpu < 1.25 * cpu


@needs_stand_in
def test_cuda_steps_replay_as_graphs_and_only_tokens_come_back(tiny):
    generator, tally = plait.Generator(tiny, device="cuda:1"), Tally.live()
    tally.graph_launches = tally.bytes_to_host = 0
    generator.generate([random_ids(5)], max_new_tokens=20, do_sample=True, repetition_penalty=1.2, **ENDLESS)
    # One step is the prefill, and the first to decode allocates.
    assert (tally.graph_launches, tally.bytes_to_host, tally.last_gpu) == (18, 20 * 8, 1)


@needs_stand_in
def test_cuda_graphs_can_be_turned_off(tiny, monkeypatch):
    generator, tally = plait.Generator(tiny, device=torch.device("cuda")), Tally.live()
    expected = generator.generate([[5]], max_new_tokens=6, **ENDLESS)
    monkeypatch.setenv("PLAIT_CUDA_GRAPHS", "0")
    tally.graph_launches = 0
    assert (generator.generate([[5]], max_new_tokens=6, **ENDLESS), tally.graph_launches) == (expected, 0)


def test_cuda_tuning_stores_winners_that_all_give_the_result(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = write_model(tmp_path / "model", "gpt2", n_embd=6, n_inner=6, n_layer=1, vocab_size=18)
    process = run_plait("tune", model, "--device", "cuda", "--json")
    assert process.returncode == 0, process.stderr
    (file,) = (tmp_path / "plait").glob("tuning-cuda-0.json")
    stored, prompt = json.loads(file.read_text()), [token % 18 for token in random_ids(70)]
    for variant in (1, 2, 9):
        file.write_text(json.dumps(stored | {"winners": {shape: [variant] * 3 for shape in stored["winners"]}}))
        found = plait.Generator(model, device="cuda").log_probs([prompt])[0]
        assert found == pytest.approx(Reference(model).log_probs(prompt), abs=2e-4)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"kv_dtype": "int8"}, "kv_dtype must be f32, bf16 or f16 on a GPU"),
        ({"device": "cuda:99"}, "there is no cuda:99"),
        ({"device": "cuda:"}, 'such as "cuda:1", got "cuda:"'),
        ({"device": "cuda:-1"}, "numbered GPU"),
    ],
)
def test_cuda_settings_that_cannot_be(tiny, settings, words):
    with pytest.raises(ValueError, match=words):
        plait.Generator(tiny, **{"device": "cuda"} | settings)


MACHINES = [
    ({"STAND_IN_DRIVER": "0"}, "no NVIDIA driver was found"),
    ({"STAND_IN_DRIVER": "12040"}, "driver runs CUDA 12.4, but Plait was built with CUDA 13"),
    ({"STAND_IN_GPUS": "0"}, "finds no GPU"),
    ({"STAND_IN_ARCHITECTURE": "75"}, "is sm_75, but Plait needs sm_80"),
    ({"STAND_IN_MEMORY": "1000000"}, "of GPU memory as f32, but 976.6 KiB is available"),
    ({"STAND_IN_GOOD_LAUNCHES": "10"}, "unspecified launch failure"),
    ({"PLAIT_CUDA_MODULE": "missing.so"}, "cannot be loaded: missing.so"),
    (
        {"PLAIT_CUDA_MODULE": "", "CUDA_VISIBLE_DEVICES": ""},
        "NVIDIA driver" if BUILT_MODULE.exists() else "has no CUDA back end",
    ),
]


@pytest.mark.parametrize(("machine", "words"), MACHINES, ids=str)
def test_cuda_on_a_machine_that_cannot_run_it(tiny, machine, words):
    environment = {"PLAIT_CUDA_MODULE": str(STAND_IN)} | machine
    assert words in error_line(run_plait("generate", tiny, "Hi", "--device", "cuda", env=environment))


def test_cuda_kernel_that_faults_while_text_streams(tiny):
    environment = {"PLAIT_CUDA_MODULE": str(STAND_IN), "STAND_IN_GOOD_LAUNCHES": "110"}
    process = run_plait("generate", tiny, "Hi", "--device", "cuda", env=environment)
    assert (process.returncode, process.stdout[-1:]) == (1, "\n")
    assert re.fullmatch(r"plait: .*CUDA failed while .*: unspecified launch failure\n", process.stderr)


@needs_stand_in
def test_cuda_memory_that_runs_out_fails_the_request_alone(tiny, monkeypatch):
    generator = plait.Generator(tiny, device="cuda")
    expected = generator.generate([[5]], max_new_tokens=4)
    with monkeypatch.context() as patch:
        patch.setenv("STAND_IN_MEMORY", "0")
        with pytest.raises(plait.OutOfMemoryError, match=r"could not allocate .* on the GPU, which has 0"):
            generator.generate([random_ids(100)])
    assert generator.generate([[5]], max_new_tokens=4) == expected


@needs_stand_in
def test_cuda_loads_generates_and_closes_while_another_thread_captures_a_graph(tiny, monkeypatch):
    expected = plait.Generator(tiny, device="cuda").generate([[5]], max_new_tokens=4)
    monkeypatch.setenv("STAND_IN_ANOTHER_THREAD_CAPTURES", "1")
    generator = plait.Generator(tiny, device="cuda")
    assert generator.generate([[5]], max_new_tokens=4) == expected
    del generator
    assert Tally.live().spoilt_captures == 0


def test_cuda_default_cache_is_half_of_the_memory_or_what_a_batch_could_use(tiny):
    program = """
import os, sys, plait
for mebibytes, batch in [(320, 64), (8192, 1), (8192, 32)]:
    os.environ["STAND_IN_MEMORY"] = str(mebibytes << 20)
    info = plait.Generator(sys.argv[1], device="cuda", max_batch_size=batch).info
    print(info.kv_memory)
print(info.kv_bytes_per_token)
"""
    printed = run_python(program, tiny, env={"PLAIT_CUDA_MODULE": str(STAND_IN)})
    scarce, for_beams, for_batch, per_token = map(int, printed.split())
    assert 124 << 20 < scarce < 126 << 20  # 64 MiB and a step's activations are kept, and the model is tiny.
    assert for_beams == pytest.approx(1 << 30, rel=1e-4)
    assert 1 << 30 < 32 * POSITIONS * per_token <= for_batch < 1.001 * 32 * POSITIONS * per_token


def test_cuda_in_info():
    def info(**machine):
        return json.loads(run_plait("info", "--json", env={"PLAIT_CUDA_MODULE": str(STAND_IN)} | machine).stdout)

    found, none = info(), info(STAND_IN_DRIVER="0")
    assert (found["devices"], found["cuda"]["gpus"][0]) == (["cpu", "cuda:0", "cuda:1"], "Stand-in, sm_80, 1 GiB")
    assert (none["devices"], none["cuda"]["built"]) == (["cpu"], "CUDA 13.0 for the host")
    assert "no NVIDIA driver" in none["cuda"]["problem"]


Q, X = torch.ones(1, 2, 1, 8), torch.ones(2, 8)
IDS = torch.zeros(2, 1, dtype=torch.int64)
REFUSED = {
    "attention: k_prefix is not": lambda: ops.attention(Q, Q, Q, k_prefix=Q[0], v_prefix=Q[0]),
    "attention: p_scale is not": lambda: ops.attention(Q, Q, Q, p_scale=2.0),
    "attention: a quantised k is not": lambda: ops.attention(Q, ops.quantize(Q, "int8"), Q),
    "attention: quant is not": lambda: ops.attention(Q, Q, Q, quant=ops.StaticQuant(1.0)),
    "grouped_matmul: a quantised w is not": lambda: ops.grouped_matmul(X, ops.quantize(X.T[None], "int8"), [2]),
    "ffn: quant is not": lambda: ops.ffn(X, X.T, X, quant=ops.StaticQuant(1.0)),
    "moe_permute: quant is not": lambda: ops.moe_permute(X, IDS, 1, quant="dynamic"),
    "expert_ids must be from -1 to 0, got 1 at": lambda: ops.moe_permute(X, IDS + 1, 1),
    "block_table must be from 0 to 0, got 1": lambda: ops.paged_attention(Q, Q, Q, IDS[:1] + 1, [2]),
    "kv_lens must be from 0 to 2, got 3": lambda: ops.attention(Q, Q, Q, kv_lens=[3]),
}


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("words", REFUSED)
def test_operators_name_what_they_refuse(device, words):
    with pytest.raises(ValueError, match=words):
        REFUSED[words]()


def test_cuda_tensors_never_fall_back_to_the_cpu(monkeypatch):
    monkeypatch.setattr(_native.ops, "quantize", on_gpu(_native.ops.quantize))
    with pytest.raises(ValueError, match="GPU"):
        ops.quantize(X, "int8")


@needs_stand_in
def test_cuda_operators_use_the_callers_stream_on_their_tensors_gpu(monkeypatch):
    rope = _native.ops.rope
    monkeypatch.setattr(_native.ops, "rope", on_gpu(rope, lambda name: 1))
    ops.rope(X, X, X)
    assert (Tally.live().last_stream, Tally.live().last_gpu) == (CALLERS_STREAM + 1, 1)
    for gpus, words in [
        ({"x": 0, "cos": 1}, "cos must be on cuda:0 like the rest"),
        ({"x": 0, "out": 0}, "rope: cos must be on the GPU"),
        ({"cos": 0}, "rope: cos must be on the CPU"),
    ]:
        monkeypatch.setattr(_native.ops, "rope", on_gpu(rope, gpus.get))
        with pytest.raises(ValueError, match=words):
            ops.rope(X, X, X)


@needs_stand_in
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_callers_graph_cannot_capture_copies_from_the_host(device, monkeypatch):
    monkeypatch.setenv("STAND_IN_CALLER_CAPTURES", "1")
    torch.testing.assert_close(ops.ffn(X, X.T, X, activation="relu"), X @ X.T @ X)
    two = Q.expand(2, -1, -1, -1)
    for call in (lambda: ops.attention(two, two, two, kv_lens=[1, 2]), lambda: ops.moe_permute(X, IDS, 1)):
        with pytest.raises(plait.Error, match="no CUDA graph can capture it"):
            call()


@needs_real_gpu
def test_cuda_tensors_of_pytorchs_under_its_streams_and_autocast():
    q = torch.randn(2, 300, 4, 64)
    expected = ops.attention(*[q.bfloat16()] * 3, causal=True)
    with torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda", torch.bfloat16):
        late = torch.zeros_like(q, device="cuda")
        given = q.cuda()
        torch.cuda._sleep(10**8)  # On any other stream, attention would read the zeros.
        late += given
        found = ops.attention(late, late, late, causal=True).cpu()
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0.02)
