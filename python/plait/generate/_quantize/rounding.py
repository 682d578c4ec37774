"""Chooses scales and levels, so that a weight is about its group's scale times its level."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.generate._quantize.hessian import Hessian
from plait.generate._quantize.tensor_files import Floats, Layout, StoredTensor, nearest_bf16

Levels = NDArray[np.int8]

_TRIALS = 8
_WEIGHTS_AT_ONCE = 1 << 24
_CACHED_WEIGHTS = 1 << 15  # Scales are searched for in pieces that stay in the cache.


class Scheme(NamedTuple):
    bits: int
    group: int | None
    """The inputs that share a scale, or None for a whole row."""

    @property
    def lowest(self) -> int:
        return -(1 << (self.bits - 1))

    @property
    def highest(self) -> int:
        return (1 << (self.bits - 1)) - 1

    def groups(self, inputs: int) -> int:
        return inputs // (self.group or inputs)

    def scales_of(self, weights: Layout) -> Layout:
        """They have the weights' type, since transformers computes in the scales'."""
        rows, inputs = weights.shape
        return Layout(weights.dtype, (rows, self.groups(inputs)), weights.bytes // inputs * self.groups(inputs))


class RoundedRows(NamedTuple):
    first: int
    levels: Levels
    scales: Floats

    @property
    def end(self) -> int:
        return self.first + len(self.levels)

    def values(self) -> Floats:
        return (self.levels.reshape(*self.scales.shape, -1) * self.scales[..., None]).reshape(self.levels.shape)


def round_tensor(tensor: StoredTensor, scheme: Scheme, hessian: Hessian | None) -> Iterator[RoundedRows]:
    """Without a Hessian, all inputs count alike."""
    rows, inputs = tensor.layout.shape
    importance = hessian.importance if hessian else np.ones(inputs, np.float32)
    step = max(_WEIGHTS_AT_ONCE // inputs, 1024)
    for first in range(0, rows, step):
        weights = tensor.rows(first, first + step)
        scales, _ = search_scales(weights, importance, scheme)
        levels = _with_feedback(weights, scales, scheme, hessian) if hessian else _nearest(weights, scales, scheme)
        yield RoundedRows(first, levels, scales)


def search_scales(weights: Floats, importance: Floats, scheme: Scheme) -> tuple[Floats, float]:
    """The scales, [rows, groups], with the least sum of importance times squared rounding error, and that sum."""
    groups = scheme.groups(len(importance))
    rows = max(_CACHED_WEIGHTS // len(importance), 1)
    scales, errors = zip(
        *(
            _search(weights[first : first + rows].reshape(-1, groups, len(importance) // groups), importance, scheme)
            for first in range(0, len(weights), rows)
        ),
        strict=True,
    )
    return np.concatenate(scales), sum(errors)


def _search(grouped: Floats, importance: Floats, scheme: Scheme) -> tuple[Floats, float]:
    # With the groups on the last axes, each operation runs along long vectors.
    weights = np.ascontiguousarray(grouped.transpose(2, 0, 1))
    costs = np.broadcast_to(importance.reshape(grouped.shape[1:]).T[:, None], weights.shape).copy()
    # The lowest level is further from 0 than the highest, so the scale's sign gives it to the largest weight.
    most, least = weights.max(0), weights.min(0)
    extreme = np.where(most > -least, most, least)
    extreme[abs(extreme) < 1e-30] = 1e-30
    best_scales, best_errors = np.empty_like(extreme), np.full_like(extreme, np.inf)
    misses = np.empty_like(weights)
    for extreme_level in scheme.lowest + np.linspace(-1, 0.1 + min(scheme.highest / 12, 2), _TRIALS):
        scales = nearest_bf16(extreme / np.float32(extreme_level))
        exact = weights / scales
        np.rint(exact, out=misses).clip(scheme.lowest, scheme.highest, out=misses)
        misses -= exact
        errors = np.einsum("irg,irg->rg", np.square(misses, out=misses), costs) * np.square(scales)
        np.copyto(best_scales, scales, where=errors < best_errors)
        np.minimum(best_errors, errors, out=best_errors)
    return best_scales, float(best_errors.sum(dtype=np.float64))


def _nearest(weights: Floats, scales: Floats, scheme: Scheme) -> Levels:
    exact = weights.reshape(*scales.shape, -1) / scales[..., None]
    levels: Levels = np.rint(exact).clip(scheme.lowest, scheme.highest).astype(np.int8)
    return levels.reshape(weights.shape)


def _with_feedback(weights: Floats, scales: Floats, scheme: Scheme, hessian: Hessian) -> Levels:
    """Rounds one input after another, each making up for the errors of those before it (GPTQ)."""
    order, roots, triangle = hessian.order, hessian.roots, hessian.triangle
    group_of = order // (len(order) // scales.shape[1])
    # These have a row for each input. Once an input is rounded, `columns` holds its error, times its root.
    columns, scales = weights.T[order], np.ascontiguousarray(scales.T)
    feedback, levels = np.zeros_like(columns), np.empty(columns.shape, np.int8)

    def round_inputs(first: int, end: int) -> None:
        if end - first > 1:
            middle = (first + end) // 2
            round_inputs(middle, end)
            feedback[first:middle] += np.dot(triangle[middle:end, first:middle].T, columns[middle:end])
            round_inputs(first, middle)
            return
        scale = scales[group_of[first]]
        wanted = columns[first] + feedback[first] / (roots[first] * triangle[first, first])
        level = levels[order[first]] = np.rint(wanted / scale).clip(scheme.lowest, scheme.highest)
        columns[first] = (columns[first] - level * scale) * roots[first]

    round_inputs(0, len(order))
    return np.ascontiguousarray(levels.T)
