"""The lines of a file that a user brings, in the encoding that they name."""

import codecs
import gzip
import io
import os
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path

BOM = "\ufeff"
# Stands for bytes that did not decode. No valid text has it, and unlike surrogateescape it serves every encoding.
BAD_BYTES = "\udc80"
MARK_BAD_BYTES = "plait.mark"

# Tokenizing takes about a hundred times a text's size in memory, and a CPU would read this much for days.
_MAX_CHARACTERS = 20_000_000
_STDIN = 0
_GZIP = b"\x1f\x8b"
_NOT_TEXT = {
    b"PK\x03\x04": "an .xlsx or .ods workbook, or another zip archive",
    b"\xd0\xcf\x11\xe0": "an .xls workbook, or another Office document",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF document",
}
# UTF-32's little-endian mark begins as UTF-16's does, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}

codecs.register_error(MARK_BAD_BYTES, lambda error: (BAD_BYTES, getattr(error, "end", 0)))


class TextFile:
    """A file of text, maybe gzipped, or stdin for None. It is UTF-8 unless `encoding` says otherwise."""

    def __init__(self, path: Path | None, encoding: str | None) -> None:
        name = "utf-8" if encoding is None else encoding
        try:
            io.TextIOWrapper(io.BytesIO(), name)  # Unlike codecs.lookup, this refuses codecs such as zlib.
        except LookupError:
            raise ValueError(f"unknown encoding {name!r}; the usual ones are utf-8, cp1252 and utf-16") from None
        self.path, self.encoding = path, codecs.lookup(name).name
        self.name = "stdin" if path is None else str(path)
        self.status = os.stat(_STDIN if path is None else path)
        self.can_reread = path is not None and stat.S_ISREG(self.status.st_mode)
        # Known once the first line has been read.
        self.has_bom = self.encoding in ("utf-8-sig", "utf-16", "utf-32")
        if self.can_reread or stat.S_ISDIR(self.status.st_mode):
            next(self.unchecked_lines(1), None)  # What cannot be read at all is refused before any work starts.

    def where(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def describe_bad_bytes(self, place: int) -> str:
        """What is wrong with a line that has `BAD_BYTES` at `place`, and the remedy."""
        return (
            f"not {self.encoding.upper()} text at character {place + 1}; name the file's encoding with --encoding, "
            "such as cp1252 or utf-16, or save it as UTF-8"
        )

    def lines(self, limit: int) -> Iterator[str]:
        """Each line with its own line end. One with bad bytes, or of over `limit` characters, is an error."""
        for number, line in enumerate(self.unchecked_lines(limit), 1):
            if len(line) > limit:
                raise ValueError(f"{self.where(number)}: it is longer than the limit of {limit:,} characters")
            # NUL decodes, but is what the ASCII in a UTF-16 file looks like.
            if (place := max(line.find(BAD_BYTES), line.find("\0") if number == 1 else -1)) >= 0:
                raise ValueError(f"{self.where(number)}: it is {self.describe_bad_bytes(place)}")
            yield line

    def text(self) -> str:
        """The whole text, for a model to read, with Unix line ends whatever it was saved with."""
        lines, size = [], 0
        for line in self.lines(_MAX_CHARACTERS):
            size += len(line)
            if size > _MAX_CHARACTERS:
                raise ValueError(f"{self.name} is longer than the limit of {_MAX_CHARACTERS:,} characters")
            lines.append(line.rstrip("\r\n") + "\n" if line.endswith(("\r", "\n")) else line)
        return "".join(lines)

    def unchecked_lines(self, limit: int, *, newline: str | None = "") -> Iterator[str]:
        """Each line, of which a long one is cut just past `limit`. `newline` is as for `open`."""
        number = 1
        # The reader closes the file: on another thread, closing would block while a read waits.
        with open(_STDIN if self.path is None else self.path, "rb", closefd=self.path is not None) as stored:
            try:
                binary = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(_GZIP) else stored
                self._check_start(binary.peek(8))
                with io.TextIOWrapper(binary, self.encoding, MARK_BAD_BYTES, newline) as file:
                    while line := file.readline(limit + 2):
                        is_cut = len(line) == limit + 2
                        if number == 1 and line.startswith(BOM):
                            self.has_bom, line = True, line[1:]
                        if line:
                            yield line
                        while is_cut and line and not line.endswith("\n"):
                            line = file.readline(limit)
                        number += 1
            except UnicodeError as error:
                raise ValueError(f"{self.name} is not {self.encoding} ({error}); give another --encoding") from None
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise ValueError(f"{self.where(number)}: the gzip file is damaged: {error}") from None

    def _check_start(self, start: bytes) -> None:
        for signature, kind in _NOT_TEXT.items():
            if start.startswith(signature):
                raise ValueError(f"{self.name} is {kind}, not text; save it as CSV or plain text")
        marked = next((encoding for mark, encoding in _MARKS.items() if start.startswith(mark)), None)
        if marked and not self.encoding.startswith(marked):
            raise ValueError(
                f"{self.where(1)}: it is not {self.encoding.upper()} text, but starts with the byte-order mark of "
                f"{marked.upper()}; give --encoding {marked}"
            )
