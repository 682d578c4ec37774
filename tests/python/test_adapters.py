"""LoRA adapters, merged and side by side, against PEFT."""

import json
import shlex
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import plait
from adapters import write_adapter
from checkpoints import VOCAB_SIZE, edit_json, random_ids, write_model
from comm.ranks import on_threads
from devices import name_of, on_both
from processes import call_plait, error_line
from reference import assert_same_results
from serve.servers import serving

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
PROMPT, TARGET = random_ids(40), random_ids(9, seed=1)
EXACT = {"weight_dtype": "f32", "kv_dtype": "f32"}
PATTERNS = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 20, r"0\..*v_proj": 1}}

EXPERTS = {
    "target_modules": ["o_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj", "router.weight", "gate.weight"],
    "alpha_pattern": {"1.mlp.experts.down_proj": 20, "gate.weight": 2},
}


def scores(generator, **options):
    return generator.log_probs([PROMPT], [TARGET], **options)[0]


def assert_equals_peft(got, reference):
    assert got == pytest.approx(reference.target_log_probs(PROMPT, TARGET), abs=2e-4)


@on_both(
    "family,config",
    [
        ("llama", PATTERNS),
        ("llama", {"use_rslora": True, "modules_to_save": ["lm_head", "norm"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama", {"vocabulary": VOCAB_SIZE + 3, "modules_to_save": ["embed_tokens", "lm_head"]}),
        ("qwen2", {"bias": "all"}),
        ("gemma3_text", {"target_modules": ["embed_tokens", "o_proj"]}),
        ("gemma3_text", {"target_modules": ["lm_head"]}),
        ("gemma3_text", {"vocabulary": VOCAB_SIZE + 3}),
        ("gemma3", {}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("deepseek_v3", {"target_modules": ["kv_b_proj", "q_a_proj"]}),
        ("t5", {}),
        ("t5", {"vocabulary": VOCAB_SIZE + 3}),
        ("bart", {"vocabulary": VOCAB_SIZE + 3}),
        ("gpt_neox", {"modules_to_save": ["lm_head"]}),
        ("phi", {"vocabulary": VOCAB_SIZE + 3}),
        ("gptj", {"vocabulary": VOCAB_SIZE + 3, "modules_to_save": ["lm_head", "wte"]}),
        ("bart", {"trainable_token_indices": {"decoder.embed_tokens": TARGET[:3]}}),
        ("bart", {"trainable_token_indices": {"encoder.embed_tokens": PROMPT[:3]}}),
        ("t5", {"trainable_token_indices": [PROMPT[3], TARGET[2]]}),
    ],
    sample=0,
)
def test_merged(tmp_path, family, config):
    base = write_model(tmp_path / "base", family)
    reference = write_adapter(tmp_path / "adapter", base, **config)
    assert_equals_peft(scores(plait.Generator(base, adapter=tmp_path / "adapter", **EXACT)), reference)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        {"trainable_token_indices": [PROMPT[3], TARGET[2]]},
        {"trainable_token_indices": {"embed_tokens": PROMPT[:2], "lm_head": TARGET[:3]}},
        {"trainable_token_indices": {"lm_head": TARGET[:3]}},
        {"trainable_token_indices": {"embed_tokens": [VOCAB_SIZE + 1, PROMPT[0]]}, "vocabulary": VOCAB_SIZE + 3},
        {"ensure_weight_tying": True, "modules_to_save": ["embed_tokens"]},
        {"ensure_weight_tying": True, "target_modules": ["embed_tokens"]},
    ],
    ids=name_of,
)
def test_trained_tokens_and_tying(tmp_path, config, tied):
    base = write_model(tmp_path / "base", tie_word_embeddings=tied)
    reference = write_adapter(tmp_path / "adapter", base, **config)
    assert_equals_peft(scores(plait.Generator(base, adapter=tmp_path / "adapter", **EXACT)), reference)


@on_both(
    "family,config",
    [
        *((family, {}) for family in ["mixtral", "qwen2_moe", "deepseek_v3"]),
        *((family, EXPERTS) for family in ["qwen3_vl_moe", "gpt_oss", "granitemoe", "gemma4_text", "olmoe"]),
        ("lfm2_moe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
    ],
    sample=1,
)
def test_experts_and_routers(tmp_path, device, family, config):
    base, adapter = write_model(tmp_path / "base", family), tmp_path / "adapter"
    reference = write_adapter(adapter, base, **config)
    assert_equals_peft(scores(plait.Generator(base, adapter=adapter, **EXACT)), reference)
    write_adapter(tmp_path / "other", base, seed=1, **config)

    def side_by_side(comm=None):
        places = {"other": tmp_path / "other", "own": adapter}
        generator = plait.Generator(base, adapters=places, comm=comm, threads=1, kv_memory="4MiB", **EXACT)
        return scores(generator, adapter="own"), scores(generator)

    alone, plain = side_by_side()
    assert_equals_peft(alone, reference)
    if device == "cpu":  # On GPUs, each rank needs its own.
        assert_equals_peft(on_threads(2, side_by_side)[0][0], reference)
    assert plain == scores(plait.Generator(base, **EXACT))


def test_parameters_that_are_stored_transposed(tmp_path):
    base, adapter = write_model(tmp_path / "base", "gpt2"), tmp_path / "adapter"
    reference = write_adapter(adapter, base, target_modules=[], target_parameters=["c_proj.weight"])
    assert_equals_peft(scores(plait.Generator(base, adapter=adapter, **EXACT)), reference)
    assert_equals_peft(scores(plait.Generator(base, adapters={"a": adapter}, **EXACT), adapter="a"), reference)


def test_the_first_pattern_that_matches_counts(tiny, tmp_path):
    patterns = {"self_attn.q_proj": 3, "layers.0.self_attn.q_proj": 30, r"[qv]_proj": 9}
    reference = write_adapter(tmp_path, tiny, alpha_pattern=patterns)
    edit_json(tmp_path / "adapter_config.json", alpha_pattern=patterns)  # PEFT sorts the keys as it saves them.
    assert_equals_peft(scores(plait.Generator(tiny, adapter=tmp_path, **EXACT)), reference)


def test_trained_tokens_with_lora_on_a_tied_head_are_refused(tmp_path):
    base = write_model(tmp_path / "base", tie_word_embeddings=True)
    write_adapter(tmp_path / "adapter", base, trainable_token_indices=[3], target_modules=["lm_head"])
    with pytest.raises(plait.CheckpointError, match="both trained tokens and LoRA matrices for lm_head"):
        plait.Generator(base, adapter=tmp_path / "adapter")


def test_an_adapter_for_more_experts_is_refused(tmp_path):
    larger, smaller = (write_model(tmp_path / str(count), "mixtral", num_local_experts=count) for count in (8, 4))
    write_adapter(tmp_path / "adapter", larger, target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(plait.CheckpointError, match="do not fit 4 experts at rank 5"):
        plait.Generator(smaller, adapter=tmp_path / "adapter")


def test_experts_that_were_adapted_one_by_one(tmp_path):
    """As PEFT saved them before transformers stacked them."""
    base, adapter = write_model(tmp_path / "base", "mixtral"), tmp_path / "adapter"
    reference = write_adapter(adapter, base, target_modules=[], target_parameters=["experts.down_proj"])
    count, tensors = reference.model.config.num_local_experts, {}
    for name, tensor in load_file(adapter / "adapter_model.safetensors").items():
        for expert in range(count):
            own = tensor.chunk(count)[expert] if "lora_A" in name else tensor[:, expert::count]
            tensors[name.replace("mlp.experts", f"block_sparse_moe.experts.{expert}.w2")] = own.contiguous().clone()
    save_file(tensors, adapter / "adapter_model.safetensors")
    edit_json(adapter / "adapter_config.json", target_parameters=None)

    def side_by_side(comm):
        generator = plait.Generator(base, adapters={"a": adapter}, comm=comm, threads=1, kv_memory="4MiB", **EXACT)
        return scores(generator, adapter="a")

    assert_equals_peft(scores(plait.Generator(base, adapter=adapter, **EXACT)), reference)
    assert_equals_peft(on_threads(2, side_by_side)[0], reference)


@on_both("family", ["llama", "qwen2", "gpt2", "gpt_neox", "phi3", "qwen3_5_text", "gemma4_unified_text"], sample=1)
def test_side_by_side(tmp_path, family):
    base, places = write_model(tmp_path / "base", family), {name: tmp_path / name for name in ("a", "b")}
    references = {name: write_adapter(places[name], base, seed=rank, r=rank) for name, rank in [("a", 3), ("b", 8)]}
    generator = plait.Generator(base, adapters=places, **EXACT)
    for name, reference in references.items():
        assert_equals_peft(scores(generator, adapter=name), reference)
    assert scores(generator) == scores(plait.Generator(base, **EXACT))


def write_three(folder, base):
    for seed, targets in enumerate(["all-linear", ["v_proj"], "all-linear"]):
        write_adapter(folder / "abc"[seed], base, seed=seed, target_modules=targets)
    return {name: folder / name for name in "abc"}


@pytest.fixture(scope="module")
def places(tiny, tmp_path_factory):
    return write_three(tmp_path_factory.mktemp("adapters"), tiny)


@pytest.mark.parametrize(("family", "weight_dtype"), [("llama", "f32"), ("llama", "int4"), ("mixtral", "int8")])
def test_a_mixed_batch_gives_the_same_bits_and_shares_no_prefix(tmp_path, family, weight_dtype):
    base = write_model(tmp_path / "base", family)
    places = write_three(tmp_path, base)

    def load(**settings):
        return plait.Generator(base, weight_dtype=weight_dtype, adapters=places, **settings)

    searches = [{}, {"num_beams": 2}, {"do_sample": True, "seed": 1, "num_return_sequences": 5}]
    calls = [search | {"adapter": name, "max_new_tokens": 20} for search in searches for name in (None, *places)]
    alone = [load(threads=1).submit(PROMPT, **options).result() for options in calls]
    assert len({result.score for result in alone}) == len(calls)
    generator = load(prefill_chunk=50)
    assert [request.result() for request in [generator.submit(PROMPT, **options) for options in calls]] == alone
    assert generator.stats().reused_tokens > 0


@on_both("family", ["llama", "mixtral"], sample=1)
def test_a_mixed_batch_decodes_as_peft_does(tmp_path, device, family):
    """On a GPU, the same steps are replayed with other rows' adapters."""
    base, places = write_model(tmp_path / "base", family), {name: tmp_path / name for name in "ab"}
    references = {name: write_adapter(places[name], base, seed=rank, r=rank) for name, rank in [("a", 3), ("b", 8)]}
    generator, prompt, options = plait.Generator(base, adapters=places, **EXACT), PROMPT[:5], {"max_new_tokens": 6}
    plain = plait.Generator(base, **EXACT).generate([prompt], **options)
    for names in [("a", "a", None, "b"), (None, "b", "a", "b")]:
        requests = [generator.submit(prompt, adapter=name, **options) for name in names]
        for name, result in zip(names, [request.result() for request in requests], strict=True):
            if name is None:
                assert_same_results(device, [result], plain)
            else:
                expected = references[name].target_log_probs(prompt, result.tokens)
                assert result.log_probs == pytest.approx(expected, abs=2e-4)


def test_ranks(tiny, places):
    def both(comm=None):
        generator = plait.Generator(
            tiny, adapter=places["a"], adapters=places, comm=comm, threads=1, kv_memory="4MiB", **EXACT
        )
        return scores(generator) + scores(generator, adapter="c")

    assert on_threads(3, both)[0] == pytest.approx(both(), abs=2e-4)


def test_an_adapter_brings_its_base_or_lies_beside_it(tiny, folder, places):
    expected = scores(plait.Generator(tiny, adapter=places["a"]))
    assert scores(plait.Generator(places["a"])) == expected != scores(plait.Generator(tiny))
    write_adapter(folder, tiny)
    assert scores(plait.Generator(folder)) == expected
    with pytest.raises(ValueError, match="only one can be merged"):
        plait.Generator(folder, adapter=places["b"])


def test_stray_files_change_nothing_in_silence(tiny, folder, tmp_path):
    (folder / "adapter_model.safetensors").touch()
    assert scores(plait.Generator(folder)) == scores(plait.Generator(tiny))
    write_adapter(adapter := tmp_path / "adapter", tiny)
    edit_json(adapter / "tokenizer_config.json", chat_template="{{ 1 }}")
    assert plait.Generator(tiny, adapter=adapter).tokenize("the cat") == plait.Generator(tiny).tokenize("the cat")
    with pytest.warns(UserWarning, match="chat template of its own"):
        plait.Generator(tiny, adapters={"a": adapter})


def test_an_adapter_may_change_keys_that_a_layer_never_computes(tmp_path):
    write_adapter(
        tmp_path / "adapter",
        write_model(tmp_path / "base", "gemma4_unified_text", num_kv_shared_layers=0, use_double_wide_mlp=False),
        target_modules=["k_proj"],
    )
    edit_json(tmp_path / "base/config.json", num_kv_shared_layers=2)
    assert scores(plait.Generator(tmp_path / "base", adapter=tmp_path / "adapter")) != scores(
        plait.Generator(tmp_path / "base")
    )


def test_the_command_merges(tiny, places):
    (expected,) = plait.Generator(tiny, adapter=places["a"]).generate("the cat", max_new_tokens=9)
    process = call_plait("generate", tiny, "the cat", "--adapter", places["a"], "--max-new-tokens", 9, "--json")
    assert json.loads(process.stdout)["log_probs"] == expected.log_probs
    assert "NAME=PATH" in error_line(call_plait("serve", tiny, "--lora", places["a"]))
    twice = call_plait("generate", tiny, "the cat", "--adapter", places["a"], "--adapter", places["b"])
    assert "only one --adapter" in error_line(twice)


def test_the_command_in_the_error_converts_a_pickled_adapter(tiny, places, tmp_path):
    write_adapter(tmp_path, tiny)
    weights = tmp_path / "adapter_model.safetensors"
    with pytest.raises(plait.CheckpointError, match=r"is a file; give the folder that holds adapter_config\.json"):
        plait.Generator(tiny, adapter=weights)
    torch.save(load_file(weights), weights.with_suffix(".bin"))
    weights.unlink()
    with pytest.raises(plait.CheckpointError, match="To convert") as raised:
        plait.Generator(tiny, adapter=tmp_path)
    _, *arguments = shlex.split(str(raised.value).partition("run in its folder: ")[2])
    subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True)
    assert scores(plait.Generator(tiny, adapter=tmp_path)) == scores(plait.Generator(tiny, adapter=places["a"]))


def test_the_server_chooses_by_model(tiny, places):
    twin = plait.Generator(tiny, adapters=places)
    with serving(
        tiny, "--served-model-name", "base", *(f"--lora={name}={place}" for name, place in places.items())
    ) as server:
        assert [model.id for model in server.openai.models.list()] == ["base", *places]
        for name in ("base", *places):
            reply = server.openai.completions.create(model=name, prompt=PROMPT, max_tokens=9, temperature=0, logprobs=0)
            (expected,) = twin.generate([PROMPT], max_new_tokens=9, adapter=name if name in places else None)
            assert (reply.model, reply.choices[0].logprobs.token_logprobs) == (name, expected.log_probs)


@pytest.mark.parametrize(
    "config",
    [
        {"peft_type": "IA3"},
        {"use_dora": True},
        {"trainable_token_indices": [1]},
        {"init_lora_weights": "astra"},
        {"init_lora_weights": "pissa_niter_4"},
    ],
    ids=name_of,
)
def test_other_methods_are_refused_by_name(tiny, tmp_path, config):
    write_adapter(tmp_path, tiny)
    edit_json(tmp_path / "adapter_config.json", **config)
    with pytest.raises(plait.CheckpointError, match=f"adapter_config.json: {next(iter(config))} must be"):
        plait.Generator(tiny, adapter=tmp_path)


def test_what_does_not_fit_is_refused(tiny, places, tmp_path):
    for config, words in [
        ({"hidden_size": 48}, "is for another model"),
        ({"num_hidden_layers": 2}, r"layers\.2.*no place"),
    ]:
        with pytest.raises(plait.CheckpointError, match=words):
            plait.Generator(write_model(tmp_path / "other", **config), adapter=places["a"])
    write_adapter(tmp_path / "head", tiny, modules_to_save=["lm_head"])
    with pytest.raises(plait.CheckpointError, match=r"lm_head.*only a merged adapter"):
        plait.Generator(tiny, adapters={"head": tmp_path / "head"})
    with pytest.raises(ValueError, match=r'adapter must be one of .*\(a, b, c\), got "d"'):
        plait.Generator(tiny, adapters=places).generate("a", adapter="d")
