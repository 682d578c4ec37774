"""`plait quantize`: a smaller copy of a checkpoint, as close to the original as calibration can make it."""

import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from plait._text_files import TextFile
from plait.cli import _flags
from plait.cli._escape import json_line
from plait.cli._terminal import counted, print_table, progress_bar, report

_MOST_BITS = 8.5


def quantize(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face Hub name or a folder of safetensors.")],
    *,
    out: Annotated[Path, _flags.flag(None, "DIR", "A new folder for the quantised model.")],
    bits: Annotated[
        float, _flags.flag(None, "BITS", "The mean for a linear layer's weights, scales included. Embeddings take 8.")
    ] = 4.5,
    calibration: Annotated[
        Path | None, _flags.flag(None, "FILE", "Text like that the model will meet. By default, it writes its own.")
    ] = None,
    encoding: _flags.Encoding = None,
    as_json: _flags.Json = False,
    revision: _flags.Revision = None,
) -> None:
    """Quantise a model with calibration, and save it as a compressed-tensors checkpoint."""
    from plait.generate._quantize.job import Job  # other commands start sooner without NumPy

    if not 2 < bits <= _MOST_BITS:
        raise ValueError(f"--bits must be above 2 and at most {_MOST_BITS}, got {bits:g}")
    if encoding and not calibration:
        raise ValueError("--encoding applies to the file of --calibration, and none is given")
    place = _vacant(out)
    job = Job(model, revision, bits, TextFile(calibration, encoding).text() if calibration else None)
    with _new_folder(place) as (draft, scratch):
        outcome = job.run(draft, scratch, _stage)
    with _stage("Saved. Comparing") as show:
        scores = job.compare(place, outcome.held_out, show)

    size = sum(file.stat().st_size for file in place.glob("*.safetensors"))
    figures = scores.figures(compared=True)
    if as_json:
        own = {"weight_bytes": size, "bits": outcome.mean_bits, "calibration_tokens": outcome.calibration_tokens}
        print(json_line(figures | own), flush=True)
        return
    total = outcome.weights_by_bits.total()
    shares = ", ".join(f"{count / total:.0%} in {each}" for each, count in sorted(outcome.weights_by_bits.items()))
    print_table(
        {
            "weights": f"{size / 1e6:,.1f} MB",
            "bits": f"{outcome.mean_bits:.2f} with scales ({shares})",
            "calibrated on": counted(outcome.calibration_tokens, "token"),
            "compared on": counted(scores.tokens, "held-out token"),
            "KL divergence": f"{figures['kl_divergence']:.5f}",
            "same top token": f"{figures['top_token_agreement']:.1%}",
        }
    )


def _vacant(out: Path) -> Path:
    """The place that a finished folder can be renamed to."""
    place = out.expanduser().resolve()
    if place.exists() and (not place.is_dir() or any(place.iterdir())):
        raise ValueError(f"{out} exists, and is not an empty folder; give --out a new name")
    if place.is_mount() or place == Path.cwd():
        raise ValueError(f"{out} is in use, so it cannot be replaced; give --out a new folder inside it")
    return place


@contextmanager
def _new_folder(place: Path) -> Iterator[tuple[Path, Path]]:
    """A draft that becomes `place` once it is whole, and a folder for scratch files. Any failure removes both."""
    place.parent.mkdir(parents=True, exist_ok=True)
    # Under nohup, SIGHUP stays ignored.
    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        with tempfile.TemporaryDirectory(".partial", f"{place.name[:50]}.", place.parent) as scratch:
            draft = Path(scratch, "model")
            draft.mkdir()
            yield draft, Path(scratch)
            try:
                draft.rename(place)
            except OSError as error:
                kept = draft.rename(scratch.removesuffix(".partial"))
                raise ValueError(f"cannot make {place} ({error.strerror}), so the model is in {kept}") from None
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def _stage(title: str) -> Iterator[Callable[[int, int], None]]:
    """Stages take minutes, so a log gets a line for each."""
    if not sys.stderr.isatty():
        report(f"{title}...")
    with progress_bar(title) as show:
        yield show
