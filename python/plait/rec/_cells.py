"""Some columns of a CSV, TSV or Parquet file, as text."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from plait._delimited import Header, Reader, could_be_rows, text_of
from plait._text_files import TextFile
from plait.rec import _parquet
from plait.rec._columns import Layout

# Its line, and the texts at `Layout.places`.
Picked = tuple[int, list[str]]

MAX_LINE = 2**20


class CellFile:
    def __init__(self, path: Path, layout: Layout, separator: str | None, encoding: str | None) -> None:
        if separator is not None and (not separator or set(separator) & set('"\r\n')):
            raise ValueError(f"sep must be one or more characters, with no quote or line break; got {separator!r}")
        self.path, self._layout = path, layout
        self._separators = None if separator is None else [separator.replace("\\t", "\t")]
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} must be a file")
        self.text = None if _parquet.is_parquet(path) else TextFile(path, encoding)

    def where(self, line: int) -> str:
        return self.text.where(line) if self.text else f"{self.path}, row {line}"

    def __iter__(self) -> Iterator[Picked]:
        return self._text_rows(self.text) if self.text else _parquet.rows(self.path, self._layout)

    def names_its_columns(self) -> bool:
        if self.text is None:
            return any(self._layout.candidates(_parquet.column_names(self.path)).values())
        return any(map(self._columns_named, chain.from_iterable(Reader(self.text, MAX_LINE).headers(self._separators))))

    def _columns_named(self, header: Header) -> int:
        return sum(map(bool, self._layout.candidates(header.names).values()))

    def _find_header(self, readings: list[Header]) -> Header:
        """The first line that names most columns, with the separator that makes it so."""
        header = max(readings, key=lambda each: (self._columns_named(each), -each.line, len(each.names)))
        if len(header.names) < self._layout.fewest_columns and not self._columns_named(header):
            shown = header.separator.join(header.names)[:60]
            raise ValueError(f"{self.where(header.line)}: found no columns in {shown!r}{self._layout.separator_advice}")
        return header

    def _text_rows(self, file: TextFile) -> Iterator[Picked]:
        reader = Reader(file, MAX_LINE)
        readings = [each for each in chain.from_iterable(reader.headers(self._separators)) if any(each.names)]
        if not readings:
            if any(line.strip(' \t\r\n,;|"') for line in reader.peek()):
                raise ValueError(f"{self.path} has no header in its first lines")
            return
        start, separator, names = self._find_header(readings)
        places = self._layout.places(names, self.where(start))
        width = max(place for place, name in enumerate(names) if name or place in places) + 1
        for line, other, cells in readings:
            has_same_shape = line < start and other == separator and len(cells) == len(names)
            if has_same_shape and self._layout.could_be_a_row([cells[place] for place in places]):
                noun = self._layout.row_noun
                raise ValueError(f"{self.where(line)}: it looks like {noun}, but the header is on line {start}")

        records = reader.records(start, separator, width)
        if self._layout.is_header([names[place] for place in places]):
            next(records)
        for line, cells, _, line_count in records:
            if line_count > 1 and could_be_rows(cells, separator, width):
                swallowed = f"one swallows the next {line_count - 1} rows"
                raise ValueError(f"{self.where(line)}: its quotes are broken: {swallowed}")
            texts = [text_of(cells[place]).strip() for place in places] if len(cells) >= width else []
            if not any(texts) and _are_blank(cells):
                continue
            if not texts or (len(cells) > len(names) and not _are_blank(cells[len(names) :])):
                raise ValueError(f"{self.where(line)}: it has {len(cells)} fields, where others have {width}")
            yield line, texts


def _are_blank(cells: list[str]) -> bool:
    return not any(text_of(cell).strip() for cell in cells)
