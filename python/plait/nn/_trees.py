"""Nested state as JSON, with its tensors set aside. Nothing is pickled."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy
import torch

from plait import _native
from plait.comm._arrays import short_name, view_bytes

MAX_DEPTH = 64

# By name: bytes, shape and type.
Tensors = dict[str, tuple[Any, list[int], str]]


def flatten(value: Any, tensors: Tensors, path: str, depth: int = 0) -> Any:
    """What JSON can hold of `value`. Its tensors go into `tensors`, named by their paths."""

    def inner(item: Any, key: object) -> Any:
        return flatten(item, tensors, f"{path}.{key}", depth + 1)

    if depth > MAX_DEPTH:
        raise ValueError(f"save: {path[:80]}... nests deeper than {MAX_DEPTH} levels")
    if isinstance(value, numpy.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [inner(item, place) for place, item in enumerate(value)]
    if isinstance(value, tuple):
        return {"tuple": [inner(item, place) for place, item in enumerate(value)]}
    if isinstance(value, Mapping):
        pairs = [[inner(key, "key"), inner(item, key)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, bytes):
        return {"bytes": _set_aside(numpy.frombuffer(value, "uint8"), tensors, path)}
    if isinstance(value, numpy.ndarray):
        return {"array": _set_aside(value, tensors, path)}
    if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
        return {"tensor": _set_aside(value, tensors, path)}
    raise TypeError(
        f"save: {path} is a {type(value).__name__}, but a checkpoint holds only dense tensors, arrays, numbers, text,"
        " bytes, and lists, tuples and dictionaries of those"
    )


def _set_aside(array: Any, tensors: Tensors, name: str) -> str:
    dtype = short_name(array.dtype)
    try:
        _native.element_bytes(dtype)
    except ValueError:
        raise TypeError(f"save: {name} has the type {array.dtype}, which a checkpoint cannot hold") from None
    while name in tensors:
        name += "'"
    if isinstance(array, torch.Tensor):
        flat = array.detach().cpu().resolve_neg().contiguous()
        memory = flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy()
    else:
        memory = array.ravel().view("uint8")
    tensors[name] = memory, list(array.shape), dtype
    return name


def rebuild(node: Any, tensors: Tensors) -> Any:
    if isinstance(node, list):
        return [rebuild(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    [(kind, content)] = node.items()
    if kind in ("tensor", "array", "bytes"):
        array = view_bytes(*tensors[content], as_tensor=kind == "tensor")
        return array.tobytes() if kind == "bytes" else array
    items = rebuild(content, tensors)
    return tuple(items) if kind == "tuple" else Counter(dict(items)) if kind == "counter" else dict(items)
