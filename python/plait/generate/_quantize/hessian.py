"""What a layer's inputs say about the cost of errors in its weights.

An error e in a row of weights costs e·H·eᵀ, where the Hessian H is the mean of xᵀ·x over the inputs x. With
H = L·Lᵀ, that is the sum over j of L[j, j]²·(e[j] + Σ e[i]·L[i, j] / L[j, j] for i > j)². So if the inputs are rounded
from last to first, each can cancel the errors before it, and only its own rounding error is left, weighted by L[j, j]².
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from plait.generate._quantize.tensor_files import Floats

# Correlations that few tokens show are mostly chance. The diagonal is raised by this share, times inputs / tokens.
_SHRINKAGE = 1.5
_LEAST_SHRINKAGE = 0.01
# An input that is quiet on this text may not be so on another. Each gains this share of the median input's power.
_ADDED_POWER = 0.5
_BLOCK = 256


@dataclass(frozen=True)
class Hessian:
    """L is `roots[:, None] * triangle`, for the inputs taken in `order`."""

    order: NDArray[np.intp]
    """Weakest first, so that the strongest inputs are rounded while there are most left to make up for them."""
    roots: Floats
    triangle: Floats

    @classmethod
    def of(cls, products: Floats, tokens: int) -> Self:
        """From the sum of xᵀ·x over so many tokens."""
        power = products.diagonal() / np.float32(max(tokens, 1))
        power += _ADDED_POWER * (np.median(power) or power.max() or 1)
        order = power.argsort(kind="stable")
        roots = np.sqrt(power[order])
        correlations = products[np.ix_(order, order)]
        correlations /= roots[:, None] * max(tokens, 1)
        correlations /= roots
        shrinkage = min(_LEAST_SHRINKAGE + _SHRINKAGE * len(order) / max(tokens, 1), 10)
        np.fill_diagonal(correlations, 1 + shrinkage)
        return cls(order, roots, _cholesky_in_place(correlations))

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as saved:
            order, roots, lower = saved["order"], saved["roots"], saved["lower"]
        triangle = np.zeros((len(order), len(order)), np.float32)
        triangle[np.tri(len(order), dtype=bool)] = lower
        return cls(order, roots, triangle)

    def save(self, path: Path) -> None:
        lower = self.triangle[np.tri(len(self.order), dtype=bool)].astype(np.float16)
        np.savez(path, order=self.order, roots=self.roots, lower=lower)

    @property
    def importance(self) -> Floats:
        """The cost of each input's squared rounding error, in the inputs' own order."""
        costs: Floats = np.square(self.roots * self.triangle.diagonal())
        return costs[self.order.argsort()]


def _cholesky_in_place(matrix: Floats) -> Floats:
    """NumPy's own would hold three more copies, in f64. What lies above the diagonal is left undefined."""
    for start in range(0, len(matrix), _BLOCK):
        columns, done = matrix[start:, start : start + _BLOCK], matrix[start:, :start]
        columns -= done @ done[:_BLOCK].T
        columns[:] = columns @ np.linalg.inv(np.linalg.cholesky(columns[:_BLOCK])).T
    return matrix
