"""Models in quantised safetensors, against transformers on the weights that they stand for."""

import numpy as np
import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.entrypoints.convert.converters import MoEExpertPacker
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import plait
from adapters import write_adapter
from checkpoints import ABSENT, copy_model, edit_json, edit_tensors, random_ids, write_model
from comm.ranks import on_threads
from devices import on_both
from quantised_files.writing import (
    Awq,
    Compressed,
    Fp8,
    Gptq,
    Reordered,
    is_layer,
    mx,
    nvfp4,
    packed,
    quantise,
    random_scales,
)
from reference import Reference

PROMPT, TARGET = random_ids(20), random_ids(40, seed=1)
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 2}
FORMATS = {
    "4 bits": packed(4, group_size=128),
    "3 bits, asymmetric": packed(3, group_size=64, symmetric=False),
    "reordered": Reordered("pack-quantized", num_bits=4, group_size=32),
    "int8": Compressed("int-quantized", strategy="channel"),
    "nvfp4": nvfp4(),
    "mxfp4": mx(4),
    "awq": Awq(128),
    "gptq": Gptq(4, 128, sym=True),
    "gptq, reordered": Gptq(8, 32, desc_act=True),
    "fp8": Fp8([128, 128]),
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A Llama whose rows are as long as the kernels' largest block, so that it is held without padding."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 1}
    return write_model(tmp_path_factory.mktemp("wide"), **sizes)


def load(folder, **settings):
    return plait.Generator(folder, **{"kv_dtype": "f32", "kv_memory": "4MiB", "threads": 1} | settings)


def scores(generator):
    return np.array(generator.log_probs([PROMPT], [TARGET])[0])


def assert_equals_transformers(quantised, plain):
    exact, reference = load(quantised, weight_dtype="f32"), Reference(plain)
    assert scores(exact) == pytest.approx(reference.target_log_probs(PROMPT, TARGET), abs=2e-4)
    assert exact.generate([PROMPT], max_new_tokens=6)[0].tokens == reference.generate(PROMPT, max_new_tokens=6)


def assert_close(got, plain, **settings):
    """Only the activations, or FP8's weights, are rounded, so the error is about int8's at most."""
    exact, int8 = (scores(load(plain, weight_dtype=dtype, **settings)) for dtype in ("f32", "int8"))
    assert abs(got - exact).mean() <= 1.5 * abs(int8 - exact).mean()


@on_both("name", FORMATS, sample=0)
def test_formats(device, wide, tmp_path, name):
    quantised, plain = quantise(wide, tmp_path, FORMATS[name])
    assert_equals_transformers(quantised, plain)

    generator = load(quantised)
    assert_close(alone := scores(generator), plain)
    if device == "cuda":
        return  # It promises neither the same bits nor the size of the file.
    crowded = load(quantised, threads=3, prefill_chunk=7).log_probs([TARGET, PROMPT], [PROMPT, TARGET])
    assert crowded[1] == alone.tolist()

    held = generator.info.weight_bytes - (load(plain).info.weight_bytes - 4 * generator.info.layer_weights)
    stored = sum(part.nbytes for key, part in load_file(quantised / "model.safetensors").items() if "_proj." in key)
    assert 0.9 * stored < held < 1.15 * stored


def test_a_model_that_compressed_tensors_wrote_and_transformers_opens(tmp_path):
    model = Reference(write_model(tmp_path / "source", **SMALL)).model
    groups = {
        "usual": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32, "symmetric": False}},
        "values": {"targets": ["re:.*v_proj"], "weights": {"num_bits": 6, "group_size": 32}},
        "down": {"targets": ["re:.*down_proj"], "weights": {"type": "float", "strategy": "channel"}},
        # transformers cannot open an embedding that is packed.
        "tokens": {"targets": ["Embedding"], "weights": {"strategy": "channel"}, "format": "int-quantized"},
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*0.*k_proj"]))
    torch.manual_seed(0)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            largest = 2 ** (module.quantization_scheme.weights.num_bits - 1)
            module.weight_scale.data = random_scales(module.weight_scale.shape, largest, torch.float32)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "out")
    compressor.update_config(tmp_path / "out")
    assert "model.embed_tokens.weight_scale" in load_file(tmp_path / "out/model.safetensors")
    assert_equals_transformers(tmp_path / "out", tmp_path / "out")
    assert_close(scores(load(tmp_path / "out")), tmp_path / "out")


def is_in_text_layer(name, tensor):
    return is_layer(name, tensor) and "vision" not in name and not name.endswith("gate.weight")


LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "v_head_dim": 16, "moe_intermediate_size": 32}
GEMMA = {"model_type": "gemma3_text", "vocab_size": 331, "head_dim": 32, "num_key_value_heads": 1} | SMALL


@on_both(
    "family,sizes,form",
    [
        ("gpt_neox", SMALL, Awq(32)),  # Queries, keys and values are interleaved by head.
        ("phi3", SMALL | {"rope_parameters": {"rope_type": "default"}}, Gptq(4, 32, desc_act=True)),
        ("mixtral", SMALL, Gptq(4, 32, desc_act=True)),
        ("deepseek_v3", SMALL | LATENT | {"num_key_value_heads": 2}, packed(4, group_size=32)),
        ("gemma3", {"text_config": GEMMA}, nvfp4()),
    ],
    sample=1,
)
def test_fused_and_transposed_layers_experts_and_wrappers(tmp_path, family, sizes, form):
    quantised, plain = quantise(write_model(tmp_path / "source", family, **sizes), tmp_path, form, is_in_text_layer)
    assert_equals_transformers(quantised, plain)
    assert_close(scores(load(quantised)), plain)


@pytest.mark.parametrize("form", [nvfp4(), packed(4, group_size=32, symmetric=False)], ids=["nvfp4", "4 bits"])
def test_experts_that_compressed_tensors_stacked(tmp_path, form):
    source = write_model(tmp_path / "source", "qwen3_moe", **SMALL, moe_intermediate_size=32)
    quantised, _ = quantise(source, tmp_path, form, is_in_text_layer)
    expected = scores(load(quantised)).tolist()
    edit_tensors(quantised, MoEExpertPacker.from_pretrained(str(quantised)).process)
    assert "model.layers.0.mlp.experts.gate_up_proj.weight_packed" in load_file(quantised / "model.safetensors")
    assert scores(load(quantised)).tolist() == expected


def test_stacked_experts_in_fp8(tmp_path):
    source = write_model(tmp_path / "source", "qwen3_moe", **SMALL, moe_intermediate_size=32)
    quantised, plain = quantise(source, tmp_path, Fp8([32, 32]), is_in_text_layer)

    def stack(old):
        new = {name: tensor for name, tensor in old.items() if ".experts." not in name}
        for experts in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
            for joined, layers in [("gate_up_proj", ["gate_proj", "up_proj"]), ("down_proj", ["down_proj"])]:
                for ending in ("", "_scale_inv"):
                    each = [[old[f"{experts}.{i}.{layer}.weight{ending}"] for layer in layers] for i in range(5)]
                    new[f"{experts}.{joined}{ending}"] = torch.stack([torch.cat(parts) for parts in each])
        return new

    edit_tensors(quantised, stack)
    assert_equals_transformers(quantised, plain)


@on_both(sample=0)
def test_gpt_oss_keeps_its_experts_in_4_bits(tmp_path, tmp_path_factory):
    write_model(tmp_path, "gpt_oss", hidden_size=256, intermediate_size=256, num_hidden_layers=1, layer_types=None)
    floats = load(tmp_path).info.weight_bytes
    torch.manual_seed(0)
    parts = {}
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        if name.endswith(("gate_up_proj", "down_proj")):
            shape = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
            parts[name] = torch.randint(256, (*shape, 16)).byte(), torch.randint(120, 123, shape).byte()
    values = {name: convert_moe_packed_tensors(*pair, dtype=torch.float32) for name, pair in parts.items()}
    edit_tensors(tmp_path, lambda old: old | values)
    plain = copy_model(tmp_path, tmp_path_factory.mktemp("plain"))

    stored = {f"{name}_{end}": parts[name][i] for name in parts for i, end in enumerate(["blocks", "scales"])}
    edit_tensors(tmp_path, lambda old: {name: old[name] for name in old if name not in parts} | stored)
    generator, count = load(tmp_path), sum(tensor.numel() for tensor in values.values())
    assert generator.info.weight_bytes - (floats - 4 * count) == count * 4.5 / 8
    assert scores(load(tmp_path, weight_dtype="f32")).tolist() == scores(load(plain)).tolist()
    assert_close(scores(generator), plain)


def test_tied_embeddings_are_quantised_and_held_once(wide, tmp_path):
    quantised, plain = quantise(wide, tmp_path, packed(4, group_size=32), lambda name, _: "embed_tokens" in name)
    for folder in (quantised, plain):
        edit_tensors(folder, lambda old: {name: old[name] for name in old if "lm_head" not in name})
        edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_equals_transformers(quantised, plain)
    generator = load(quantised)
    assert_close(scores(generator), plain)
    assert load(plain).info.weight_bytes - generator.info.weight_bytes >= 331 * 256 * 27 / 8


def test_gptq_with_other_settings_for_some_layers_and_biases_of_zero(wide, tmp_path):
    first = quantise(wide, tmp_path, Gptq(4, 32, sym=True), lambda name, _: "self_attn" in name)
    quantised, plain = (
        quantise(source, tmp_path / str(index), Gptq(8, 64), lambda name, _: "mlp" in name)[index]
        for index, source in enumerate(first)
    )
    dynamic = {"+:.*mlp.*": {"bits": 8, "group_size": 64, "sym": False}, "-:lm_head": {}}
    edit_json(quantised / "config.json", quantization_config=Gptq(4, 32, sym=True).config | {"dynamic": dynamic})
    edit_tensors(quantised, lambda old: old | {"model.layers.0.mlp.down_proj.bias": torch.zeros(256).half()})
    assert_equals_transformers(quantised, plain)
    edit_tensors(quantised, lambda old: old | {"model.layers.0.mlp.down_proj.bias": torch.ones(256).half()})
    with pytest.raises(plait.CheckpointError, match=r"down_proj\.bias, which has no place"):
        load(quantised)


def test_gptq_turns_the_layers_of_gpt2_around(tmp_path):
    source = write_model(tmp_path / "source", "gpt2", n_embd=64, n_head=2, n_inner=96)

    def is_conv1d(name, tensor):
        return ".h." in name and tensor.dim() == 2

    def turn(old):
        return {name: tensor.T if is_conv1d(name, tensor) else tensor for name, tensor in old.items()}

    edit_tensors(source, turn)
    quantised, plain = quantise(source, tmp_path, Gptq(4, 32), is_conv1d)
    edit_tensors(plain, turn)
    assert_equals_transformers(quantised, plain)


@pytest.mark.parametrize("name", ["awq", "gptq, reordered", "nvfp4", "fp8"])
def test_ranks(wide, tmp_path, name):
    quantised, plain = quantise(wide, tmp_path, FORMATS[name])
    exact = on_threads(3, lambda comm: scores(load(quantised, weight_dtype="f32", comm=comm)))[0]
    assert exact == pytest.approx(scores(load(plain)), abs=2e-4)
    assert_close(on_threads(3, lambda comm: scores(load(quantised, comm=comm)))[0], plain)


def test_adapters(wide, tmp_path):
    quantised, plain = quantise(wide, tmp_path, FORMATS["awq"])
    adapter = tmp_path / "adapter"
    expected = write_adapter(adapter, plain).target_log_probs(PROMPT, TARGET)
    assert scores(load(quantised, weight_dtype="f32", adapter=adapter)) == pytest.approx(expected, abs=2e-4)
    merged = load(quantised, adapter=adapter)
    assert merged.info.weight_dtype == "int8"
    assert_close(scores(merged), plain, adapter=adapter)
    beside = load(quantised, adapters={"a": adapter})
    assert beside.info.weight_dtype == "int4"
    assert_close(np.array(beside.log_probs([PROMPT], [TARGET], adapter="a")[0]), plain, adapter=adapter)


def test_other_places_for_the_settings(wide, tmp_path):
    form = FORMATS["4 bits"]
    quantised, _ = quantise(wide, tmp_path, form)
    expected = scores(load(quantised)).tolist()
    for place in [{"compression_config": form.config}, {"text_config": {"quantization_config": form.config}}]:
        edit_json(quantised / "config.json", **{"quantization_config": ABSENT, "compression_config": ABSENT} | place)
        assert scores(load(quantised)).tolist() == expected
