"""Rounds the weights, and writes them with the tensors that stay as they are."""

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import lru_cache
from pathlib import Path

import numpy as np

from plait.generate._quantize.compressed_tensors import Storage
from plait.generate._quantize.hessian import Hessian
from plait.generate._quantize.matrices import Contents, Unit, groups_dividing
from plait.generate._quantize.rounding import Scheme, round_tensor
from plait.generate._quantize.tensor_files import TensorWriter, float_bytes


def write_weights(
    out: Path,
    contents: Contents,
    schemes: Mapping[Unit, Scheme],
    hessians: Mapping[str, Path],
    show: Callable[[int, int], None],
) -> dict[str, Storage]:
    """Returns how each quantised weight is stored."""
    tensors, embedding, tied_head = contents.tensors, contents.embedding, contents.tied_head
    storages = {name: Storage(scheme, is_packed=True) for unit, scheme in schemes.items() for name in unit.tensors}
    storages[embedding] = Storage(Scheme(8, groups_dividing(tensors[embedding].layout.shape[1])[0]), is_packed=False)

    copied = {name: tensor for name, tensor in tensors.items() if name not in storages and name != tied_head}
    layouts = {name: tensor.layout for name, tensor in copied.items()}
    for name, storage in storages.items():
        layouts |= {name + ending: each for ending, each in storage.layouts(tensors[name].layout).items()}
    if tied_head:  # transformers ties a head's levels to the embeddings', but not its scales.
        layouts[f"{tied_head}_scale"] = layouts[f"{embedding}_scale"]

    load_hessian = lru_cache(maxsize=1)(Hessian.load)  # Layers with the same input come one after another.
    done, total = 0, sum(tensors[name].layout.bytes for name in storages)
    with closing(TensorWriter(out / "model.safetensors", layouts)) as writer:
        for name, storage in storages.items():
            show(done, total)
            hessian = load_hessian(hessians[name]) if name in hessians else None
            for _, levels, scales in round_tensor(tensors[name], storage.scheme, hessian):
                writer.append(f"{name}_packed" if storage.is_packed else name, storage.encode(levels))
                for owner in (name, tied_head) if name == embedding and tied_head else (name,):
                    writer.append(f"{owner}_scale", float_bytes(scales, tensors[name].layout.dtype))
            if storage.is_packed:
                writer.append(f"{name}_shape", np.array(tensors[name].layout.shape, "<i8").tobytes())
            done += tensors[name].layout.bytes
        for name, tensor in copied.items():
            for piece in tensor.pieces():
                writer.append(name, piece)
    return storages | {tied_head: storages[embedding]} if tied_head else storages
