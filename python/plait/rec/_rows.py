"""The user, item and time of each row of an event file, as text."""

import csv
import gzip
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from plait.rec._columns import USUAL_NAMES, Columns

# Its line, user, item and time.
Row = tuple[int, str, str, str]
# Its line, and the texts at `Columns.places`.
Picked = tuple[int, list[str]]

MAX_TITLE_LINES = 50
MAX_LINE = 2**20
SEPARATORS = (",", "\t", ";", "|")

_MISSING = frozenset(["", "NULL", "null", "\\N", "NaN", "nan", "#N/A"])
_ROUNDED = re.compile(r"-?\d(\.\d+)?[eE]\+\d\d")
_LIKE_A_TIME = re.compile(r"[-+]?\d.*|.*\d{4}.*")
_CLOCK = re.compile(r"\d\d?:\d\d")


def _unquoted(field: str) -> str:
    inner = field[1:-1]
    return inner.replace('""', '"') if field == f'"{inner}"' and '"' not in inner.replace('""', "") else field


def _split(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    # Between tabs a quote is mostly just a character, as in 12", so there it never hides a separator.
    if separator == "\t" or len(separator) > 1:
        return ([*map(_unquoted, line.rstrip("\r\n").split(separator))] for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def _fields_of(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return [field.strip() for field in next(_split([line], separator), [])]
    return []


def _find_header(head: list[str], columns: Columns, separators: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line that names most columns, with the separator that makes it so."""
    choices = []
    for number, line in enumerate(head, 1):
        for separator in separators:
            fields = _fields_of(line, separator)
            named = sum(map(bool, columns.candidates(fields).values())) if any(fields) else -1
            choices.append(((named, -number, len(fields)), (number, separator, fields)))
    return max(choices, default=((), (1, ",", [])))[1]


class EventFile:
    def __init__(self, path: Path, columns: Columns, separator: str | None) -> None:
        if separator is not None and (not separator or set(separator) & set('"\r\n')):
            raise ValueError(f"sep must be one or more characters, with no quote or line break; got {separator!r}")
        self.path, self._columns = path, columns
        self._separators = SEPARATORS if separator is None else [separator.replace("\\t", "\t")]
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} must be a file")
        with path.open("rb") as file:
            self._magic = file.read(4)

    def where(self, line: int) -> str:
        return f"{self.path}, {'row' if self._magic == b'PAR1' else 'line'} {line}"

    def __iter__(self) -> Iterator[Row]:
        for line, texts in self._parquet_rows() if self._magic == b"PAR1" else self._text_rows():
            user, item, time, *clock = texts
            if not _MISSING.isdisjoint(texts[:3]):
                role = next(role for role, text in zip(USUAL_NAMES, texts, strict=False) if text in _MISSING)
                raise ValueError(f"{self.where(line)}: the {role} is missing")
            for text in (user, item):
                if "+" in text and _ROUNDED.fullmatch(text):
                    raise ValueError(f"{self.where(line)}: the id {text} has lost digits; export ids as text")
            if clock and not _CLOCK.match(clock[0]):
                raise ValueError(f"{self.where(line)}: there are a date and a time column; pick one with --time")
            yield line, user, item, f"{time} {clock[0]}" if clock else time

    def _lines(self) -> Iterator[str]:
        opener: Any = gzip.open if self._magic.startswith(b"\x1f\x8b") else open
        number = 1
        try:
            with opener(self.path, "rt", encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
                while line := file.readline(MAX_LINE):
                    if len(line) == MAX_LINE:
                        raise ValueError(f"{self.where(number)}: it is longer than {MAX_LINE} characters")
                    if not line.isascii():
                        line.encode()
                    yield line
                    number += 1
        except UnicodeError:
            raise ValueError(f"{self.where(number)}: it is not UTF-8; save the file as CSV in UTF-8") from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{self.where(number)}: the gzip file is damaged: {error}") from None

    def _text_rows(self) -> Iterator[Picked]:
        lines = self._lines()
        head = list(islice(lines, MAX_TITLE_LINES))
        last, separator, header = _find_header(head, self._columns, self._separators)
        if not any(header):
            raise ValueError(f"{self.path} has no events")
        if len(header) < len(USUAL_NAMES) and not any(self._columns.candidates(header).values()):
            raise ValueError(
                f"{self.where(last)}: found no columns in {head[last - 1][:60]!r}; give the separator with --sep"
            )
        places = self._columns.places(header, self.where(last))
        if self._columns.are_numbers and (header[places[2]] in _MISSING or _LIKE_A_TIME.fullmatch(header[places[2]])):
            last = 0  # There is no header.
        width = max(place for place, name in enumerate(header) if name or place in places) + 1
        for number, line in enumerate(head[: max(last - 1, 0)], 1):
            fields = _fields_of(line, separator)
            if len(fields) == len(header) and all(fields[place] for place in places) and fields[places[2]][0].isdigit():
                raise ValueError(f"{self.where(number)}: it looks like an event, but the header is on line {last}")

        for first, fields in self._records(chain(head[last:], lines), last + 1, separator, width):
            if not "".join(fields).strip():
                continue
            if len(fields) < width or "".join(fields[len(header) :]).strip():
                raise ValueError(f"{self.where(first)}: it has {len(fields)} fields, where others have {width}")
            yield first, [fields[place].strip() for place in places]

    def _records(self, lines: Iterator[str], first: int, separator: str, width: int) -> Iterator[Picked]:
        """All the fields of each, with its first line. Quotes may make one take several."""
        taken: list[str] = []

        def noting(line: str) -> str:
            taken.append(line)
            return line

        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        try:
            for fields in _split(map(noting, lines), separator):
                if len(taken) > 1 and all(line.count(separator) >= width - 1 for line in taken):
                    raise csv.Error(f"one swallows the next {len(taken) - 1} rows")
                yield first, fields
                first += len(taken)
                taken.clear()
        except csv.Error as error:
            raise ValueError(f"{self.where(first)}: its quotes are broken: {error}") from None

    def _parquet_rows(self) -> Iterator[Picked]:
        import duckdb

        try:
            with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
                pattern = re.sub(r"[*?[]", r"[\g<0>]", str(self.path.absolute()))
                described = database.execute("DESCRIBE FROM read_parquet(?)", [pattern]).fetchall()
                places = self._columns.places([column[0] for column in described], str(self.path))
                texts = [f"coalesce(trim(#{place + 1}::VARCHAR), '')" for place in places]
                for role, place in enumerate(places[:2]):
                    if described[place][1] in ("FLOAT", "DOUBLE"):  # As pandas stores whole numbers beside gaps.
                        texts[role] = rf"regexp_replace({texts[role]}, '\.0$', '')"
                chosen = database.execute(f"SELECT {', '.join(texts)} FROM read_parquet(?)", [pattern])
                rows = chain.from_iterable(iter(lambda: chosen.fetchmany(65536), []))
                yield from enumerate(map(list, rows), 1)
        except duckdb.Error as error:
            raise ValueError(f"{self.path} cannot be read as Parquet: {str(error).splitlines()[0]}") from None
