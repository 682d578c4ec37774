"""Causal attention in bf16, forward and backward, beside PyTorch's FlashAttention-2 back end."""

from collections.abc import Callable
from statistics import geometric_mean, median
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from bench import markdown
from bench.gpu.timing import seconds_in_turns
from plait import ops

TOKENS = 16384
HEADS = 32


class Shape(NamedTuple):
    length: int
    channels: int
    kv_heads: int

    @property
    def forward_operations(self) -> int:
        """Two products, over half of the pairs."""
        return 2 * TOKENS * self.length * HEADS * self.channels


SHAPES = [
    Shape(length, channels, kv_heads)
    for channels in (64, 128)
    for kv_heads in (8, HEADS)
    for length in (1024, 4096, 8192)
]


def plaits(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out: Tensor = ops.attention(q, k, v, causal=True)
    return out


def pytorchs(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def passes(shape: Shape) -> dict[str, list[Callable[[], object]]]:
    """Plait's and PyTorch's call for each pass, which have been checked against each other."""
    *inputs, dout = (
        torch.randn(TOKENS // shape.length, shape.length, heads, shape.channels, dtype=torch.bfloat16, device="cuda")
        for heads in (HEADS, shape.kv_heads, shape.kv_heads, HEADS)
    )
    leaves = [x.detach().requires_grad_() for x in inputs]
    ours, theirs = plaits(*leaves), pytorchs(*leaves)

    def gradients(out: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(out, leaves, dout, retain_graph=True)

    for found, expected in zip((ours, *gradients(ours)), (theirs, *gradients(theirs)), strict=True):
        if not (found.float() - expected).norm() < 0.01 * expected.float().norm():
            raise RuntimeError(f"Plait's attention differs from PyTorch's for {shape}")
    return {
        "Forward": [lambda: plaits(*inputs), lambda: pytorchs(*inputs)],
        "Backward": [lambda: gradients(ours), lambda: gradients(theirs)],
    }


def main(repeats: int) -> None:
    rows = []
    ratios: dict[str, list[float]] = {"Forward": [], "Backward": []}
    for shape in SHAPES:
        row = [f"{shape.length:,}", str(shape.channels), str(shape.kv_heads)]
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            for name, sides in passes(shape).items():
                # By convention the backward pass counts as five products, however many a kernel computes.
                operations = shape.forward_operations * (2.5 if name == "Backward" else 1)
                ours, theirs = seconds_in_turns(sides, repeats, calls=3)
                ratios[name].append(median(theirs) / median(ours))
                row += [markdown.figure([operations / each / 1e12 for each in side]) for side in (ours, theirs)]
                row.append(f"{ratios[name][-1]:.2f}x")
        rows.append(row)

    print(f"Causal attention in bf16, on {TOKENS:,} tokens with {HEADS} query heads, in TFLOP/s\n")
    header = [title for name in ratios for title in (f"{name}: Plait", "FlashAttention-2", "Ratio")]
    print(markdown.table(["Length", "Channels", "KV heads", *header], rows), end="\n\n")
    for name, each in ratios.items():
        summary = f"{name}, {geometric_mean(each):.2f}x on average and {min(each):.2f}x at least"
        print(markdown.verdict(f"{summary}. As fast as FlashAttention-2 on every shape", min(each) >= 1))
