"""The steps from a checkpoint of floats to a quantised one."""

import math
import shutil
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from plait import _native
from plait.generate._checkpoint.files import ADAPTER, read_json
from plait.generate._checkpoint.locate import locate
from plait.generate._perplexity import Cutter, Predictor, Scores, Window, spread
from plait.generate._quantize.allocation import allocate, fewest_bits
from plait.generate._quantize.calibration import find_hessians
from plait.generate._quantize.compressed_tensors import quantization_config
from plait.generate._quantize.matrices import USE_INT4, Multiply, find_contents, matrices_of
from plait.generate._quantize.other_files import find_other_files, write_other_files
from plait.generate._quantize.sampling import sample_texts
from plait.generate._quantize.sensitivity import measure_divergences
from plait.generate._quantize.tensor_files import stored_tensors
from plait.generate._quantize.writing import write_weights

Progress = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]

_WINDOW = 256
_CALIBRATION_WINDOWS = 64
_HELD_OUT_WINDOWS = 8


@dataclass(frozen=True)
class Outcome:
    mean_bits: float
    weights_by_bits: Counter[int]
    calibration_tokens: int
    held_out: list[Window]


class Job:
    """Whatever can be refused is refused by the constructor, which takes seconds."""

    def __init__(self, model: str, revision: str | None, bits: float, text: str | None) -> None:
        self._source, self._bits = _find_original(model, revision), bits
        probe = self._open("int8")
        if probe.info.max_source_positions or probe.info.family == "falcon":
            kind = "has an encoder" if probe.info.max_source_positions else "is a Falcon"
            raise ValueError(f"{model} {kind}, and transformers cannot open those quantised. {USE_INT4}")
        self._contents = find_contents(matrices_of(probe), stored_tensors(self._source))
        if bits < (least := fewest_bits(self._contents.units)):
            raise ValueError(f"--bits must be at least {math.ceil(100 * least) / 100} for this model, got {bits:g}")
        self._length = min(_WINDOW, probe.info.max_positions)
        self._cutter = Cutter(model, self._source, has_encoder=False)
        self._windows = None if text is None else self._cut(text)
        self._other_files = find_other_files(model, self._source)

    def run(self, out: Path, scratch: Path, progress: Progress) -> Outcome:
        """Fills the folder `out`."""
        units = self._contents.units
        self._require_room(scratch)
        windows = self._windows or self._sample(progress)
        stride = 1 + _CALIBRATION_WINDOWS // _HELD_OUT_WINDOWS
        held_out, seen = windows[1::stride], [each for index, each in enumerate(windows) if index % stride != 1]

        with progress("Calibrating") as show:
            hessians = find_hessians(self._open("int8"), seen, self._contents.linear_weights, scratch, show)
        with progress("Measuring sensitivity") as show:
            divergences = measure_divergences(self._source, held_out, units, hessians, show)
        schemes = allocate(divergences, self._bits)
        with progress("Rounding") as show:
            config = quantization_config(write_weights(out, self._contents, schemes, hessians, show))
        write_other_files(self._source, self._other_files, out, config, is_tied=self._contents.tied_head is not None)

        weights: Counter[int] = Counter()
        for unit, scheme in schemes.items():
            weights[scheme.bits] += unit.weights
        mean_bits = sum(unit.stored_bits(scheme) for unit, scheme in schemes.items()) / weights.total()
        return Outcome(mean_bits, weights, sum(len(window.tokens) for window in seen), held_out)

    def compare(self, out: Path, windows: Sequence[Window], show: Callable[[int, int], None]) -> Scores:
        """The finished model beside the original."""
        original = self._open("auto")
        steps, counts = len(original.matrices), [len(tokens) - first for tokens, first in windows]
        expected = np.empty((sum(counts), original.info.vocab_size), np.float32)

        def watch(index: int, _x: object, _out: object, multiply: Multiply) -> None:
            show(index, steps)
            multiply(None)

        original.run(windows, expected, watch)
        scores, quantised = Scores(), Predictor(out)
        for window, own in zip(windows, np.split(expected, np.cumsum(counts)[:-1]), strict=True):
            scores.add(window, quantised.logits(window), own)
        return scores

    def _open(self, weight_dtype: str) -> _native.Probe:
        return _native.Probe(
            str(self._source), weight_dtype=weight_dtype, max_windows=_CALIBRATION_WINDOWS, streams_layers=True
        )

    def _cut(self, text: str) -> list[Window]:
        wanted = _CALIBRATION_WINDOWS + _HELD_OUT_WINDOWS
        windows = self._cutter.windows(text, self._length)
        tokens = sum(len(window.tokens) for window in windows)
        if tokens < 2 * self._length:
            raise ValueError(f"the calibration text is too short: it has {tokens} tokens, and needs {2 * self._length}")
        if tokens < wanted * self._length:
            warnings.warn(
                f"the calibration text has only {tokens:,} tokens; {wanted * self._length:,} would give a closer model",
                stacklevel=1,
            )
        windows = windows[: tokens // self._length]  # A shorter last one could end up as all that is held out.
        return spread(windows, wanted)

    def _sample(self, progress: Progress) -> list[Window]:
        count = _CALIBRATION_WINDOWS + _HELD_OUT_WINDOWS
        with progress("Sampling text") as show:
            texts = sample_texts(self._source, self._cutter.before, count, self._length, show)
        return [Window(tokens, len(tokens) // 2) for tokens in texts]

    def _require_room(self, scratch: Path) -> None:
        """For the Hessians, at a byte for each entry, and for the new weights."""
        layers = self._contents.linear_weights
        shapes = (each.layout.shape for each in layers.values())
        needed = sum(inputs * inputs + rows * inputs * self._bits / 8 for rows, inputs in shapes)
        needed += sum(tensor.layout.bytes for name, tensor in self._contents.tensors.items() if name not in layers)
        if (free := shutil.disk_usage(scratch).free) < needed:
            raise ValueError(
                f"quantising needs up to {needed / 1e9:.1f} GB in {scratch.parent}, which has {free / 1e9:.1f} GB free"
            )


def _find_original(model: str, revision: str | None) -> Path:
    folder, adapter = locate(model, revision)
    if folder.is_file() or read_json(folder / "config.json").get("quantization_config"):
        kind = "a GGUF file" if folder.is_file() else "quantised already"
        raise ValueError(f"{model} is {kind}; give the original checkpoint, whose weights are floats in safetensors")
    if adapter or (folder / ADAPTER).exists():
        raise ValueError(f"{model} has an adapter; merge it into the weights first, as PEFT's merge_and_unload does")
    return folder
