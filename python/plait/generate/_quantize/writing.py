"""Rounds the weights, and writes the new checkpoint's files."""

import json
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import lru_cache
from pathlib import Path

import numpy as np

from plait.generate._checkpoint.files import TEMPLATE_FOLDER, read_json
from plait.generate._quantize.compressed_tensors import Storage, quantization_config
from plait.generate._quantize.hessian import Hessian
from plait.generate._quantize.matrices import HEAD, Contents, groups_dividing
from plait.generate._quantize.rounding import Scheme, round_tensor
from plait.generate._quantize.tensor_files import TensorWriter, float_bytes, stored_tensors

_KEPT_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "*.spm", "LICENSE*", "NOTICE*", f"{TEMPLATE_FOLDER}/*.jinja")


def write_checkpoint(
    source: Path,
    out: Path,
    contents: Contents,
    layers: Mapping[str, tuple[Scheme, Path]],
    show: Callable[[int, int], None],
) -> None:
    """`layers` has each linear layer's scheme, and the file of its Hessian."""
    tensors = stored_tensors(source)
    storages = {name: Storage(scheme, is_packed=True) for name, (scheme, _) in layers.items()}
    embedding, tied_head = contents.embedding, None
    storages[embedding] = Storage(Scheme(8, groups_dividing(tensors[embedding].layout.shape[1])[0]), is_packed=False)
    if contents.is_tied:
        # transformers ties a head's levels to the embeddings', but not its scales.
        stored = (name for name in tensors if HEAD.search(name) and name != embedding)
        tied_head = next(stored, "language_model." * embedding.startswith("language_model.") + "lm_head.weight")
        tensors.pop(tied_head, None)

    copied = {name: tensor for name, tensor in tensors.items() if name not in storages}
    layouts = {name: tensor.layout for name, tensor in copied.items()}
    for name, storage in storages.items():
        layouts |= {name + ending: each for ending, each in storage.layouts(tensors[name].layout).items()}
    if tied_head:
        layouts[f"{tied_head}_scale"] = layouts[f"{embedding}_scale"]

    load_hessian = lru_cache(maxsize=1)(Hessian.load)  # Layers with the same input come one after another.
    done, total = 0, sum(tensors[name].layout.bytes for name in storages)
    with closing(TensorWriter(out / "model.safetensors", layouts)) as writer:
        for name, storage in storages.items():
            show(done, total)
            hessian = load_hessian(layers[name][1]) if name in layers else None
            for _, levels, scales in round_tensor(tensors[name], storage.scheme, hessian):
                writer.append(name + "_packed" * storage.is_packed, storage.encode(levels))
                for owner in (name, tied_head) if name == embedding and tied_head else (name,):
                    writer.append(f"{owner}_scale", float_bytes(scales, tensors[name].layout.dtype))
            if storage.is_packed:
                writer.append(f"{name}_shape", np.array(tensors[name].layout.shape, "<i8").tobytes())
            done += tensors[name].layout.bytes
        for name, tensor in copied.items():
            for piece in tensor.pieces():
                writer.append(name, piece)

    if tied_head:
        storages[tied_head] = storages[embedding]
    _write_other_files(source, out, {"quantization_config": quantization_config(storages)})


def _write_other_files(source: Path, out: Path, settings: Mapping[str, object]) -> None:
    for file in {file for pattern in _KEPT_FILES for file in source.glob(pattern) if file.is_file()}:
        if not file.name.endswith(".index.json"):
            copy = out / file.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
    config = read_json(source / "config.json") | dict(settings)
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    for path in (*out.rglob("*"), out):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
