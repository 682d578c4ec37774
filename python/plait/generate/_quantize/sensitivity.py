"""Measures how far each unit's rounding errors move the model's predictions.

The model that is disturbed has int4 weights, so that it fits wherever the result will. It rounds its activations, and
the least disturbance changes that rounding in all later layers. So the errors are amplified to stand out, and the
divergence that negligible errors cause, the floor, is taken off.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from plait import _native
from plait.generate._perplexity import Window, log_softmax, spread
from plait.generate._quantize.hessian import Hessian
from plait.generate._quantize.matrices import Multiply, Unit, matrices_of
from plait.generate._quantize.rounding import RoundedRows, Scheme, round_tensor, search_scales
from plait.generate._quantize.tensor_files import Floats

_TRIED_BITS = 4
# The factors on those errors.
_AMPLIFIED, _NEGLIGIBLE = 5.0, 0.1
_FLOOR_TRIALS = 6
_LARGEST_DIVERGENCE = 0.1  # Beyond this, divergence no longer goes with variance, so the factor is lowered.
_WINDOWS, _TOKENS = 4, 96
_SAMPLED_TENSORS, _SAMPLED_ROWS = 16, 32


def measure_divergences(
    folder: Path,
    windows: Sequence[Window],
    units: Sequence[Unit],
    hessians: Mapping[str, Path],
    show: Callable[[int, int], None],
) -> dict[Unit, dict[Scheme, float]]:
    """What each scheme of each unit would add to the KL divergence, which is in proportion to its errors' variance.

    The Hessians must not have seen the windows, or errors would seem smaller than they are. Only the tokens before a
    window's `first` are read.
    """
    show(0, len(units))
    disturber = _Disturber(folder, spread(windows, _WINDOWS))
    floor_trials = sorted({*np.linspace(0, len(units) - 1, _FLOOR_TRIALS).astype(int)})
    factors, found, at_floor = np.full(len(units), _AMPLIFIED), np.empty(len(units)), []
    for index, unit in enumerate(units):
        errors = _rounding_errors(unit, hessians)
        found[index] = disturber.divergence(unit.tensors, errors, _AMPLIFIED)
        while found[index] > _LARGEST_DIVERGENCE and factors[index] > 1:
            factors[index] = max(factors[index] / 2, 1)
            found[index] = disturber.divergence(unit.tensors, errors, float(factors[index]))
        if index in floor_trials:
            at_floor.append(disturber.divergence(unit.tensors, errors, _NEGLIGIBLE))
        show(index + 1, len(units))

    # Units are in the order of the layers, along which the floor falls smoothly. No unit counts as harmless.
    floors = np.interp(range(len(units)), floor_trials, at_floor)
    measured = np.maximum(found - floors, np.abs(found) / 20) / factors**2
    return {
        unit: {scheme: float(divergence) * ratio for scheme, ratio in _relative_variances(unit).items()}
        for unit, divergence in zip(units, measured, strict=True)
    }


def _tried_scheme(unit: Unit) -> Scheme:
    return next(scheme for scheme in unit.schemes if scheme.bits == _TRIED_BITS)


def _relative_variances(unit: Unit) -> dict[Scheme, float]:
    """Each scheme's squared error on some rows, over the tried scheme's.

    All inputs count alike here. By its Hessian one input may outweigh the rest, and its error is mostly luck.
    """
    random, errors = np.random.default_rng(0), dict.fromkeys(unit.schemes, 0.0)
    for name in random.permutation(list(unit.tensors))[:_SAMPLED_TENSORS]:
        rows, inputs = unit.tensors[name].layout.shape
        sample = np.vstack([unit.tensors[name].rows(row, row + 1) for row in random.permutation(rows)[:_SAMPLED_ROWS]])
        for scheme in errors:
            errors[scheme] += search_scales(sample, np.ones(inputs, np.float32), scheme)[1]
    return {scheme: error / (errors[_tried_scheme(unit)] or 1) for scheme, error in errors.items()}


def _rounding_errors(unit: Unit, hessians: Mapping[str, Path]) -> Callable[[str, Floats], Floats]:
    """A function of a tensor's name and its inputs, for the change that rounding makes to its outputs."""

    @lru_cache(maxsize=2)
    def rounded(name: str) -> list[RoundedRows]:
        return list(round_tensor(unit.tensors[name], _tried_scheme(unit), Hessian.load(hessians[name])))

    def errors(name: str, x: Floats) -> Floats:
        tensor = unit.tensors[name]
        return np.hstack([x @ (own.values() - tensor.rows(own.first, own.end)).T for own in rounded(name)])

    return errors


class _Disturber:
    def __init__(self, folder: Path, windows: Sequence[Window]) -> None:
        self._probe = _native.Probe(str(folder), weight_dtype="int4", max_windows=len(windows), streams_layers=False)
        starts = [tokens[: min(max(first, 2), _TOKENS)] for tokens, first in windows]
        self._windows = [Window(tokens, len(tokens) // 6 + 1) for tokens in starts]
        self._matrices = matrices_of(self._probe)
        self._outputs: list[Floats] = []

        def record(_index: int, _x: Floats, out: Floats, multiply: Multiply) -> None:
            multiply(None)
            self._outputs.append(out.copy())

        self._log_probs = self._predict(record)
        self._probs = np.exp(self._log_probs)

    def divergence(self, names: Container[str], errors: Callable[[str, Floats], Floats], factor: float) -> float:
        """The mean KL divergence when the named tensors' outputs have so many times their errors."""
        unchanged = iter(self._outputs)

        def disturb(index: int, x: Floats, out: Floats, multiply: Multiply) -> None:
            nonlocal unchanged
            matrix = self._matrices[index]
            if own := {name: factor * errors(name, x) for name in matrix.names if name in names}:
                unchanged = iter(())
                columns = [
                    own[name][:, first:end] if name in own else np.zeros((len(x), end - first), np.float32)
                    for name, first, end in matrix.parts
                ]
                multiply(np.hstack(columns))
            elif (recorded := next(unchanged, None)) is not None:
                out[:] = recorded  # Nothing differs before the first error.
            else:
                multiply(None)

        return float(np.einsum("tv,tv->t", self._probs, self._log_probs - self._predict(disturb)).mean())

    def _predict(self, watcher: Callable[[int, Floats, Floats, Multiply], None]) -> Floats:
        rows = sum(len(tokens) - first for tokens, first in self._windows)
        logits = np.empty((rows, self._probe.info.vocab_size), np.float32)
        self._probe.run(self._windows, logits, watcher)
        for row in logits:
            row[:] = log_softmax(row)
        return logits
