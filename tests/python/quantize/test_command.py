"""`plait quantize`, with transformers opening what it writes."""

import json
import signal
import subprocess
from pydoc_data.topics import topics

import pytest
import torch
from safetensors.torch import load_file

import plait
from checkpoints import edit_json, edit_tensors, random_ids, write_model
from mock_hub import NAME
from plait.generate._quantize import job
from processes import PLAIT, TIMEOUT, call_plait, error_line, run_plait
from reference import Reference
from vocabularies import write_byte_level

WHOLE_GROUPS = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_hidden_layers": 2}


@pytest.fixture(autouse=True)
def few_windows(monkeypatch):
    monkeypatch.setattr(job, "_CALIBRATION_WINDOWS", 8)
    monkeypatch.setattr(job, "_HELD_OUT_WINDOWS", 1)


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text.txt").write_text(topics["types"][:4000], "utf-8")
    return tmp_path / "text.txt"


def quantize(model, out, *flags):
    process = call_plait("quantize", model, "--out", out, "--json", *flags)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def assert_transformers_agrees(folder):
    prompt, reference = random_ids(9), Reference(folder)
    [result] = plait.Generator(folder, weight_dtype="f32").generate([prompt], max_new_tokens=6, eos_token_id=[])
    options = {"max_new_tokens": 6, "eos_token_id": None}
    assert result.tokens == reference.generate(prompt, **options)
    assert result.log_probs == pytest.approx(reference.greedy_log_probs(prompt, **options), abs=1e-4)


@pytest.mark.parametrize(
    ("is_tied", "dtype", "bits"), [(True, torch.bfloat16, 4.5), (False, torch.float16, 3), (True, torch.float32, 7)]
)
def test_the_result_has_the_bits_asked_for_and_opens_in_transformers(tmp_path, is_tied, dtype, bits):
    model = write_model(
        tmp_path / "model", dtype=dtype, shard_size="200KB", tie_word_embeddings=is_tied, **WHOLE_GROUPS
    )
    figures = quantize(write_byte_level(model), tmp_path / "out", "--bits", bits)
    assert {each.name for each in tmp_path.iterdir()} == {"model", "out"}
    assert_transformers_agrees(tmp_path / "out")

    tensors = load_file(tmp_path / "out/model.safetensors")
    layers = [name.removesuffix("_packed") for name in tensors if name.endswith("_packed")]
    assert len(layers) == 2 * 7 + (not is_tied)
    assert tensors["model.embed_tokens.weight"].dtype == torch.int8
    stored = sum(8 * tensors[name + ending].nbytes for name in layers for ending in ("_packed", "_scale"))
    mean = stored / sum(tensors[f"{name}_shape"].prod().item() for name in layers)
    assert bits - 0.1 < mean <= bits
    assert figures["bits"] == pytest.approx(mean)
    assert figures["weight_bytes"] == (tmp_path / "out/model.safetensors").stat().st_size
    chat = [{"role": "user", "content": "the cat"}]
    assert plait.Generator(tmp_path / "out").tokenize(chat) == plait.Generator(model).tokenize(chat)


FAMILIES = {
    "deepseek_v3": {"moe_intermediate_size": 37},
    "phi3": {},
    "gpt_neox": {},
    "gemma3": {},
    "qwen2_5_vl": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families(tmp_path, text_file, family):
    model = write_byte_level(write_model(tmp_path / "model", family, **FAMILIES[family]))
    figures = quantize(model, tmp_path / "out", "--bits", 8.5, "--calibration", text_file)
    assert_transformers_agrees(tmp_path / "out")
    assert figures["kl_divergence"] < 0.05


def test_bits_go_to_the_layer_that_matters(tmp_path):
    model = write_byte_level(write_model(tmp_path / "model", **WHOLE_GROUPS))
    # The first MLP is as it was inside, but hardly anything of it reaches the output.
    edit_tensors(model, lambda tensors: {n: t / 1000 if "0.mlp.down" in n else t for n, t in tensors.items()})
    quantize(model, tmp_path / "out")
    tensors = load_file(tmp_path / "out/model.safetensors")
    first, second = (tensors[f"model.layers.{i}.mlp.up_proj.weight_packed"].shape[1] * 32 // 128 for i in range(2))
    assert first < second


def test_a_text_gives_the_same_model_however_it_was_saved(tiny, tmp_path, text_file):
    quantize(tiny, tmp_path / "plain", "--calibration", text_file)
    text_file.write_text(text_file.read_text("utf-8"), "utf-16", newline="\r\n")
    (tmp_path / "other").mkdir()
    quantize(tiny, tmp_path / "other", "--calibration", text_file, "--encoding", "utf-16")
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "plain" / name).read_bytes() == (tmp_path / "other" / name).read_bytes()


def test_an_untidy_fine_tune_from_the_hub(hub, folder, tmp_path):
    edit_json(folder / "config.json", tie_word_embeddings=True)  # Yet it stores a head of its own.
    edit_json(folder / "generation_config.json", stop_strings=["e"])
    for name in ("LICENSE.txt", "preprocessor_config.json", "notes.txt"):
        (folder / name).write_text("{}")
    process = run_plait("quantize", NAME, "--out", tmp_path / "out", "--json", env=hub.env)
    assert json.loads(process.stdout)["calibration_tokens"] == 64 * 256
    edit_json(tmp_path / "out/generation_config.json", stop_strings=None)
    assert_transformers_agrees(tmp_path / "out")
    expected = {each.name for each in folder.iterdir()} - {"notes.txt"}
    assert {each.name for each in (tmp_path / "out").iterdir()} == expected


def keep_only_the_head(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, lambda tensors: {name: each for name, each in tensors.items() if "embed" not in name})


def spoil(folder):
    edit_tensors(folder, lambda tensors: {n: t / 0 if "1.mlp.up" in n else t for n, t in tensors.items()})


@pytest.mark.parametrize(
    ("change", "flags", "expected"),
    [
        (None, ["--bits", "nan"], "--bits must be above 2 and at most 8.5, got nan"),
        (None, ["--bits", "2.1"], "--bits must be at least 2.51 for this model"),
        (None, ["--encoding", "utf-16"], "--encoding applies to the file of --calibration"),
        (None, ["--calibration", "short.txt"], "the calibration text is too short"),
        (None, ["--calibration", "absent.txt"], "absent.txt: No such file"),
        (None, ["--out", "."], "exists, and is not an empty folder"),
        (None, ["--out", "short.txt"], "exists, and is not an empty folder"),
        (lambda folder: write_model(folder, "gpt2"), [], "layers, such as transformer.h.0.attn.c_attn"),
        (lambda folder: write_model(folder, "t5"), [], "has an encoder, and transformers cannot open those"),
        (lambda folder: write_model(folder, "falcon"), [], "is a Falcon, and transformers cannot open those"),
        (lambda folder: edit_json(folder / "config.json", quantization_config={"quant_method": "awq"}), [], "already"),
        (lambda folder: edit_json(folder / "adapter_config.json"), [], "has an adapter; merge it"),
        (lambda folder: write_model(folder, "qwen3_moe"), [], "narrow layers, such as model.layers.0.mlp.experts.0."),
        (keep_only_the_head, [], "the token embeddings are stored only as lm_head.weight"),
        (spoil, ["--calibration", "text.txt"], "inputs of model.layers.1.mlp.down_proj.weight are not finite"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_nothing(folder, text_file, monkeypatch, change, flags, expected):
    monkeypatch.chdir(text_file.parent)
    text_file.with_name("short.txt").write_text("the cat")
    if change:
        change(folder)
    before = set(text_file.parent.iterdir())
    process = call_plait("quantize", folder, "--out", "out", *flags)
    process.stderr = process.stderr.removeprefix("Calibrating...\n")
    assert expected in error_line(process)
    assert set(text_file.parent.iterdir()) == before


def test_a_folder_that_appears_meanwhile_costs_neither_model(tiny, tmp_path, monkeypatch):
    run = job.Job.run
    monkeypatch.setattr(job.Job, "run", lambda *given: ((tmp_path / "out/theirs").mkdir(parents=True), run(*given))[1])
    kept = call_plait("quantize", tiny, "--out", tmp_path / "out").stderr.split("so the model is in ")[1].strip()
    assert [each.name for each in (tmp_path / "out").iterdir()] == ["theirs"]
    assert_transformers_agrees(kept)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_nothing(tiny, tmp_path, number):
    command = ["env", "--default-signal", *PLAIT, "quantize", tiny, "--out", tmp_path / "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        assert process.stderr.readline() == b"Sampling text...\n"
        process.send_signal(number)
        assert process.wait(TIMEOUT) == 128 + number
    assert list(tmp_path.iterdir()) == []
