"""Runs the calibration text through the model, a layer at a time, for each layer's Hessian."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from plait import _native
from plait.generate._perplexity import Window
from plait.generate._quantize.hessian import Hessian
from plait.generate._quantize.matrices import Unit, matrices_of
from plait.generate._quantize.rounding import Scheme, search_scales
from plait.generate._quantize.tensor_files import Floats, StoredTensor

_SAMPLED_ROWS = 32


@dataclass(frozen=True)
class Calibrated:
    tensor: StoredTensor
    hessian: Path
    variances: Mapping[Scheme, float]
    """Of the errors in its outputs, summed over the outputs."""


def calibrate(
    probe: _native.Probe,
    windows: Sequence[Window],
    units: Sequence[Unit],
    tensors: Mapping[str, StoredTensor],
    scratch: Path,
    show: Callable[[int, int], None],
) -> dict[str, Calibrated]:
    """The Hessians go to files in `scratch`, since together they are larger than the model."""
    schemes = {name: own for unit in units for own in [unit.schemes] for name in unit.shapes}
    names = [[name for name in matrix.names if name in schemes] for matrix in matrices_of(probe)]
    found: dict[str, Calibrated] = {}
    # The head takes its rows in several calls, so a matrix is finished only once another has begun.
    sums: dict[int, tuple[Floats, int]] = {}

    def finish(index: int, products: Floats, tokens: int) -> None:
        if not np.isfinite(products.diagonal()).all():
            raise ValueError(f"the inputs of {names[index][0]} are not finite, so the model cannot be calibrated")
        hessian, file = Hessian.of(products, tokens), scratch / f"{index}.npz"
        hessian.save(file)
        for name in names[index]:
            found[name] = Calibrated(tensors[name], file, _variances(tensors[name], hessian.importance, schemes[name]))
        show(len(found), len(schemes))

    def watch(index: int, x: Floats, _out: Floats, multiply: Callable[[None], None]) -> None:
        for earlier in sums.keys() - {index}:
            finish(earlier, *sums.pop(earlier))
        if index in sums:
            sums[index] = sums[index][0] + x.T @ x, sums[index][1] + len(x)
        elif names[index]:
            sums[index] = x.T @ x, len(x)
        multiply(None)

    show(0, len(schemes))
    probe.run(windows, np.empty((0, 0), np.float32), watch)
    for index, own in enumerate(names):
        if own and own[0] not in found:  # The last matrix, or an expert that no token chose.
            inputs = tensors[own[0]].layout.shape[1]
            finish(index, *sums.pop(index, (np.zeros((inputs, inputs), np.float32), 0)))
    return found


def _variances(tensor: StoredTensor, importance: Floats, schemes: Sequence[Scheme]) -> dict[Scheme, float]:
    """Estimated from some of the rows."""
    rows = tensor.layout.shape[0]
    chosen = np.random.default_rng(0).permutation(rows)[:_SAMPLED_ROWS]
    sample = np.concatenate([tensor.rows(row, row + 1) for row in chosen])
    return {scheme: search_scales(sample, importance, scheme)[1] * rows / len(sample) for scheme in schemes}
