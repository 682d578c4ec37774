"""Quantised tensors."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from plait.ops._operator import Arguments, Operator, Tensors


class Quantized(NamedTuple):
    """Integers that stand for `(values + offset) * scale`.

    `values` are int8, or uint8 for int4: two to a byte along the last axis, the first in the low bits.
    """

    values: Tensor
    scale: Tensor
    offset: Tensor | None = None

    @property
    def dtype(self) -> Literal["int8", "int4"]:
        """The type of the integers."""
        return "int4" if self.values.dtype == torch.uint8 else "int8"

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the tensor that it stands for."""
        return unpacked_shape(self.values)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The tensor that it stands for. A scale or offset needs all its axes here, as `quantize` gives them."""
        levels = self.values.view(torch.int8)
        if self.dtype == "int4":
            levels = torch.stack([levels << 4 >> 4, levels >> 4], -1).flatten(-2)

        def spread(shared: Tensor | float) -> Tensor | float:
            if not isinstance(shared, Tensor):
                return shared
            if 1 < shared.dim() < levels.dim():
                raise ValueError(f"dequantize: a scale or offset must have {levels.dim()} axes, got {[*shared.shape]}")
            for axis in range(-shared.dim(), 0):
                if shared.shape[axis] not in (1, levels.shape[axis]):
                    shared = shared.repeat_interleave(levels.shape[axis] // shared.shape[axis], axis)
            return shared.float()

        return ((levels + (0.0 if self.offset is None else spread(self.offset))) * spread(self.scale)).to(dtype)


class StaticQuant(NamedTuple):
    """Turns a result `y` into the int8 nearest to `y * scale + offset`."""

    scale: Tensor | float
    offset: Tensor | float | None = None


Operand = Tensor | Quantized
QUANT = "Tensor? quant_scale=None, Tensor? quant_offset=None"


def unpacked_shape(values: Tensor) -> tuple[int, ...]:
    """The shape of a tensor, counting each int4."""
    return (*values.shape[:-1], 2 * values.shape[-1]) if values.dtype == torch.uint8 else (*values.shape,)


def scales_of(names: str) -> str:
    """The parameters that `operands` adds for these, in PyTorch's schema language."""
    return ", ".join(f"Tensor? {name}_{part}=None" for name in names.split() for part in ("scale", "offset"))


def operands(**tensors: Operand | None) -> Arguments:
    """Arguments that are all plain tensors."""
    arguments: Arguments = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, Quantized):
            arguments |= {
                name: tensor.values,
                f"{name}_scale": _as_floats(tensor.scale),
                f"{name}_offset": _as_floats(tensor.offset),
            }
        else:
            arguments[name] = tensor
    return arguments


def with_all_axes(tensor: Quantized) -> Quantized:
    """The same, with a scale and offset that are tensors with as many axes as the values."""
    values, scale, offset = tensor
    return Quantized(values, _with_axes(scale, values), None if offset is None else _with_axes(offset, values))


def quant_arguments(quant: StaticQuant | None) -> Arguments:
    """The arguments for `QUANT`."""
    if quant is None:
        return {}
    if not isinstance(quant, StaticQuant):
        raise TypeError(f"quant must be a StaticQuant, got {quant!r}")
    return {"quant_scale": _as_floats(quant.scale), "quant_offset": _as_floats(quant.offset)}


def result_dtype(arguments: Arguments, like: Tensor) -> torch.dtype:
    """What the caller asked for, or else the input's float type."""
    if "out_dtype" in arguments:
        return arguments["out_dtype"]  # type: ignore[no-any-return]
    return like.dtype if like.is_floating_point() else torch.float32


def requantized(values: Tensor, arguments: Arguments) -> Operand:
    """A result that `QUANT` may have turned into integers, with what turns them back."""
    scale, offset = arguments.get("quant_scale"), arguments.get("quant_offset")
    if scale is None:
        return values
    return with_all_axes(Quantized(values, 1 / scale, None if offset is None else -offset))


def quantize(
    x: Tensor,
    dtype: Literal["int8", "int4"],
    *,
    axis: int | Sequence[int] | None = -1,
    block: int | None = None,
    scale: Tensor | float | None = None,
    offset: Tensor | float | None = None,
) -> Quantized:
    """The nearest levels to `x`. It has no gradient.

    Elements along `axis` (with None, all) share a scale, or each `block` of them do, which makes their largest
    magnitude the top level. Weights `[G, K, N]` want `axis=-2`. Or give the `scale`, and perhaps an `offset`.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"quantize: x must be a tensor, got {type(x).__name__}")
    if dtype not in ("int8", "int4") or (dtype == "int4" and (x.dim() == 0 or x.shape[-1] % 2)):
        raise ValueError(
            f"quantize: dtype must be int8, or int4 with an even last axis; got {dtype!r} for {[*x.shape]}"
        )
    arguments = {"x": x.detach(), "int4": dtype == "int4", "out_offset": _as_floats(offset)}
    if scale is not None:
        (values,) = _quantize(arguments | {"out_scale": _as_floats(scale)})
        return Quantized(
            values, _with_axes(scale, x).detach().float(), None if offset is None else _with_axes(offset, x)
        )
    shape = [*x.shape]
    for each in range(x.dim()) if axis is None else [axis] if isinstance(axis, int) else axis:
        if not -x.dim() <= each < x.dim():
            raise ValueError(f"quantize: axis must be from {-x.dim()} to {x.dim() - 1}, got {each}")
        if block is not None and (block < 1 or x.shape[each] % block):
            raise ValueError(f"quantize: block must divide {x.shape[each]}, got {block}")
        shape[each] = 1 if block is None else x.shape[each] // block
    return Quantized(*_quantize(arguments | {"scale_shape": shape, "choose_scale": True}))


def _as_floats(value: Tensor | float | None) -> Tensor | None:
    return torch.tensor(float(value), dtype=torch.float32, device="cpu") if isinstance(value, int | float) else value


def _with_axes(shared: Tensor | float, like: Tensor) -> Tensor:
    if not isinstance(shared, Tensor):
        shared = like.new_tensor(shared, dtype=torch.float32)
    return shared[(None,) * (like.dim() - shared.dim())]


def _allocate(arguments: Arguments) -> Tensors:
    x = arguments["x"]
    if arguments.get("int4"):
        outputs = {"out": x.new_empty((*x.shape[:-1], x.shape[-1] // 2), dtype=torch.uint8)}
    else:
        outputs = {"out": x.new_empty(x.shape, dtype=torch.int8)}
    if arguments.get("choose_scale"):
        outputs["out_scale"] = x.new_empty(arguments["scale_shape"], dtype=torch.float32)
    return outputs


_quantize = Operator(
    "quantize",
    f"Tensor x, bool int4=False, {scales_of('out')}, bool choose_scale=False, SymInt[]? scale_shape=None",
    _allocate,
)
