"""The families with experts, and every quirk of their checkpoints, against transformers."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

import plait
import plait.transformers
from checkpoints import ABSENT, edit_json, random_ids, write_model
from cuda_tensors import cuda_tensors
from devices import on_both
from test_families import PROMPT, assert_equals_transformers, load
from tiny_configs import MIXTURES

SHAPES = [
    *((family, {}) for family in MIXTURES),
    ("mixtral", {"sliding_window": 9, "num_experts_per_tok": 5, "head_dim": 14}),
    ("qwen3_moe", {"norm_topk_prob": True, "attention_bias": True, "head_dim": 18}),
    ("qwen3_moe", {"mlp_only_layers": [2]}),
    ("qwen3_moe", {"decoder_sparse_step": 2}),
    ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 9}),
    ("olmoe", {"clip_qkv": 0.7, "norm_topk_prob": True, "attention_bias": True}),
    (
        "granitemoe",
        {
            "embedding_multiplier": 3,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.4,
            "logits_scaling": 2,
            "attention_bias": True,
        },
    ),
]


@on_both("family,config", SHAPES, sample=len(MIXTURES))
def test_shapes(tmp_path, family, config):
    assert_equals_transformers(write_model(tmp_path, family, **config))


@pytest.mark.parametrize("family", MIXTURES)
def test_what_config_json_leaves_out(tmp_path, family):
    absent = dict.fromkeys(["rope_parameters", "rms_norm_eps", "sliding_window", "norm_topk_prob"], ABSENT)
    edit_json(write_model(tmp_path, family) / "config.json", **absent)
    assert_equals_transformers(tmp_path)


@pytest.mark.parametrize("family", MIXTURES)
def test_stacked_experts(tmp_path, family):
    model = AutoModelForCausalLM.from_pretrained(write_model(tmp_path / "first", family))
    model.save_pretrained(tmp_path / "second", save_original_format=False)
    assert load(tmp_path / "first").log_probs([PROMPT]) == load(tmp_path / "second").log_probs([PROMPT])


@pytest.mark.parametrize("weight_dtype", ["f32", "bf16", "int8", "int4"])
def test_the_same_bits_in_any_batch(tmp_path, weight_dtype):
    prompts = [random_ids(length, seed=length) for length in (1, 30, 75, 4)]
    alone = plait.Generator(write_model(tmp_path, "olmoe"), weight_dtype=weight_dtype, threads=1, prefill_chunk=7)
    together = plait.Generator(tmp_path, weight_dtype=weight_dtype, threads=3)
    assert together.generate(prompts, max_new_tokens=8) == [
        alone.generate([each], max_new_tokens=8)[0] for each in prompts
    ]


@pytest.mark.parametrize(
    ("family", "config"), [("qwen3_moe", {}), ("gpt_oss", {"num_local_experts": 5, "head_dim": 10})]
)
def test_cuda_experts_of_transformers_have_the_stock_gradients(tmp_path, family, config):
    load_model = partial(AutoModelForCausalLM.from_pretrained, write_model(tmp_path, family, **config))
    models = [load_model(dtype=torch.float32, experts_implementation=name) for name in ("plait", "eager")]
    with cuda_tensors():
        ids = torch.tensor([random_ids(90)], device="cuda")
        ours, theirs = (torch.autograd.grad(each.cuda()(ids, labels=ids).loss, [*each.parameters()]) for each in models)
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)


def test_bad_checkpoints(tmp_path):
    write_model(tmp_path, "mixtral")
    for changes, words in [
        ({"num_experts_per_tok": 6}, "at most the number of experts, 5"),
        ({"num_experts_per_tok": 2, "num_local_experts": 4}, "gate.weight has shape"),
    ]:
        edit_json(tmp_path / "config.json", **changes)
        with pytest.raises(plait.CheckpointError, match=words):
            load(tmp_path)
