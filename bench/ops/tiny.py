"""Each operator on input so small that only the cost of a call shows, beside the shortest eager PyTorch."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import gelu, grouped_mm, scaled_dot_product_attention

from bench.ops import experts
from bench.ops.work import Side, Work
from plait import ops


def _sinkhorn(cost: Tensor) -> Tensor:
    kernel, v = cost.exp(), torch.ones(cost.shape[1])
    while True:
        u = 1 / (cost.shape[0] * (kernel @ v + 1e-8))
        v, earlier = 1 / (cost.shape[1] * (u @ kernel + 1e-8)), v
        if (v - earlier).abs().mean() <= 1e-4:
            return u[:, None] * kernel * v


def _quantize(x: Tensor) -> Tensor:
    return (x / (x.abs().amax(-1, keepdim=True) / 127)).round().to(torch.int8)


def tiny() -> Iterator[Work]:
    x, w, q = torch.randn(4, 16), torch.randn(2, 16, 16), torch.randn(1, 4, 1, 16)
    w1, w2, heads_first, pool = w[0], w[1], q.transpose(1, 2), q.view(2, 2, 1, 16)
    counts, ends, table, length = (
        torch.tensor([2, 2]),
        torch.tensor([2, 4]).int(),
        torch.tensor([[1, 0]]),
        torch.tensor([4]),
    )
    ids, weights, groups = torch.tensor([[0, 1]] * 4), torch.rand(4, 2), torch.tensor([0, 0, 1, 1])
    outs, lses = torch.randn(2, 4, 1, 16), torch.randn(2, 1, 4)

    def sdpa(keys: Tensor, values: Tensor) -> Tensor:
        return scaled_dot_product_attention(heads_first, keys, values, is_causal=True).view(q.shape)

    def paged() -> Tensor:
        return sdpa(pool[table].view(heads_first.shape), pool[table].view(heads_first.shape))

    sides: dict[str, tuple[Side, Side]] = {
        "attention": (lambda: ops.attention(q, q, q, causal=True), lambda: sdpa(heads_first, heads_first)),
        "paged_attention": (lambda: ops.paged_attention(q, pool, pool, table, length), paged),
        "merge_attention": (
            lambda: ops.merge_attention(outs, lses),
            lambda: ((outs * lses.softmax(0).mT[..., None]).sum(0), lses.logsumexp(0)),
        ),
        "rope": (lambda: ops.rope(x, x, x), lambda: experts.rope(x, x, x)),
        "grouped_matmul": (lambda: ops.grouped_matmul(x, w, counts), lambda: grouped_mm(x, w, offs=ends)),
        "grouped_bias_grad": (
            lambda: ops.grouped_bias_grad(x, counts),
            lambda: x.new_zeros(2, 16).index_add_(0, groups, x),
        ),
        "ffn": (lambda: ops.ffn(x, w1, w2), lambda: gelu(x @ w1) @ w2),
        "moe_permute": (lambda: ops.moe_permute(x, ids, 2).rows, lambda: experts.permute(x, ids)),
        "moe_unpermute": (
            lambda: ops.moe_unpermute(x, ids, weights=weights),
            lambda: experts.unpermute(x, ids, weights),
        ),
        "expert_ends": (lambda: ops.expert_ends(groups, 2), lambda: groups.bincount(minlength=2).cumsum(0)),
        "sinkhorn": (lambda: ops.sinkhorn(x), lambda: _sinkhorn(x)),
        "quantize": (lambda: ops.quantize(x, "int8").values, lambda: _quantize(x)),
    }
    for name, (ours, theirs) in sides.items():
        yield Work(f"Tiny `{name}`", ours, {"eager": theirs}, 1 / 3)
