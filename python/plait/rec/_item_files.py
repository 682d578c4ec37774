"""Files of items: catalogues of their attributes, and plain lists."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from plait._delimited import SEPARATORS, text_of
from plait.rec._catalogue import Attribute
from plait.rec._cells import MAX_LINE, CellFile
from plait.rec._columns import listed, places_of, plain_name
from plait.rec._events import Events
from plait.rec._ids import MISSING, NULL_WORDS, refuse_rounded

MAX_ATTRIBUTES_OF_AN_ITEM = 256


@dataclass
class _ItemColumns:
    """The layout of a file of items. The item's column has `name`, or if that is None, one of the usual names."""

    name: str | None
    reads_others: bool
    others: Sequence[str] = ()

    row_noun: ClassVar[str] = "an item"
    fewest_columns: ClassVar[int] = 1
    separator_advice: ClassVar[str] = ""

    def candidates(self, header: Sequence[str]) -> dict[str, list[int]]:
        return {"item": places_of("item", self.name, header)}

    def places(self, header: Sequence[str], where: str) -> list[int]:
        places = self.candidates(header)["item"]
        if len(places) != 1:
            problem = "the item column could be any of" if places else "there is no item column among"
            names = listed([header[place] for place in places] or header)
            raise ValueError(f"{where}: {problem} {names}; name it item")
        others = [place for place, name in enumerate(header) if self.reads_others and name and place not in places]
        self.others = [plain_name(header[place]) or header[place] for place in others]
        return places + others

    def could_be_a_row(self, texts: list[str]) -> bool:
        return all(texts)

    def is_header(self, texts: list[str]) -> bool:
        return True


class _ItemTable:
    def __init__(self, path: Path, name: str | None, encoding: str | None, reads_others: bool) -> None:
        self.layout = _ItemColumns(name, reads_others)
        self.file = CellFile(path, self.layout, None, encoding)

    def rows(self, keep_na_ids: bool) -> Iterator[tuple[int, list[str]]]:
        for line, texts in self.file:
            if not texts[0] or (texts[0] in NULL_WORDS and not keep_na_ids):
                raise ValueError(f"{self.file.where(line)}: the item is missing")
            refuse_rounded(texts[0], self.file.where(line))
            yield line, texts

    def attributes(self, keep_na_ids: bool) -> dict[str, list[Attribute]]:
        """An item with several rows has the values of all."""
        by_item: dict[str, dict[Attribute, None]] = {}
        for line, (item, *values) in self.rows(keep_na_ids):
            own, pairs = by_item.setdefault(item, {}), zip(self.layout.others, values, strict=True)
            own |= {(column, value.casefold()): None for column, value in pairs if value not in MISSING}
            if len(own) > MAX_ATTRIBUTES_OF_AN_ITEM:
                limit = f"an item may have at most {MAX_ATTRIBUTES_OF_AN_ITEM} attributes"
                raise ValueError(f"{self.file.where(line)}: {limit}")
        return {item: [*own] for item, own in by_item.items()}


def _best_reading(
    path: Path,
    names: list[str | None],
    encoding: str | None,
    is_known: Callable[[str], bool],
    *,
    reads_others: bool,
    keep_na_ids: bool,
) -> dict[str, list[Attribute]]:
    """Several columns may be named like the item's, as in `id,product`. It is the one with most known items."""
    tables = [_ItemTable(path, name, encoding, reads_others) for name in names]
    readings, problems = [], []
    for table in [table for table in tables if table.file.names_its_columns()] or [tables[names.index(None)]]:
        try:
            readings.append(table.attributes(keep_na_ids))
        except ValueError as error:
            problems.append(error)
    best = max(readings, key=lambda items: sum(map(is_known, items)), default={})
    if problems and not any(map(is_known, best)):
        raise problems[0]
    return best


def read_attributes(path: Path, events: Events, encoding: str | None, keep_na_ids: bool) -> dict[str, list[Attribute]]:
    """Each item's. The item's column may have the name that it has among the events."""
    given = [events.columns.item] if events.columns.item and not events.columns.item.isdecimal() else []
    is_known = set(events.item_ids).__contains__
    by_item = _best_reading(path, [*given, None, "id"], encoding, is_known, reads_others=True, keep_na_ids=keep_na_ids)
    if not any(by_item.values()):
        raise ValueError(f"{path} has no attributes: it needs rows of an item and columns such as category or brand")
    return by_item


def read_item_list(path: Path, encoding: str | None, is_known: Callable[[str], bool]) -> list[str]:
    """An id on each line, or a table with an item column."""
    file = _ItemTable(path, None, encoding, reads_others=False).file
    if file.text is not None:
        lines = {number: line for number, line in enumerate(map(str.strip, file.text.lines(MAX_LINE)), 1) if line}
        ids = [*map(text_of, lines.values())]
        has_cells = len(ids) > 1 and any(all(each in line for line in lines.values()) for each in SEPARATORS)
        if any(map(is_known, ids)) or not (has_cells or file.names_its_columns()):
            for number, item in zip(lines, ids, strict=True):
                refuse_rounded(item, file.where(number))
            has_heading = (
                bool(ids) and not is_known(ids[0]) and any(places_of("item", each, ids[:1]) for each in (None, "id"))
            )
            return ids[1:] if has_heading else ids
    return [*_best_reading(path, [None, "id"], encoding, is_known, reads_others=False, keep_na_ids=True)]
