"""Each mistake is an error that names the argument and its value."""

import re

import pytest
import torch

from ops.cases import Dice
from plait import nn, ops

Q, X, W = torch.ones(2, 3, 4, 8), torch.ones(6, 4), torch.ones(2, 4, 4)
IDS = torch.zeros(6, 2, dtype=torch.int64)
CALLS = {
    "attention": {"q": Q, "k": Q, "v": Q},
    "packed": {"q": Q[0], "k": Q[0], "v": Q[0], "cu_seqlens_q": torch.tensor([0, 1, 3])},
    "paged_attention": {"q": Q, "k_pages": Q, "v_pages": Q, "block_table": IDS[:2], "kv_lens": torch.tensor([4, 1])},
    "merge_attention": {"outs": Q[None], "lses": torch.ones(1, 2, 4, 3)},
    "rope": {"x": X, "cos": X, "sin": X, "positions": IDS[:, 0]},
    "grouped_matmul": {"x": X, "w": W, "counts": torch.tensor([2, 4]), "bias": X[:2]},
    "grouped_bias_grad": {"dy": X, "counts": torch.tensor([2, 4])},
    "ffn": {"x": X, "w1": W, "w2": W, "counts": torch.tensor([2, 4]), "b1": X[:2], "b2": X[:2]},
    "moe_permute": {"x": X, "expert_ids": IDS, "num_experts": 2},
    "moe_unpermute": {"rows": X, "row_of": IDS, "weights": X[:, :2], "bias": X, "expert_ids": IDS, "skip1": X},
    "expert_ends": {"sorted_ids": IDS[:, 0], "num_experts": 2},
    "sinkhorn": {"cost": X},
    "quantize": {"x": X, "dtype": "int4"},
}
MISTAKES = [
    ("attention", {"q": Q.double()}, "q has a type that no operator takes: torch.float64"),
    ("attention", {"q": [1.0]}, "q must be a tensor, got list"),
    ("attention", {"mask": True}, "mask must be a tensor, got bool"),
    (
        "attention",
        {"k": Q.to("meta")},
        "k must be a dense tensor on the CPU or an NVIDIA GPU, got a torch.strided one on meta",
    ),
    ("attention", {"k": Q.half()}, "k must be f32, got f16"),
    ("attention", {"q": Q[0]}, "q must be [B, S, H, D], or packed with cu_seqlens_q, got shape [3, 4, 8]"),
    ("attention", {"v": Q[:, :2]}, "v must have shape [2, 3, 4, 8], got [2, 2, 4, 8]"),
    ("attention", {"k": Q[:, :, :3], "v": Q[:, :, :3]}, "k's heads must divide q's 4, got 3"),
    ("attention", {"v": torch.ones(2, 3, 4, 513)}, "at most 512 channels, got 8 and 513"),
    ("attention", {"mask": torch.ones(3, 3)}, "mask must be bool, got f32"),
    ("attention", {"bias": torch.ones(2, 3)}, "bias must broadcast to [2, 4, 3, 3], got shape [2, 3]"),
    ("attention", {"kv_lens": [1, 4]}, "kv_lens must be from 0 to 3, got 4 at [1]"),
    ("attention", {"kv_lens": [1, 2], "kv_begin": 2}, "kv_begin + kv_lens must be at most 3, got 2 + 2"),
    ("attention", {"dropout_p": 1.0}, "dropout_p must be at least 0 and below 1, got 1"),
    ("attention", {"scale": float("nan")}, "scale must be finite, got nan"),
    ("attention", {"window": 3}, "window must be (left, right), got 3"),
    ("attention", {"align": "left"}, 'align must be one of bottom_right, top_left; got "left"'),
    ("attention", {"is_causal": True}, "no option is_causal"),
    ("attention", {"k_prefix": Q[0]}, "v_prefix is needed"),
    (
        "attention",
        {"k": ops.Quantized(Q.to(torch.int8), torch.ones(5))},
        "k's scale must broadcast to [2, 3, 4, 8], got shape [5]",
    ),
    ("packed", {"cu_seqlens_q": [0, 2, 1]}, "cu_seqlens_q must not decrease, got 1 after 2 at [2]"),
    ("packed", {"cu_seqlens_q": [1, 3]}, "cu_seqlens_q must start with 0, got 1"),
    ("packed", {"cu_seqlens_k": [0, 1, 4]}, "cu_seqlens_k must be from 0 to 3, got 4 at [2]"),
    (
        "paged_attention",
        {"block_table": IDS[:2] + torch.tensor([0, 2])},
        "block_table must be from 0 to 1, got 2 at [0, 1]",
    ),
    ("paged_attention", {"kv_lens": [7, 0]}, "kv_lens must be from 0 to 6, got 7 at [0]"),
    ("rope", {"positions": IDS[:, 0] + 6}, "positions must be from 0 to 5, got 6 at [0]"),
    ("rope", {"mode": 6}, "in 6 equal chunks, got 4"),
    ("grouped_matmul", {"counts": [4, 3]}, "counts must add up to at most 6, got 7"),
    ("grouped_matmul", {"counts": [-1, 3]}, "counts must be from 0 to 6, got -1 at [0]"),
    ("grouped_matmul", {"ends": [2, 6]}, "give either counts or ends"),
    ("grouped_matmul", {"counts": [6]}, "w must have shape [1, 4, 4], got [2, 4, 4]"),
    (
        "grouped_matmul",
        {"w": ops.Quantized(W.to(torch.int8), W[:, :3])},
        "the rows of w's scale must divide its 4, got 3",
    ),
    ("ffn", {"counts": [2, 3]}, "the groups must cover all 6 rows, got 5"),
    ("ffn", {"activation": "swiglu"}, "w2 must have shape [2, 2, 4], got [2, 4, 4]"),
    ("moe_permute", {"expert_ids": IDS + 2}, "expert_ids must be from -1 to 1, got 2 at [0, 0]"),
    ("moe_permute", {"capacity": -1}, "capacity must be at least 0, got -1"),
    ("moe_unpermute", {"row_of": IDS - 2}, "row_of must be from -1 to 5, got -2 at [0, 0]"),
    ("moe_unpermute", {"expert_ids": None}, "expert_ids is needed"),
    ("expert_ends", {"sorted_ids": torch.tensor([1, 0])}, "sorted_ids must not decrease, got 0 after 1"),
    ("attention", {"seed": 2**63}, "seed must be a tensor or signed 64-bit integers, got 9223372036854775808"),
    ("grouped_matmul", {"counts": [2, None]}, "counts must be a tensor or signed 64-bit integers, got [2, None]"),
    ("merge_attention", {"lses": [1]}, "lses must be a tensor or a list of them, got [1]"),
    ("rope", {"x": [X]}, "x must be a tensor or a tuple of them, got list"),
    ("sinkhorn", {"max_iters": 0}, "max_iters must be at least 1, got 0"),
    ("quantize", {"block": 3}, "block must divide 4, got 3"),
]


def call(name, changes):
    return getattr(ops, "attention" if name == "packed" else name)(**CALLS[name] | changes)


@pytest.mark.parametrize(("name", "changes", "message"), MISTAKES, ids=[message for *_, message in MISTAKES])
def test_mistakes(name, changes, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        call(name, changes)


@pytest.mark.filterwarnings("ignore:sinkhorn did not converge")
@pytest.mark.parametrize("name", CALLS)
def test_any_tensor_in_any_place_is_taken_or_refused(name):
    dice, refusals = Dice(0), 0
    call(name, {})
    for _ in range(300):
        argument = dice.choice([key for key, value in CALLS[name].items() if isinstance(value, torch.Tensor)])
        like = CALLS[name][argument]
        shape = [size if dice.maybe(0.8) else dice.randint(0, 5) for size in like.shape]
        shape = dice.choice([shape, shape, shape, shape[1:], [1, *shape]])
        dtype = (
            like.dtype
            if dice.maybe(0.7)
            else dice.choice([torch.bool, torch.uint8, torch.int8, torch.int64, torch.half])
        )
        try:
            call(name, {argument: torch.randint(-2, 9, shape).to(dtype)})
        except (ValueError, TypeError):
            refusals += 1
    assert 0 < refusals < 300


def test_mistakes_in_a_mixture():
    with pytest.raises(ValueError, match="swiglu, geglu, reglu; got 'swish'"):
        nn.MoE(4, 8, 2, activation="swish")
    with pytest.raises(ValueError, match="intermediate must be at least 1, got 4 and -8"):
        nn.MoE(4, -8, 2)
    with pytest.raises(ValueError, match=re.escape("x must be [..., 5], got shape [6, 4]")):
        nn.MoE(5, 8, 2)(X)
