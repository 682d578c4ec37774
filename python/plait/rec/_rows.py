"""The user, item and time of each row of an event file, as text."""

import csv
import gzip
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

# Its line, user, item and time.
Row = tuple[int, str, str, str]

MAX_TITLE_LINES = 50
MAX_LINE = 2**20
SEPARATORS = (",", "\t", ";", "|")

# Without case, spaces or punctuation. A name in the second group counts only if none in the first is there.
USUAL_NAMES = {
    "user": (
        "user userid uid customer customerid visitorid reviewerid clientid memberid",
        "username session sessionid",
    ),
    "item": ("item itemid iid product productid sku movieid asin articleid stockcode", "movie parentasin"),
    "time": (
        "timestamp time ts datetime date eventtime createdat unixtime unixreviewtime invoicedate orderdate tdat",
        "reviewtime",
    ),
}


@dataclass(frozen=True)
class Columns:
    """Each is a name, a number from 1, or None for any of the usual names."""

    user: str | None = None
    item: str | None = None
    time: str | None = None

    @property
    def are_numbers(self) -> bool:
        return all(given and given.isdecimal() for given in vars(self).values())

    def candidates(self, header: Sequence[str]) -> dict[str, list[int]]:
        return {role: _places_of(role, given, header) for role, given in vars(self).items()}

    def places(self, header: Sequence[str], where: str) -> list[int]:
        found = self.candidates(header)
        for role, places in found.items():
            given = getattr(self, role)
            if not places:
                wanted = f"column {given!r}" if given else f"{role} column"
                raise ValueError(f"{where}: there is no {wanted} among {_listed(header)}; name it with --{role}")
            if len(places) > 1:
                names = _listed([header[place] for place in places])
                raise ValueError(f"{where}: the {role} column could be any of {names}; pick one with --{role}")
        if len({places[0] for places in found.values()}) < len(found):
            raise ValueError(f"{where}: the user, the item and the time must be three different columns")
        return [places[0] for places in found.values()]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:30])


def _plain(name: str) -> str:
    """RecBole's headers give a type, as in `user_id:token`."""
    return re.sub(r":(token|float)$|[\W_]", "", name.casefold())


def _places_of(role: str, given: str | None, header: Sequence[str]) -> list[int]:
    if given and given.isdecimal():
        return [int(given) - 1] if 1 <= int(given) <= len(header) else []
    if given in header:
        return [place for place, name in enumerate(header) if name == given]
    for names in [[_plain(given)]] if given else map(str.split, USUAL_NAMES[role]):
        if places := [place for place, name in enumerate(header) if _plain(name) in names]:
            return places
    return []


def _split(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    if len(separator) > 1:
        return (line.rstrip("\r\n").split(separator) for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t", strict=True)


def _find_header(head: list[str], columns: Columns, separators: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line that names most columns, with the separator that makes it so."""
    choices = []
    for number, line in enumerate(head, 1):
        for separator in separators:
            try:
                fields = [field.strip() for field in next(_split([line], separator), [])]
            except csv.Error:
                continue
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
        self._lines_read = 0

    def where(self, line: int) -> str:
        return f"{self.path}, {'row' if self._magic == b'PAR1' else 'line'} {line}"

    def __iter__(self) -> Iterator[Row]:
        for row in self._parquet_rows() if self._magic == b"PAR1" else self._text_rows():
            if not all(row):
                raise ValueError(f"{self.where(row[0])}: the {[*USUAL_NAMES][row.index('') - 1]} is empty")
            yield row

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

    def _text_rows(self) -> Iterator[Row]:
        lines = self._lines()
        head = list(islice(lines, MAX_TITLE_LINES))
        last, separator, header = _find_header(head, self._columns, self._separators)
        if not any(header):
            raise ValueError(f"{self.path} has no events")
        if len(header) < len(USUAL_NAMES) and not any(self._columns.candidates(header).values()):
            raise ValueError(
                f"{self.where(last)}: found no columns in {head[last - 1][:60]!r}; give the separator with --sep"
            )
        user, item, time = self._columns.places(header, self.where(last))
        if self._columns.are_numbers and any(map(str.isdigit, header[time])):
            last = 0  # There is no header.
        width = len(header)
        while not header[width - 1] and width > max(user, item, time) + 1:
            width -= 1

        def counted() -> Iterator[str]:
            for self._lines_read, line in enumerate(chain(head[start:], lines), start + 1):
                yield line

        start = last
        try:
            for fields in _split(counted(), separator):
                first, last = last + 1, self._lines_read
                if not "".join(fields).strip():
                    continue
                if len(fields) < width or "".join(fields[len(header) :]).strip():
                    raise ValueError(f"{self.where(first)}: it has {len(fields)} fields, where others have {width}")
                yield first, fields[user].strip(), fields[item].strip(), fields[time].strip()
        except csv.Error as error:
            raise ValueError(
                f"{self.where(last + 1)}: its quotes are broken, or a field is too long: {error}"
            ) from None

    def _parquet_rows(self) -> Iterator[Row]:
        import duckdb

        try:
            with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
                pattern = re.sub(r"[*?[]", r"[\g<0>]", str(self.path.absolute()))
                described = database.execute("DESCRIBE FROM read_parquet(?)", [pattern]).fetchall()
                places = self._columns.places([column[0] for column in described], str(self.path))
                texts = [f"coalesce(trim(#{place + 1}::VARCHAR), '')" for place in places]
                for role, place in enumerate(places[:2]):
                    if described[place][1] in ("FLOAT", "DOUBLE"):  # As pandas stores whole numbers beside gaps.
                        texts[role] = rf"regexp_replace({texts[role]}, '\.0$|^nan$', '')"
                chosen = database.execute(f"SELECT {', '.join(texts)} FROM read_parquet(?)", [pattern])
                rows = chain.from_iterable(iter(lambda: chosen.fetchmany(65536), []))
                yield from ((number, user, item, time) for number, (user, item, time) in enumerate(rows, 1))
        except duckdb.Error as error:
            raise ValueError(f"{self.path} cannot be read as Parquet: {str(error).splitlines()[0]}") from None
