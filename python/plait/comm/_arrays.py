"""Callers' arrays and types, whatever their framework. No framework is imported before it is needed."""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

from plait import _native

Array = Any
DType = Any

# Plait's names where they differ from NumPy's and PyTorch's. NumPy has only the first three.
_LONG_NAMES = {
    "f16": "float16",
    "f32": "float32",
    "f64": "float64",
    "bf16": "bfloat16",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e8m0": "float8_e8m0fnu",
}
_SHORT_NAMES = {long: short for short, long in _LONG_NAMES.items()}


def share(array: Array) -> Array:
    """A tensor as a capsule, which is quicker than its `__dlpack__` and suits parameters too. Others pass as is."""
    if not is_tensor(array):
        return array
    if array.is_neg():
        raise ValueError("a tensor must hold its values as they read, got a lazily negated view; use resolve_neg()")
    try:
        return sys.modules["torch"]._C._to_dlpack(array)
    except (RuntimeError, BufferError) as error:
        if "float8" in str(error):
            raise TypeError(f"a tensor of {array.dtype} needs PyTorch 2.10 or later") from error
        got = f"a {array.layout} one on {array.device}"
        raise TypeError(f"a tensor must be dense, and on the CPU or a GPU; got {got}") from error


def stream_on(gpu: int) -> int:
    """The address of PyTorch's current stream, or if PyTorch is not using GPUs, of the default stream."""
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_stream(gpu).cuda_stream) if torch and torch.cuda.is_initialized() else 0


def is_tensor(array: Array) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def to_dlpack(array: Array) -> Any:
    return share(array) if is_tensor(array) else array.__dlpack__(max_version=(1, 0))


def threads_for(array: Array) -> int:
    """PyTorch's setting for its tensors. Ranks usually have the cores among them, so otherwise one."""
    return sys.modules["torch"].get_num_threads() if is_tensor(array) else 1


def _is_torch(dtype: DType) -> bool:
    return type(dtype).__module__ == "torch"


def short_name(dtype: DType) -> str:
    """Plait's name for a type of NumPy or PyTorch, or for a name of theirs."""
    if not isinstance(dtype, str) and not _is_torch(dtype):
        import numpy

        dtype = numpy.dtype(dtype)
    name = str(dtype).removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)


def allocate(shape: int | Sequence[int], dtype: DType, allocate_bytes: Callable[[int], Array]) -> Array:
    """An array over NumPy bytes. It is a tensor if the type is PyTorch's, or one that NumPy lacks."""
    sizes = [operator.index(size) for size in (shape if isinstance(shape, Sequence) else [shape])]
    count = math.prod(sizes)
    if min(sizes, default=0) < 0 or count > 2**40:
        raise ValueError(f"empty: shape must have sizes of 0 or more, and at most 2^40 elements, got {shape}")
    name = short_name(dtype)
    memory = allocate_bytes(count * _native.element_bytes(name))
    return view_bytes(memory, sizes, name, as_tensor=_is_torch(dtype) or name in ("bf16", "e4m3", "e5m2", "e8m0"))


def view_bytes(memory: Array, shape: Sequence[int], dtype: str, *, as_tensor: bool) -> Array:
    """Bytes, of NumPy or PyTorch, as an array whose type has this name of Plait's."""
    name = _LONG_NAMES.get(dtype, dtype)
    if not as_tensor:
        return memory.view(name).reshape(shape)
    import torch

    if is_tensor(memory):
        return memory.view(getattr(torch, name)).view(shape)
    if len(memory) == 0:
        return torch.empty(shape, dtype=getattr(torch, name), device="cpu")
    return torch.frombuffer(memory, dtype=getattr(torch, name)).view(shape).detach()
