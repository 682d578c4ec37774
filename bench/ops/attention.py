"""Attention's works. PyTorch gets each tensor in the layout that it prefers, [B, H, S, D], and so does Plait."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from bench.ops.work import Limit, Peers, Work, compiled, with_backward
from plait import ops

DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}
# Batch, tokens, query heads, KV heads and channels.
CAUSAL_SHAPES = [(1, 2048, 16, 16, 64), (3, 700, 8, 2, 128), (16, 200, 6, 6, 80)]
DECODE_SHAPES = [(16, 2048, 32, 8, 128), (1, 100_000, 16, 4, 64)]
PAGE = 16


def _inputs(batch: int, length: int, heads: int, kv_heads: int, width: int, dtype: str) -> list[Tensor]:
    return [torch.randn(batch, count, length, width).to(DTYPES[dtype]) for count in (heads, kv_heads, kv_heads)]


def _plait(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    out: Tensor = ops.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), causal=True, **options)
    return out.transpose(1, 2)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1], **options)


def _describe(batch: int, length: int, heads: int, kv_heads: int, width: int) -> str:
    return f"{batch} x {length:,} tokens, {heads}/{kv_heads} heads of {width}"


def causal() -> Iterator[Work]:
    """FlexAttention has no backward pass on a CPU."""
    for shape in CAUSAL_SHAPES:
        batch, length, heads, _, width = shape
        operations = 2 * batch * heads * width * length * (length + 1)
        blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, length, length, device="cpu")
        for dtype, forward_ratio, training_ratio in (("bf16", 3, 2.5), ("f32", 2, 2)):
            inputs = _inputs(*shape, dtype)
            flex = compiled(partial(flex_attention, block_mask=blocks, enable_gqa=True), *inputs)
            peers: Peers = {
                "SDPA": partial(_sdpa, *inputs),
                "compiled": compiled(_sdpa, *inputs),
                "FlexAttention": flex,
            }
            limit = Limit("peak", operations, dtype, 0.45 if dtype == "bf16" else None)
            yield Work(f"Causal, {dtype}, {_describe(*shape)}", partial(_plait, *inputs), peers, forward_ratio, limit)

            inputs = [tensor.detach().requires_grad_() for tensor in inputs]
            train = partial(with_backward, inputs=inputs, dout=torch.randn_like(inputs[0]))
            peers = {"SDPA": train(partial(_sdpa, *inputs)), "compiled": train(compiled(_sdpa, *inputs))}
            yield Work(
                "  with backward",
                train(partial(_plait, *inputs)),
                peers,
                training_ratio,
                Limit("peak", 3.5 * operations, dtype),
            )


def dropout() -> Iterator[Work]:
    """The sides draw differently, so they are compared with dropout too rare to matter."""
    for shape in CAUSAL_SHAPES[:2]:
        inputs = [tensor.requires_grad_() for tensor in _inputs(*shape, "bf16")]
        train = partial(with_backward, inputs=inputs, dout=torch.randn_like(inputs[0]))
        ours, theirs, ours_rarely, theirs_rarely = (
            train(partial(side, *inputs, dropout_p=p)) for p in (0.1, 1e-8) for side in (_plait, _sdpa)
        )
        peers = {"SDPA": theirs, "compiled": train(compiled(partial(_sdpa, dropout_p=0.1), *inputs))}
        yield Work(
            f"Training with dropout, bf16, {_describe(*shape)}", ours, peers, 4, check=(ours_rarely, theirs_rarely)
        )


def packed() -> Iterator[Work]:
    for count, longest in ((12, 1024), (64, 128)):
        dice = Random(0)
        yield _packed([dice.randint(longest // 16, longest) for _ in range(count)])


def _packed(lengths: list[int]) -> Work:
    inputs = [torch.randn(sum(lengths), 16, 64).bfloat16().requires_grad_() for _ in "qkv"]
    offsets = torch.tensor([0, *accumulate(lengths)])
    live = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    places = live.flatten().nonzero()[:, 0]

    def each_alone(*tensors: Tensor) -> Tensor:
        documents = zip(*(tensor.split(lengths) for tensor in tensors), strict=True)
        return torch.cat([_sdpa(*(x.transpose(0, 1)[None] for x in parts))[0].transpose(0, 1) for parts in documents])

    def padded(*tensors: Tensor) -> Tensor:
        boxes = (x.new_zeros(live.numel(), 16, 64).index_copy(0, places, x).unflatten(0, live.shape) for x in tensors)
        return _sdpa(*(box.transpose(1, 2) for box in boxes)).transpose(1, 2).flatten(0, 1).index_select(0, places)

    train = partial(with_backward, inputs=inputs, dout=torch.randn_like(inputs[0]))
    peers = {
        "SDPA on each": train(partial(each_alone, *inputs)),
        "SDPA, padded": train(partial(padded, *inputs)),
        "compiled, padded": train(compiled(padded, *inputs)),
    }
    title = f"Training, bf16, {len(lengths)} packed lengths up to {max(lengths)}, 16 heads of 64"
    return Work(title, train(partial(ops.attention, *inputs, causal=True, cu_seqlens_q=offsets)), peers, 4)


def paged() -> Iterator[Work]:
    """Plait reads shuffled pages. PyTorch gets contiguous keys, with a group's heads folded into rows."""
    for shape in DECODE_SHAPES:
        batch, length, heads, kv_heads, width = shape
        q = torch.randn(batch, 1, heads, width).bfloat16()
        k, v = (torch.randn(batch * length // PAGE, PAGE, kv_heads, width).bfloat16() for _ in "kv")
        table = torch.randperm(len(k)).view(batch, -1)
        plain = [pool[table].flatten(1, 2).transpose(1, 2).contiguous() for pool in (k, v)]

        def folded(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return scaled_dot_product_attention(q.view(*k.shape[:2], -1, q.shape[-1]), k, v).reshape(q.shape)

        peers: Peers = {"SDPA": partial(folded, q, *plain), "compiled": compiled(folded, q, *plain)}
        ours = partial(ops.paged_attention, q, k, v, table, torch.full((batch,), length))
        yield Work(
            f"Paged decode, bf16, {_describe(*shape)}", ours, peers, limit=Limit("bandwidth", 2 * k.nbytes, target=0.7)
        )
