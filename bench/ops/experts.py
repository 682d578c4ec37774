"""The works of a mixture of experts, and RoPE."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, linear, silu

from bench.ops.work import Limit, Peers, Work, compiled
from plait import ops

# Experts, those chosen, width and inner width.
LAYERS = [(64, 8, 1024, 512), (8, 2, 1536, 2816)]


def swiglu(z: Tensor) -> Tensor:
    gate, up = z.chunk(2, -1)
    return silu(gate) * up


def permute(x: Tensor, ids: Tensor) -> Tensor:
    return x.index_select(0, ids.flatten().argsort(stable=True) // ids.shape[1])


def unpermute(rows: Tensor, row_of: Tensor, weights: Tensor) -> Tensor:
    return (rows[row_of] * weights[..., None]).sum(1)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _plait(x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
    routed = ops.moe_permute(x, ids, len(up))
    rows = ops.ffn(routed.rows, up.mT, down.mT, activation="swiglu", counts=routed.counts)
    return ops.moe_unpermute(rows, routed.row_of, weights=weights)


def _loop(x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
    parts = permute(x, ids).split(ids.flatten().bincount(minlength=len(up)).tolist())
    rows = torch.cat([linear(swiglu(linear(part, up[e])), down[e]) for e, part in enumerate(parts) if len(part)])
    return unpermute(rows, ids.flatten().argsort(stable=True).argsort().view(ids.shape), weights)


def _grouped(x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
    experts, order = ids.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(len(up)), right=True, out_int32=True)
    rows = grouped_mm(swiglu(grouped_mm(x[order // ids.shape[1]], up.mT, offs=ends)), down.mT, offs=ends)
    return unpermute(rows, order.argsort().view(ids.shape), weights)


def moe() -> Iterator[Work]:
    """Weights lie as transformers keeps them, and Plait packs them afresh in every call."""
    for experts, chosen, width, inner in LAYERS:
        up, down = (torch.randn(experts, *shape).bfloat16() / 32 for shape in ((2 * inner, width), (width, inner)))
        for tokens in (16, 512):
            weights, ids = torch.rand(tokens, experts).topk(chosen)
            inputs = torch.randn(tokens, width).bfloat16(), ids, weights.bfloat16(), up, down
            peers: Peers = {
                "loop": partial(_loop, *inputs),
                "grouped_mm": partial(_grouped, *inputs),
                "compiled": compiled(_grouped, *inputs),
            }
            read = Limit("bandwidth", len(ids.unique()) * 6 * width * inner, target=0.7)
            limit = read if tokens == 16 else Limit("peak", ids.numel() * 6 * width * inner)
            title = f"MoE, bf16, {chosen} of {experts} experts of {width} x {inner}, {tokens} tokens"
            yield Work(title, partial(_plait, *inputs), peers, None if tokens == 16 else 1.7, limit)


def copies() -> Iterator[Work]:
    """The limit is a copy that reads and writes as many bytes in all, into memory that it already has."""

    def work(title: str, ours: partial[Tensor], theirs: partial[Tensor], moved: int) -> Work:
        peers: Peers = {"eager": theirs, "compiled": compiled(theirs.func, *theirs.args)}
        return Work(title, ours, peers, limit=Limit("memcpy", moved, target=0.7))

    def rows_of(x: Tensor, ids: Tensor) -> Tensor:
        return ops.moe_permute(x, ids, 64).rows  # type: ignore[no-any-return]

    for name, dtype, tokens, heads, width, chosen in (
        ("bf16", torch.bfloat16, 2048, 32, 128, 4),
        ("f32", torch.float32, 1500, 12, 80, 2),
    ):
        x, cos, sin = (torch.randn(tokens, count, width).to(dtype) for count in (heads, 1, 1))
        title = f"RoPE, {name}, {tokens:,} tokens, {heads} heads of {width}"
        yield work(title, partial(ops.rope, x, cos, sin), partial(rope, x, cos, sin), 2 * (x.nbytes + cos.nbytes))

        x = torch.randn(tokens, 1024).to(dtype)
        weights, ids = torch.rand(tokens, 64).to(dtype).topk(chosen)
        rows, row_of, *_ = ops.moe_permute(x, ids, 64)
        shape, moved = f"{name}, {tokens:,} tokens of 1,024 to {chosen} experts", x.nbytes + rows.nbytes
        yield work(f"Permute, {shape}", partial(rows_of, x, ids), partial(permute, x, ids), moved)
        yield work(
            f"Unpermute, {shape}",
            partial(ops.moe_unpermute, rows, row_of, weights=weights),
            partial(unpermute, rows, row_of, weights),
            moved,
        )
