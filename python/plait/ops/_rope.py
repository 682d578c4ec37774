"""Rotary position embeddings."""

from typing import Literal, TypeVar

import torch
from torch import Tensor

from plait.ops._operator import Gradients, Operator, is_recording, launch

Rotated = TypeVar("Rotated", Tensor, tuple[Tensor, ...])


def rope(
    x: Rotated,
    cos: Tensor,
    sin: Tensor,
    *,
    mode: Literal["half", "quarter", "interleave", "interleave_half"] | int = "half",
    positions: Tensor | None = None,
    inplace: bool = False,
) -> Rotated:
    """`x * cos + rot(x) * sin` on as many of the first channels as `cos` has, for a tensor or a tuple such as `(q, k)`.

    `rot` cuts them into chunks (2, 4, one for each channel, or the number given as `mode`) and turns each two,
    `(a, b)`, into `(-b, a)`. The tables broadcast against `x`, or are `[rows, R]`, with `positions` to pick from them.
    """
    if isinstance(mode, int) and mode < 2:
        raise ValueError(f"rope: mode must be a name or an even, positive number of chunks, got {mode}")
    tensors = x if isinstance(x, tuple) else (x,)
    shared = {"cos": cos, "sin": sin, "chunks" if isinstance(mode, int) else "mode": mode, "positions": positions}
    for each in tensors:
        if not isinstance(each, Tensor):
            raise TypeError(f"rope: x must be a tensor or a tuple of them, got {type(each).__name__}")
    if inplace and not (is_recording() or _tracked(*tensors, cos, sin) or any(map(Tensor.is_neg, tensors))):
        launch("rope_each", [shared | {"x": each, "out": each} for each in tensors])
        torch.autograd.graph.increment_version(tensors)
        return x
    # A table's gradient needs x as it was.
    results: list[Tensor] = [_rope(shared | {"x": each.clone() if inplace else each})[0] for each in tensors]
    if inplace:
        results = [each.copy_(result) for each, result in zip(tensors, results, strict=True)]
    return (*results,) if isinstance(x, tuple) else results[0]


def _tracked(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(getattr(tensor, "requires_grad", False) for tensor in tensors)


_rope = Operator(
    "rope",
    "Tensor x, Tensor cos, Tensor sin, str? mode=None, int chunks=0, Tensor? positions=None",
    lambda arguments: {"out": torch.empty_like(arguments["x"])},
    gradients=Gradients("x cos sin", always="x", together="cos sin", summed="cos sin"),
)
