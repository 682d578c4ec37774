"""Measures how far each unit's rounding errors move the model's predictions.

The model that is disturbed has int4 weights, so that it fits wherever the result will. It rounds its activations, and
the least disturbance changes that rounding in all later layers. So the errors are amplified to stand out, and the
divergence that faint errors cause is taken off.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from plait import _native
from plait.generate._perplexity import Window, log_softmax, spread
from plait.generate._quantize.calibration import Calibrated
from plait.generate._quantize.hessian import Hessian
from plait.generate._quantize.matrices import Unit, matrices_of
from plait.generate._quantize.rounding import RoundedRows, Scheme, round_tensor
from plait.generate._quantize.tensor_files import Floats

Multiply = Callable[[Floats | None], None]

_TRIED_BITS = 4
# The factors on those errors.
_LOUD, _FAINT = 5.0, 0.1
_FAINT_TRIALS = 6
_WINDOWS, _TOKENS = 3, 96


def measure_divergences(
    folder: Path,
    windows: Sequence[Window],
    units: Sequence[Unit],
    calibrated: Mapping[str, Calibrated],
    show: Callable[[int, int], None],
) -> dict[Unit, dict[Scheme, float]]:
    """What each scheme of each unit would add to the KL divergence, which is in proportion to its errors' variance."""
    show(0, len(units))
    disturber = _Disturber(folder, spread(windows, _WINDOWS))
    faint_trials = sorted({*np.linspace(0, len(units) - 1, _FAINT_TRIALS).astype(int)})
    loud, faint = [], []
    for index, unit in enumerate(units):
        errors = _rounding_errors(_tried_scheme(unit), calibrated)
        loud.append(disturber.divergence(unit.shapes, errors, _LOUD))
        if index in faint_trials:
            faint.append(disturber.divergence(unit.shapes, errors, _FAINT))
        show(index + 1, len(units))

    # Units are in the order of the layers, along which the floor falls smoothly. No unit counts as harmless.
    floors = np.interp(range(len(units)), faint_trials, faint)
    measured = np.maximum(loud - floors, np.abs(loud) / 20) / _LOUD**2
    divergences = {}
    for unit, divergence in zip(units, measured, strict=True):
        variances = {each: sum(calibrated[name].variances[each] for name in unit.shapes) for each in unit.schemes}
        per_variance = float(divergence) / (variances[_tried_scheme(unit)] or 1)
        divergences[unit] = {scheme: per_variance * variance for scheme, variance in variances.items()}
    return divergences


def _tried_scheme(unit: Unit) -> Scheme:
    return next(scheme for scheme in unit.schemes if scheme.bits == _TRIED_BITS)


def _rounding_errors(scheme: Scheme, calibrated: Mapping[str, Calibrated]) -> Callable[[str, Floats], Floats]:
    """A function of a tensor's name and its inputs, for the change that rounding makes to its outputs."""

    @lru_cache(maxsize=2)
    def rounded(name: str) -> list[RoundedRows]:
        return list(round_tensor(calibrated[name].tensor, scheme, Hessian.load(calibrated[name].hessian)))

    def errors(name: str, x: Floats) -> Floats:
        tensor = calibrated[name].tensor
        return np.hstack([x @ (own.values() - tensor.rows(own.first, own.end)).T for own in rounded(name)])

    return errors


class _Disturber:
    def __init__(self, folder: Path, windows: Sequence[Window]) -> None:
        self._probe = _native.Probe(str(folder), weight_dtype="int4", max_windows=len(windows), streams_layers=False)
        if not self._probe.info.max_source_positions:
            windows = [Window(tokens[:_TOKENS], len(tokens[:_TOKENS]) // 6 + 1) for tokens, _ in windows]
        self._windows, self._matrices = windows, matrices_of(self._probe)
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
