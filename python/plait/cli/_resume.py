"""Going on with a run that was interrupted. Its output is the only record: one whole line for each line answered."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from plait.cli._lines import Line
from plait.cli._terminal import report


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
    with output.open("rb") as file:
        for text in file:
            if not text.endswith(b"\n"):
                break
            if count == 0 and _is_record(text) != as_json:
                raise ValueError(f"cannot resume: {output} was written {'without' if as_json else 'with'} --json")
            count, size = count + 1, size + len(text)
    if (available := sum(1 for _ in islice(lines, count))) < count:
        raise ValueError(f"cannot resume: {output} has {count} lines, but the input has only {available}")
    report(f"Resuming after line {count}")
    return Finished(count, size)


def _is_record(line: bytes) -> bool:
    """Whether --json wrote this line. A model's own text can be JSON too."""
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and value.keys() >= {"text", "prompt_tokens", "error"}
