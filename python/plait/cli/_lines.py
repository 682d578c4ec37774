"""Reading prompts, one a line, and opening the file that their results go to."""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

MAX_LINE_LENGTH = 2_000_000  # characters: about half a million tokens

_STDIN, _STDOUT = 0, 1
# Undecodable bytes arrive as surrogates. NUL decodes, but is what the ASCII in a UTF-16 file looks like.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class Line(NamedTuple):
    """A prompt and where it came from. One with no text is blank, or else has a problem."""

    place: str
    text: str | None
    problem: str | None = None


def open_input(path: Path | None) -> TextIO:
    """A file of prompts, or stdin for None or "-"."""
    file = _file_or(path, _STDIN)
    return open(file, encoding="utf-8-sig", errors="surrogateescape", closefd=file != _STDIN)


def open_output(path: Path | None, *, keep: int = 0) -> TextIO:
    """The file for results, emptied but for its first `keep` bytes, or stdout for None or "-"."""
    file = _file_or(path, _STDOUT)
    if keep:
        os.truncate(file, keep)
    return open(file, "a" if keep else "w", encoding="utf-8", closefd=file != _STDOUT)


def refuse_same_file(source: TextIO, output: Path | None) -> None:
    """Results must not overwrite or extend the prompts, under whatever name or redirection."""
    read = os.fstat(source.fileno())
    try:
        written = os.stat(_file_or(output, _STDOUT))
    except FileNotFoundError:
        return
    if stat.S_ISREG(read.st_mode) and os.path.samestat(read, written):
        raise ValueError(f"the output ({output or 'stdout'}) is the same file as the input; write to another file")


def count_lines(path: Path | None) -> int | None:
    """How many lines `path` has, if it can be read twice."""
    if path is None or _file_or(path, _STDIN) == _STDIN or not path.is_file():
        return None
    return sum(1 for _ in read_lines(open_input(path)))


def read_lines(source: TextIO) -> Iterator[Line]:
    """Every line of `source`, in bounded memory. The reader closes it: closing would block on another thread's read."""
    with source:
        number = 0
        while text := source.readline(MAX_LINE_LENGTH + 1):
            number += 1
            place, text = f"line {number}", text.removesuffix("\n")
            if len(text) > MAX_LINE_LENGTH:
                while (rest := source.readline(MAX_LINE_LENGTH)) and not rest.endswith("\n"):
                    pass
                yield Line(place, None, f"longer than the limit of {MAX_LINE_LENGTH:,} characters")
            elif bad := _NOT_TEXT.search(text):
                yield Line(place, None, f"not UTF-8 text at character {bad.start() + 1}; save the file as UTF-8")
            else:
                yield Line(place, text if text.strip() else None)


def _file_or(path: Path | None, descriptor: int) -> Path | int:
    return descriptor if path is None or str(path) == "-" else path
