"""The families that are built of further blocks, or inside a multimodal model, against transformers."""

import json

import pytest
import torch

import plait
from adapters import write_adapter
from checkpoints import ABSENT, edit_json, edit_tensors, random_ids, write_model
from devices import EVERYTHING, name_of, on_both
from plait import _native
from processes import run_python
from reference import Reference, assert_same_beams
from tiny_configs import BLOCKS, MULTIMODAL, TINY_CONFIGS, TRANSLATORS, VARIANTS

PROMPT = random_ids(71)
FAMILIES = [*BLOCKS, *VARIANTS, *TRANSLATORS]


def load(folder, **settings):
    return plait.Generator(folder, **{"weight_dtype": "f32", "kv_dtype": "f32", "threads": 1} | settings)


def assert_same_scores(generator, reference):
    prompt, target = PROMPT[:30], PROMPT[30:]
    assert generator.log_probs([prompt], [target])[0] == pytest.approx(
        reference.target_log_probs(prompt, target), abs=2e-4
    )


@on_both("family", [*FAMILIES, *MULTIMODAL], sample=0)
def test_scores_greedy_search_and_beams(tmp_path, family):
    generator, reference = load(write_model(tmp_path, family), prefill_chunk=17), Reference(tmp_path)
    assert_same_scores(generator, reference)
    assert generator.generate([PROMPT], max_new_tokens=12)[0].tokens == reference.generate(PROMPT, max_new_tokens=12)
    beams = {"max_new_tokens": 8, "num_beams": 3, "num_return_sequences": 3}
    assert_same_beams(generator.generate([PROMPT], **beams)[0], reference.beams(PROMPT, **beams))


@on_both("family", FAMILIES, sample=0)
def test_quantising_does_no_more_harm_than_noise_of_its_size(tmp_path, family):
    """Some random models magnify a small error much more than others, so transformers shows how much."""
    reference, (prompt, target) = Reference(write_model(tmp_path, family)), (PROMPT[:2], PROMPT[2:])
    exact, dice = torch.tensor(reference.target_log_probs(prompt, target)), torch.Generator().manual_seed(0)

    def error(scores):
        return (torch.tensor(scores) - exact).abs().median()

    # Rounding a normal distribution to 8 bits adds 0.6% of noise, once for weights and once for activations.
    for weight_dtype, noise in [("int8", 0.01), ("int4", 0.1)]:
        for matrix in (each.data for each in reference.model.parameters() if each.dim() > 1):
            matrix += noise * matrix.std() * torch.randn(matrix.shape, generator=dice)
        ours = load(tmp_path, weight_dtype=weight_dtype).log_probs([prompt], [target])[0]
        assert 0 < error(ours) < 3 * error(reference.target_log_probs(prompt, target))


@pytest.mark.parametrize("family", FAMILIES)
def test_settings_that_are_left_out_have_transformers_defaults(tmp_path, family):
    """Only the sizes are given, so that the model stays small."""
    size = ("size", "heads", "layers", "dim", "experts", "rank", "n_embd", "n_head", "n_layer", "n_inner", "_token_id")
    needed = (
        "d_model",
        "d_kv",
        "d_ff",
        "n_group",
        "topk_group",
        "num_experts_per_tok",
        "layer_types",
        "per_layer_input",
    )
    sizes = {key: value for key, value in TINY_CONFIGS[family].items() if key.endswith((*size, *needed))}
    sizes |= {key: 16 for key in ("head_dim",) if key in sizes}
    sizes |= {"hidden_size": 48} if family in ("phi", "gpt_neox") else {}
    write_model(tmp_path, family, defaults=True, **sizes)
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": family}))
    reference = Reference(tmp_path)
    assert_same_scores(load(tmp_path), reference)
    stated = getattr(reference.model.config, "max_position_embeddings", None)
    assert stated in (None, load(tmp_path).info.max_positions)


@on_both(
    "family,config",
    [
        ("qwen3_5_text", {"linear_num_key_heads": 6, "linear_key_head_dim": 32, "linear_value_head_dim": 64}),
        ("qwen3_5_text", {"layer_types": ["full_attention", "linear_attention"] * 2, "hidden_act": "relu"}),
        ("gemma4_text", {"enable_moe_block": False, "attention_k_eq_v": False, "num_kv_shared_layers": 3}),
        ("gemma4_text", {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "tie_word_embeddings": False}),
        ("gpt_oss", {"intermediate_size": 60, "attention_bias": False}),
        ("deepseek_v2", {"topk_method": "greedy", "q_lora_rank": 23}),
        ("deepseek_v3", {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "first_k_dense_replace": 2}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
        ("smollm3", {"no_rope_layers": [0, 0, 1]}),
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False}),
        ("opt", {"do_layer_norm_before": False, "enable_bias": False}),
        ("opt", {"_remove_final_layer_norm": True}),
        ("falcon", {"num_ln_in_parallel_attn": 1}),
        ("falcon", {"new_decoder_architecture": False}),
        (
            "falcon",
            {"new_decoder_architecture": False, "multi_query": False, "parallel_attn": False, "num_kv_heads": 6},
        ),
        ("starcoder2", {"use_bias": False}),
        ("umt5", {"tie_word_embeddings": False}),
        ("opt", {"word_embed_proj_dim": 33, "do_layer_norm_before": False}),
        ("opt", {"word_embed_proj_dim": 90, "tie_word_embeddings": False}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 3.0, "rope_theta": 300.0}}),
    ],
    sample=0,
)
def test_other_forms(tmp_path, family, config):
    assert_same_scores(load(write_model(tmp_path, family, **config)), Reference(tmp_path))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gpt_neox", {"rope_parameters": ABSENT, "rotary_pct": 0.8, "rotary_emb_base": 77}),
        ("gemma4_text", {"per_layer_config": ABSENT, "global_head_dim": 16, "num_global_key_value_heads": 1}),
        ("qwen3_next", {"layer_types": ABSENT, "rope_parameters": ABSENT, "partial_rotary_factor": 0.6}),
        ("olmo3", {"rope_parameters": ABSENT, "rope_theta": 77, "rope_scaling": {"rope_type": "yarn", "factor": 2.0}}),
        ("bloom", {"hidden_size": ABSENT, "n_embed": 60}),
    ],
    ids=name_of,
)
def test_keys_as_the_published_files_have_them(tmp_path, family, config):
    edit_json(write_model(tmp_path, family) / "config.json", **config)
    assert_same_scores(load(tmp_path), Reference(tmp_path))


@pytest.mark.skipif(EVERYTHING, reason="test_scores_greedy_search_and_beams covers this")
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("family", [*BLOCKS, *VARIANTS])
def test_a_family_runs_on_the_stand_in(tmp_path, family, device):
    generator, reference = load(write_model(tmp_path, family)), Reference(tmp_path)
    (result,) = generator.generate([PROMPT[:9]], max_new_tokens=4, eos_token_id=[])
    assert result.log_probs == pytest.approx(reference.target_log_probs(PROMPT[:9], result.tokens), abs=2e-4)


def test_the_blocks_and_adapters_on_every_instruction_set(tmp_path):
    program = f"""
import sys, plait
for folder in sys.argv[1:]:
    generator = plait.Generator(folder, weight_dtype="f32", kv_dtype="f32", adapters={{"a": folder + "-adapter"}})
    print(generator.log_probs([{PROMPT[:1]}], [{PROMPT[1:]}], adapter="a")[0])
"""
    folders = [
        write_model(tmp_path / family, family)
        for family in ("qwen3_next", "gemma4_unified_text", "gpt_oss", "deepseek_v3")
    ]
    references = [write_adapter(f"{folder}-adapter", folder, target_modules=["o_proj"]) for folder in folders]
    expected = [pytest.approx(each.target_log_probs(PROMPT[:1], PROMPT[1:]), abs=2e-4) for each in references]
    for isa in _native.system_info()["isas"]:
        assert list(map(json.loads, run_python(program, *folders, env={"PLAIT_ISA": isa}).splitlines())) == expected, (
            isa
        )


def test_a_flat_multimodal_config(tmp_path):
    path = write_model(tmp_path, "qwen2_5_vl") / "config.json"
    expected, text = load(tmp_path).log_probs([PROMPT]), json.loads(path.read_text())["text_config"]
    old_rope = {"rope_parameters": ABSENT, "rope_theta": 300.0, "rope_scaling": {"type": "mrope"}}
    edit_json(path, **text | old_rope | {"model_type": "qwen2_5_vl", "text_config": ABSENT})
    assert load(tmp_path).log_probs([PROMPT]) == expected


@pytest.mark.parametrize(
    ("family", "unused"),
    [
        ("qwen3_5", "mtp.layers.0.mlp.up_proj.weight"),
        ("deepseek_v3", "model.layers.3.eh_proj.weight"),
        ("gemma4", "model.language_model.layers.4.self_attn.k_proj.weight"),
        ("gpt_neox", "gpt_neox.layers.0.attention.bias"),
    ],
)
def test_tensors_that_published_files_hold_in_vain(tmp_path, family, unused):
    expected = load(write_model(tmp_path, family)).log_probs([PROMPT])
    edit_tensors(tmp_path, lambda old: old | {unused: torch.zeros(3, dtype=torch.uint8)})
    assert load(tmp_path).log_probs([PROMPT]) == expected


def test_mxfp4_experts(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    write_model(tmp_path, "gpt_oss", hidden_size=64, intermediate_size=96)
    dice, packed = torch.Generator().manual_seed(0), {}

    def unpacked(name, tensor):
        if not name.endswith(("gate_up_proj", "down_proj")):
            return tensor
        shape = (len(tensor), tensor.shape[2], tensor.shape[1] // 32)
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=dice, dtype=torch.uint8)
        scales = packed[f"{name}_scales"] = torch.randint(120, 125, shape, generator=dice, dtype=torch.uint8)
        return convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    edit_tensors(tmp_path, lambda old: {name: unpacked(name, old[name]) for name in old})
    reference = Reference(tmp_path)
    edit_tensors(tmp_path, lambda old: {name: old[name] for name in old if f"{name}_blocks" not in packed} | packed)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_same_scores(load(tmp_path), reference)

    edit_tensors(tmp_path, lambda old: old | {name: packed[name][..., :8] for name in packed if "blocks" in name})
    with pytest.raises(plait.CheckpointError, match=r"_blocks must be U8 of shape"):
        load(tmp_path)


@on_both(sample=0)
def test_long_rope_keeps_short_and_long_sequences_apart(tmp_path):
    """The model is short up to 75 tokens. Both prompts begin with the same two pages."""
    generator, reference = load(write_model(tmp_path, "phi3")), Reference(tmp_path)
    for prompt in [PROMPT[:65], PROMPT + PROMPT[:20], PROMPT[:66], PROMPT + PROMPT[:4], PROMPT + PROMPT[:5]]:
        (result,) = generator.generate([prompt], max_new_tokens=3)
        expected = [
            reference.target_log_probs(prompt + result.tokens[:count], [result.tokens[count]])[0] for count in range(3)
        ]
        assert result.log_probs == pytest.approx(expected, abs=2e-4)
    assert generator.stats().reused_tokens >= 2 * 64


@on_both("family", ["llama", "gpt_neox", "gemma4_text"], sample=1)
def test_dynamic_rope_stretches_with_each_sequence(tmp_path, device, family):
    """Prompts on both sides of the model's 70 positions begin with the same two pages."""
    rope = {"rope_type": "dynamic", "factor": 2.5, "rope_theta": 300.0}
    by_type = {"sliding_attention": rope, "full_attention": dict(rope)}
    write_model(tmp_path, family, max_position_embeddings=70, rope_parameters=by_type if "gemma" in family else rope)
    generator, text = load(tmp_path, prefill_chunk=50), PROMPT + random_ids(60, seed=1)
    assert generator.info.max_positions == 175
    prompts, options = [text[:length] for length in (65, 100, 131, 66, 70, 100)], {"max_new_tokens": 12}
    results = [generator.generate([prompt], **options)[0] for prompt in prompts]
    for prompt, result in zip(prompts, results, strict=True):
        # transformers' model remembers the longest sequence that it has seen.
        assert result.log_probs == pytest.approx(Reference(tmp_path).greedy_log_probs(prompt, **options), abs=2e-4)
    assert generator.stats().reused_tokens >= 2 * 64 + 96
    assert generator.log_probs([text])[0] == pytest.approx(Reference(tmp_path).log_probs(text), abs=2e-4)
    if device == "cpu":
        assert load(tmp_path).generate(prompts, prompt_lookup_num_tokens=4, **options) == results


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("falcon", {"alibi": True}),
        ("bloom", {"apply_residual_connection_post_layernorm": True}),
        ("gemma4_text", {"use_bidirectional_attention": "all"}),
        ("gemma4_text", {"num_kv_shared_layers": 4}),
        ("deepseek_v2", {"norm_topk_prob": True}),
        ("deepseek_v3", {"n_group": 5}),
        ("deepseek_v3", {"topk_group": 5}),
        ("qwen3_5_text", {"linear_num_key_heads": 4}),
    ],
    ids=name_of,
)
def test_what_is_not_built_is_refused_by_name(tmp_path, family, config):
    edit_json(write_model(tmp_path, family) / "config.json", **config)
    with pytest.raises(plait.CheckpointError, match=next(iter(config))):
        load(tmp_path)
