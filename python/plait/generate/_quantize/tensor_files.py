"""Safetensors files, a tensor at a time. The `safetensors` package cannot give NumPy a bf16 tensor."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.generate._checkpoint.files import weight_files

Floats = NDArray[np.float32]

_FLOAT_TYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8"}
_COPIED_BYTES = 1 << 24


class Layout(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    bytes: int


@dataclass(frozen=True)
class StoredTensor:
    name: str
    file: Path
    offset: int
    layout: Layout

    def rows(self, first: int, end: int) -> Floats:
        """Some rows of a matrix of floats."""
        element, (count, width) = np.dtype(_FLOAT_TYPES[self.layout.dtype]), self.layout.shape
        start = self.offset + first * width * element.itemsize
        values = np.fromfile(self.file, element, (min(end, count) - first) * width, offset=start).reshape(-1, width)
        is_bf16 = self.layout.dtype == "BF16"
        floats = (values.astype(np.uint32) << 16).view(np.float32) if is_bf16 else values.astype(np.float32)
        if not np.isfinite(floats).all():
            raise ValueError(f"{self.name} has weights that are not finite")
        return floats

    def pieces(self) -> Iterable[bytes]:
        with self.file.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.layout.bytes, _COPIED_BYTES):
                yield file.read(min(_COPIED_BYTES, self.layout.bytes - start))


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """The tensors of a checkpoint that the engine has accepted, and whose headers it has thus checked."""
    tensors = {}
    for path in weight_files(folder):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                begin, end = entry["data_offsets"]
                layout = Layout(entry["dtype"], tuple(entry["shape"]), end - begin)
                tensors[name] = StoredTensor(name, path, file.tell() + begin, layout)
    return tensors


def nearest_bf16(values: Floats) -> Floats:
    return ((values.view(np.uint32) + 0x8000) & np.uint32(0xFFFF0000)).view(np.float32)


def float_bytes(values: Floats, dtype: str) -> bytes:
    """For values that bf16 holds."""
    return (values.view(np.uint32) >> 16 if dtype == "BF16" else values).astype(_FLOAT_TYPES[dtype]).tobytes()


class TensorWriter:
    """Writes a file whose tensors' sizes are known beforehand. Each is filled in pieces, from its start."""

    def __init__(self, path: Path, layouts: Mapping[str, Layout]) -> None:
        def element_bytes(name: str) -> int:
            return layouts[name].bytes // max(math.prod(layouts[name].shape), 1)

        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        self._next, end = {}, 0
        for name in sorted(layouts, key=element_bytes, reverse=True):  # So that every tensor is aligned.
            dtype, shape, size = layouts[name]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (end, end + size)}
            self._next[name], end = end, end + size
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._start = 8 + len(text)
        self._file = path.open("xb")
        self._file.write(len(text).to_bytes(8, "little") + text)

    def append(self, name: str, piece: bytes) -> None:
        self._file.seek(self._start + self._next[name])
        self._next[name] += self._file.write(piece)

    def close(self) -> None:
        self._file.close()
