"""Going on with a run that was interrupted. Its output is the only record: one whole line for each line answered."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from plait.cli._lines import Line
from plait.cli._terminal import report

_GAPS_SHOWN = 10


class Finished(NamedTuple):
    """The whole lines at the start of an output."""

    lines: int = 0
    size: int = 0  # bytes


def skip_answered(lines: Iterator[Line], output: Path, *, as_json: bool) -> Finished:
    """Take from `lines` those that `output` answers already. It must look like the output of this same command."""
    if str(output) == "-" or (output.exists() and not output.is_file()):
        raise ValueError(f"--resume needs --output to be a regular file, got {output}")
    if not output.exists():
        return Finished()
    count = size = 0
    gaps: list[Line] = []
    with output.open("rb") as file:
        for text in file:
            if not text.endswith(b"\n"):
                break
            if count == 0 and _is_record(text) != as_json:
                raise ValueError(f"cannot resume: {output} was written {'without' if as_json else 'with'} --json")
            if (line := next(lines, None)) is None:
                total = count + 1 + sum(rest.endswith(b"\n") for rest in file)
                raise ValueError(f"cannot resume: {output} has {total} lines, but the input has only {count}")
            if (line.text or line.problem) and text.startswith((b"\n", b'{"text": "",')) and len(gaps) <= _GAPS_SHOWN:
                gaps.append(line)
            count, size = count + 1, size + len(text)
    if gaps:
        places = ", ".join(line.place for line in gaps[:_GAPS_SHOWN]) + (" and more" if gaps[_GAPS_SHOWN:] else "")
        report(f"The first run left no text for {places}, which --resume does not try again")
    report(f"Resuming after line {count}")
    return Finished(count, size)


def _is_record(line: bytes) -> bool:
    """Whether --json wrote this line. A model's own text can be JSON too."""
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and value.keys() >= {"text", "prompt_tokens", "error"}
