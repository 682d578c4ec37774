"""Callers' arrays of any shape and framework, as the flat ones that the C++ library takes and checks."""

import math
from typing import Any, Literal

from plait.comm._arrays import Array, is_tensor

Mode = Literal["sum", "mean"]


def as_array(values: Any, dtype: str) -> Array:
    """Tensors stay, other arrays become NumPy's with the type they have, and lists of floats take `dtype`."""
    if values is None or is_tensor(values):
        return values
    import numpy

    if hasattr(values, "dtype"):
        array = numpy.asarray(values) if hasattr(values, "__array__") else numpy.from_dlpack(values)
    else:
        array = numpy.asarray(values)
        if array.size == 0 or (dtype == "float32" and array.dtype.kind in "fi"):
            array = array.astype(dtype)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"expected an array of {dtype}, got {type(values).__name__} that holds {array.dtype}")
    # DLPack cannot describe a column of a record array, say.
    return array if array.flags.c_contiguous else array.copy()


def is_on_gpu(array: Array) -> bool:
    return is_tensor(array) and array.is_cuda


def as_array_beside(ids: Array, values: Any, dtype: str) -> Array:
    """Numbers and lists go to the device of the ids. Arrays stay where they are."""
    if values is None or getattr(values, "ndim", 0) > 0 or not is_on_gpu(ids):
        return as_array(values, dtype)
    import torch

    return torch.as_tensor(as_array(values, dtype), device=ids.device)


def _even_offsets(ids: Array) -> Array:
    """Those of the bags along the last axis."""
    bags, length = math.prod(ids.shape[:-1]), ids.shape[-1]
    if is_on_gpu(ids):
        import torch

        if length:
            return torch.arange(0, bags * length + 1, length, device=ids.device)
        return ids.new_zeros(bags + 1, dtype=torch.int64)
    import numpy

    return numpy.arange(bags + 1) * length


def empty_like(like: Array, shape: tuple[int, ...], dtype: str) -> Array:
    if is_tensor(like):
        import torch

        return torch.empty(shape, dtype=getattr(torch, dtype), device=like.device if like.is_cuda else "cpu")
    import numpy

    return numpy.empty(shape, dtype)


def like_callers(result: Array, given: Any) -> Array:
    """In the framework of `given`, if that follows the array API."""
    if is_tensor(result) or not hasattr(given, "__array_namespace__"):
        return result
    return given.__array_namespace__().asarray(result)


class Bags:
    """A call's ids. An argument of the wrong shape passes as it is, so that every rank hears of the error."""

    def __init__(self, ids: Array, *, offsets: Array = None, mode: Mode | None = None, weights: Array = None) -> None:
        if ids is None:
            raise TypeError("ids must be an array of integers, got None")
        self.ids = as_array(ids, "int64")
        offsets = as_array_beside(self.ids, offsets, "int64")
        # The shape of the result, but for its last axis.
        self.shape = tuple(self.ids.shape)
        if offsets is not None:
            self.shape = (max(math.prod(offsets.shape) - 1, 0),)
        elif mode is not None and self.shape:
            offsets = _even_offsets(self.ids)
            self.shape = self.shape[:-1]
        self.arguments = {
            "ids": self.ids.reshape(-1),
            "offsets": offsets,
            "mode": mode,
            "weights": self.for_each_id(as_array_beside(self.ids, weights, "float32")),
        }

    def for_each_id(self, values: Array) -> Array:
        return values.reshape(-1) if values is not None and values.shape == self.ids.shape else values

    def times(self, timestamps: Array) -> Array:
        """One that lacks the last axes of the ids holds for all ids along those."""
        times = as_array_beside(self.ids, timestamps, "int64")
        if times is None or times.shape != self.ids.shape[: times.ndim]:
            return times
        repeats = math.prod(self.ids.shape[times.ndim :])
        return (times.repeat_interleave if is_tensor(times) else times.repeat)(repeats).reshape(-1)

    def for_each_bag(self, rows: Array, dim: int) -> Array:
        rows = as_array_beside(self.ids, rows, "float32")
        if rows is not None and rows.shape == (*self.shape, dim):
            rows = rows.reshape(-1, dim)
        return rows.contiguous() if is_tensor(rows) else rows
