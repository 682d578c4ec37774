"""Runs the calibration text through the model, a layer at a time, for each layer's Hessian."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from plait import _native
from plait.generate._perplexity import Window
from plait.generate._quantize.hessian import Hessian
from plait.generate._quantize.matrices import Multiply, matrices_of
from plait.generate._quantize.tensor_files import Floats, StoredTensor


def find_hessians(
    probe: _native.Probe,
    windows: Sequence[Window],
    layers: Mapping[str, StoredTensor],
    scratch: Path,
    show: Callable[[int, int], None],
) -> dict[str, Path]:
    """The Hessians go to files in `scratch`, since together they are larger than the model."""
    names = [[name for name in matrix.names if name in layers] for matrix in matrices_of(probe)]
    found: dict[str, Path] = {}
    # The head takes its rows in several calls, so a matrix is finished only once another has begun.
    sums: dict[int, tuple[Floats, int]] = {}

    def finish(index: int, products: Floats, tokens: int) -> None:
        if not np.isfinite(products.diagonal()).all():
            raise ValueError(f"the inputs of {names[index][0]} are not finite, so the weights before it may be damaged")
        file = scratch / f"{index}.npz"
        Hessian.of(products, tokens).save(file)
        found.update(dict.fromkeys(names[index], file))
        show(len(found), len(layers))

    def watch(index: int, x: Floats, _out: Floats, multiply: Multiply) -> None:
        for earlier in sums.keys() - {index}:
            finish(earlier, *sums.pop(earlier))
        if index in sums:
            sums[index] = sums[index][0] + x.T @ x, sums[index][1] + len(x)
        elif names[index]:
            sums[index] = x.T @ x, len(x)
        multiply(None)

    show(0, len(layers))
    probe.run(windows, np.empty((0, 0), np.float32), watch)
    for index, own in enumerate(names):
        if own and own[0] not in found:  # The last matrix, or an expert that no token chose.
            inputs = layers[own[0]].layout.shape[1]
            finish(index, *sums.pop(index, (np.zeros((inputs, inputs), np.float32), 0)))
    return found
