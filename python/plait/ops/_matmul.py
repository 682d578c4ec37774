"""Matmuls in groups, and the feed-forward layer."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from plait.ops._operator import Arguments, Gradients, Indices, Operator, Tensors, as_indices
from plait.ops._quantized import (
    QUANT,
    Operand,
    Quantized,
    StaticQuant,
    operands,
    quant_arguments,
    requantized,
    result_dtype,
    scales_of,
    unpacked_shape,
    with_all_axes,
)

Activation = Literal["relu", "silu", "gelu", "gelu_tanh", "fast_gelu"]
GatedActivation = Literal["swiglu", "geglu", "reglu"]

GATES: dict[str, Activation] = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}
_GROUPS = "Tensor? counts=None, Tensor? ends=None"


def grouped_matmul(
    x: Operand | list[Operand],
    w: Operand | list[Operand],
    counts: Indices | None = None,
    *,
    ends: Indices | None = None,
    split: Literal["m", "k", "none"] | None = None,
    bias: Tensor | Sequence[Tensor] | None = None,
    activation: Activation | None = None,
    quant: StaticQuant | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """`activation(x_g @ w_g + bias_g)` for each group, given their `counts` or their cumulative `ends`.

    With `split="m"`, the default, the rows of `x [M, K]` are grouped, and `w` is `[G, K, N]` or a list. With `"k"`, the
    columns of `x` and rows of `w [K, N]` are, and the result is `[G, M, N]`. With `"none"`, lists give a list.
    """
    shared = {"activation": activation, "out_dtype": out_dtype} | quant_arguments(quant)
    if _is_list(x):
        if split not in (None, "none") or counts is not None or ends is not None or not _is_list(w) or len(w) != len(x):
            raise ValueError(
                f"grouped_matmul: a list of {len(x)} x needs as many w, and no other split, counts or ends"
            )
        if bias is not None and len(bias) != len(x):
            raise ValueError(f"grouped_matmul: bias must have {len(x)} rows, got {len(bias)}")
        each = [operands(x=x[g], w=w[g], bias=None if bias is None else bias[g]) for g in range(len(x))]
        return [_multiply(own | shared | {"split": "none"}) for own in each]
    arguments = operands(x=x, w=_stack("w", w), bias=_stack("bias", bias))  # type: ignore[arg-type]
    return _multiply(arguments | shared | _groups(counts, ends) | {"split": split})


def grouped_bias_grad(dy: Tensor, counts: Indices | None = None, *, ends: Indices | None = None) -> Tensor:
    """The column sums `[G, N]` of each group of `dy [M, N]`, or with no groups, of `dy [G, C, N]`. No gradient."""
    return _grouped_bias_grad({"dy": dy} | _groups(counts, ends))[0]


def ffn(
    x: Operand,
    w1: Operand,
    w2: Operand,
    *,
    activation: Activation | GatedActivation = "gelu",
    counts: Indices | None = None,
    ends: Indices | None = None,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    gate: Literal["first", "second"] | None = None,
    quant: StaticQuant | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`activation(x @ w1 + b1) @ w2 + b2`, for `x [..., H]`, `w1 [H, F]` and `w2 [F, H]`.

    A gated activation takes `w1 [H, 2F]`, whose first half is the gate unless `gate` says otherwise; giving `gate`
    makes any activation gated. With `counts` or `ends`, rows are sorted by expert and parameters have an axis of them.
    """
    arguments = operands(x=x, w1=w1, w2=w2) | quant_arguments(quant)
    values = arguments["x"]
    leading = values.shape[:-1] if isinstance(values, Tensor) and values.dim() not in (0, 2) else None
    if leading is not None:
        for name in ("x", "x_scale", "x_offset"):
            if (part := arguments.get(name)) is not None and part.dim() > 0:
                arguments[name] = part.expand(*leading, -1).reshape(leading.numel(), part.shape[-1])
    arguments |= activation_arguments(activation, gate)
    (out,) = _ffn(arguments | _groups(counts, ends) | {"b1": b1, "b2": b2, "out_dtype": out_dtype})
    return out if leading is None else out.reshape(*leading, out.shape[-1])


def activation_arguments(activation: str, gate: str | None) -> Arguments:
    """`ffn`'s two options, as its kernel takes them."""
    return {"activation": GATES.get(activation, activation), "gate": gate or ("first" if activation in GATES else None)}


def _groups(counts: Indices | None, ends: Indices | None) -> Arguments:
    return {"counts": as_indices("counts", counts), "ends": as_indices("ends", ends)}


def _is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and not isinstance(value, Quantized)


def _stack(name: str, parts: Any) -> Any:
    if not _is_list(parts):
        return parts
    if parts and all(isinstance(part, Quantized) for part in parts):
        values, scales, offsets = zip(*(with_all_axes(part) for part in parts), strict=True)
        given = [offset for offset in offsets if offset is not None]
        filled = [torch.zeros_like(given[0]) if offset is None else offset for offset in offsets] if given else None
        return Quantized(_stack(name, values), _stack(f"{name}'s scale", scales), _stack(f"{name}'s offset", filled))
    if not parts or any(not isinstance(part, Tensor) or part.shape != parts[0].shape for part in parts):
        shapes = [getattr(part, "shape", part) for part in parts]
        raise ValueError(f"grouped_matmul: {name} must list tensors of one shape, got {shapes}")
    return torch.stack([*parts])


def _multiply(arguments: Arguments) -> Operand:
    (out,) = _grouped_matmul(arguments)
    if "quant_scale" in arguments:
        arguments = {name: _by_row(arguments, name, out) for name in ("quant_scale", "quant_offset")}
    return requantized(out, arguments)


def _by_row(arguments: Arguments, name: str, out: Tensor) -> Tensor | None:
    """A scale or offset that is given for each group, against the result."""
    part: Tensor | None = arguments[name]
    if part is None or part.dim() < 2 or part.shape[0] == 1:
        return part
    if arguments["split"] == "k":
        return part[:, None]
    ends = arguments["ends"] if arguments["counts"] is None else arguments["counts"].cumsum(0)
    return part[torch.searchsorted(ends[:-1].long(), torch.arange(out.shape[0]), right=True)]


def _group_axis(arguments: Arguments) -> tuple[int, ...]:
    groups = arguments.get("counts", arguments.get("ends"))
    return () if groups is None else groups.shape[:1] or (1,)


def _allocate_product(arguments: Arguments) -> Tensors:
    x = arguments["x"]
    shape = (
        *(_group_axis(arguments) if arguments.get("split") == "k" else ()),
        *x.shape[:1],
        *unpacked_shape(arguments["w"])[-1:],
    )
    if "quant_scale" in arguments:
        return {"out": x.new_empty(shape, dtype=torch.int8)}
    unscaled = x.dtype == torch.int8 and not any(name in arguments for name in ("x_scale", "w_scale", "out_dtype"))
    return {"out": x.new_empty(shape, dtype=torch.int32 if unscaled else result_dtype(arguments, x))}


def _allocate_ffn(arguments: Arguments) -> Tensors:
    x = arguments["x"]
    return {"out": x.new_empty((*x.shape[:1], *unpacked_shape(arguments["w2"])[-1:]), dtype=result_dtype(arguments, x))}


def _allocate_sums(arguments: Arguments) -> Tensors:
    dy = arguments["dy"]
    return {"out": dy.new_empty((*(_group_axis(arguments) or dy.shape[:1]), *dy.shape[-1:]))}


_grouped_matmul = Operator(
    "grouped_matmul",
    f"Tensor x, Tensor w, {_GROUPS}, str? split=None, Tensor? bias=None, str? activation=None, "
    f"ScalarType? out_dtype=None, {scales_of('x w')}, {QUANT}",
    _allocate_product,
    gradients=Gradients("x w bias"),
    narrowed="x w",
)
_ffn = Operator(
    "ffn",
    f"Tensor x, Tensor w1, Tensor w2, str activation, {_GROUPS}, Tensor? b1=None, Tensor? b2=None, str? gate=None, "
    f"ScalarType? out_dtype=None, {scales_of('x w1 w2')}, {QUANT}, bool trusted=False",
    _allocate_ffn,
    gradients=Gradients("x w1 w2 b1 b2"),
    narrowed="x w1 w2",
)
_grouped_bias_grad = Operator("grouped_bias_grad", f"Tensor dy, {_GROUPS}", _allocate_sums)
