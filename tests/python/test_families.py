"""Every family and every quirk of its checkpoints, against transformers."""

import json

import pytest
import torch

import plait
from checkpoints import ABSENT, VOCAB_SIZE, edit_json, edit_tensors, random_ids, write_model
from devices import name_of, on_both
from reference import Reference
from tiny_configs import HYBRIDS

PROMPT = random_ids(71)
TOLERANCE = 2e-4  # of a log-probability: float32 rounding through three layers
FAMILIES = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma3_text", "lfm2"]


def load(folder, **settings):
    return plait.Generator(folder, **({"weight_dtype": "f32", "kv_dtype": "f32"} | settings))


def assert_equals_transformers(folder):
    generator, reference = load(folder), Reference(folder)
    (result,) = generator.generate([PROMPT], max_new_tokens=12)
    # transformers' cache keeps every key when the window is 1.
    assert result.tokens == reference.generate(PROMPT, max_new_tokens=12, use_cache=False)
    expected = reference.log_probs(PROMPT + result.tokens)
    assert generator.log_probs([PROMPT])[0] + result.log_probs == pytest.approx(expected, abs=TOLERANCE)


SHAPES = [
    *((family, {}) for family in FAMILIES),
    *((family, {"tie_word_embeddings": family not in ("gpt2", *HYBRIDS)}) for family in FAMILIES),
    ("gpt2", {"n_inner": None}),
    ("llama", {"head_dim": 22}),
    ("llama", {"num_key_value_heads": 1}),
    ("llama", {"num_key_value_heads": 6}),
    ("llama", {"attention_bias": True}),
    ("llama", {"mlp_bias": True}),
    ("mistral", {"head_dim": 34}),
    ("qwen3", {"head_dim": 18, "attention_bias": True}),
    ("gemma3_text", {"head_dim": 256, "query_pre_attn_scalar": 256, "num_key_value_heads": 1, "attention_bias": True}),
    ("gemma3_text", {"layer_types": ["sliding_attention"] * 4}),
    ("lfm2", {"conv_bias": True, "conv_L_cache": 5}),
    ("lfm2", {"conv_L_cache": 1}),
    ("lfm2", {"block_auto_adjust_ff_dim": False, "hidden_size": 300}),
    ("lfm2", {"block_ffn_dim_multiplier": 1.3}),
    ("lfm2", {"layer_types": ["conv"] * 3 + ["full_attention"]}),
    ("lfm2", {"layer_types": ["full_attention", "conv"] * 2}),
]


@on_both("family,config", SHAPES, sample=len(FAMILIES))
def test_shapes(tmp_path, family, config):
    assert_equals_transformers(write_model(tmp_path, family, **config))


def rope(**parameters):
    return {"rope_parameters": {"rope_theta": 1e4} | parameters}


def old_rope(**scaling):
    return {"rope_parameters": ABSENT, "rope_theta": 500.0, "rope_scaling": scaling or None}


def qwen_window(**config):
    return {"use_sliding_window": True, "sliding_window": 9, "layer_types": ABSENT} | config


def gemma_rope(local, whole):
    plain = {"rope_type": "default", "rope_theta": 1e4}
    return {"rope_parameters": {"sliding_attention": plain | local, "full_attention": plain | whole}}


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 50}
SETTINGS = [
    ("gpt2", {"scale_attn_weights": False}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("gpt2", {"layer_norm_epsilon": 0.1}),
    ("gpt2", {"activation_function": "relu"}),
    ("llama", {"rms_norm_eps": 0.1}),
    ("llama", {"hidden_act": "gelu"}),
    ("llama", rope(rope_type="default", rope_theta=77.0)),
    ("llama", rope(rope_type="linear", factor=3.0)),
    ("llama", rope(rope_type="llama3", **LLAMA3)),
    ("llama", rope(**YARN)),
    ("llama", rope(rope_type="yarn", factor=4.0)),
    ("llama", rope(**YARN, beta_fast=4.0, beta_slow=0.1)),
    ("llama", rope(**YARN, attention_factor=0.7)),
    ("llama", rope(**YARN, truncate=False)),
    ("llama", old_rope()),
    ("llama", old_rope(type="linear", factor=2.0)),
    ("llama", old_rope(rope_type="llama3", **LLAMA3)),
    ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    ("mistral", {"sliding_window": 1}),
    ("mistral", {"sliding_window": 33}),
    ("qwen2", old_rope(**YARN)),
    ("qwen2", qwen_window(max_window_layers=1)),
    ("qwen2", qwen_window(layer_types=["sliding_attention", "full_attention", "sliding_attention"])),
    ("qwen3", qwen_window(max_window_layers=2)),
    ("qwen3", {"rms_norm_eps": 0.1}),
    ("gemma3_text", {"rms_norm_eps": 0.1}),
    ("gemma3_text", {"hidden_activation": "silu"}),
    ("gemma3_text", {"query_pre_attn_scalar": 5}),
    ("gemma3_text", {"sliding_window": 33}),
    ("gemma3_text", {"final_logit_softcapping": 2.5}),
    ("gemma3_text", {"layer_types": ABSENT, "sliding_window_pattern": 2}),
    ("gemma3_text", gemma_rope({"rope_theta": 30.0}, {"rope_type": "linear", "factor": 8.0})),
    ("gemma3_text", gemma_rope(YARN, {})),
    ("gemma3_text", old_rope(rope_type="linear", factor=8.0) | {"rope_local_base_freq": 50.0}),
    ("lfm2", {"norm_eps": 0.1}),
    ("lfm2", rope(rope_type="linear", factor=3.0)),
    ("lfm2", old_rope()),
]


@on_both("family,config", SETTINGS, sample=0)
def test_settings_that_change_the_output(tmp_path, family, config):
    plain = load(write_model(tmp_path, family)).log_probs([PROMPT])[0]
    edit_json(tmp_path / "config.json", **config)
    assert load(tmp_path).log_probs([PROMPT])[0] != pytest.approx(plain, abs=50 * TOLERANCE)
    assert_equals_transformers(tmp_path)


SPELLINGS = [
    ("gpt2", dict.fromkeys(["scale_attn_weights", "activation_function", "tie_word_embeddings"], ABSENT)),
    ("gpt2", {"activation_function": "gelu"}),
    ("llama", {"head_dim": None, "dtype": ABSENT, "torch_dtype": "float32"}),
    ("llama", dict.fromkeys(["head_dim", "rope_parameters", "rms_norm_eps", "hidden_act", "mlp_bias"], ABSENT)),
    ("llama", {"rope_scaling": None}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", qwen_window(use_sliding_window=False, max_window_layers=0)),
    ("qwen3", {"head_dim": ABSENT}),
    ("gemma3_text", dict.fromkeys(["rope_parameters", "hidden_activation", "tie_word_embeddings"], ABSENT)),
    ("gemma3_text", {"attn_logit_softcapping": 1.0}),
    ("lfm2", {"layer_types": ABSENT, "full_attn_idxs": [2], "rope_parameters": ABSENT}),
    ("lfm2", {"intermediate_size": ABSENT, "block_ff_dim": 110, "tie_word_embeddings": ABSENT, "tie_embedding": True}),
]


@pytest.mark.parametrize(("family", "config"), SPELLINGS, ids=name_of)
def test_defaults_and_older_spellings(tmp_path, family, config):
    edit_json(write_model(tmp_path, family) / "config.json", **config)
    assert_equals_transformers(tmp_path)


def test_gpt2_without_its_prefix_and_with_mask_buffers(tmp_path):
    masks = {"h.0.attn.bias": torch.ones(1, 1, 200, 200).tril().bool(), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    write_model(tmp_path, "gpt2")
    edit_tensors(tmp_path, lambda old: {name.removeprefix("transformer."): old[name] for name in old} | masks)
    assert_equals_transformers(tmp_path)


@pytest.mark.parametrize(("family", "width"), [("gpt2", 51), ("llama", 60)])
def test_a_stored_head_wins_over_tying(tmp_path, family, width):
    head = 0.2 * torch.randn(VOCAB_SIZE, width, generator=torch.Generator().manual_seed(1))
    edit_tensors(write_model(tmp_path, family, tie_word_embeddings=True), lambda old: old | {"lm_head.weight": head})
    assert_equals_transformers(tmp_path)


@pytest.mark.parametrize(("family", "name"), [("gpt2", "transformer.wte"), ("llama", "model.embed_tokens")])
def test_a_tied_matrix_stored_under_the_heads_name(tmp_path, family, name):
    expected = load(write_model(tmp_path, family, tie_word_embeddings=True)).log_probs([PROMPT])
    edit_tensors(tmp_path, lambda old: {key.replace(name, "lm_head"): old[key] for key in old})
    assert load(tmp_path).log_probs([PROMPT]) == expected


def test_shards(tmp_path):
    write_model(tmp_path, "qwen2", shard_size="100KB")
    assert len(set(json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values())) > 3
    assert_equals_transformers(tmp_path)


@on_both("family", ["gpt2", "qwen3"], sample=1)
@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_16_bit_files(tmp_path, family, name, dtype):
    assert_equals_transformers(write_model(tmp_path, family, dtype=dtype))
    info = plait.Generator(tmp_path).info
    assert (info.family, info.weight_dtype, info.kv_dtype) == (family, name, name)


@on_both("family", FAMILIES, sample=0)
@pytest.mark.parametrize(("weight_dtype", "error"), [("f16", 0.02), ("bf16", 0.1), ("int8", 0.2), ("int4", 1.0)])
def test_narrow_weights_stay_close(tmp_path, family, weight_dtype, error):
    exact = torch.tensor(Reference(write_model(tmp_path, family)).log_probs(PROMPT))
    narrow = torch.tensor(plait.Generator(tmp_path, weight_dtype=weight_dtype).log_probs([PROMPT])[0])
    # Unrelated scores would be off by about 1.1 times their spread.
    assert 0 < (narrow - exact).abs().mean() < 0.6 * error * exact.std()
