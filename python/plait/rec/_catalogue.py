"""Items' attributes, such as their categories and brands, and plain lists of items."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy

from plait._delimited import text_of
from plait.rec._cells import MAX_LINE, CellFile
from plait.rec._columns import listed, places_of
from plait.rec._events import Integers, offsets_of, ranges
from plait.rec._ids import MISSING, NULL_WORDS, refuse_rounded

# A column's name, and a value of it.
Attribute = tuple[str, str]

MAX_ATTRIBUTES_OF_AN_ITEM = 256


@dataclass
class Catalogue:
    """Item i has the attributes numbers[offsets[i] : offsets[i + 1]]."""

    attributes: list[Attribute]
    offsets: Integers
    numbers: Integers

    def bags(self, items: Integers) -> tuple[Integers, Integers]:
        places, offsets = ranges(self.offsets[items], self.offsets[items + 1])
        return self.numbers[places], offsets


@dataclass
class _ItemColumns:
    """The layout of a file of items. The item's column may have the name that it has among the events."""

    name_in_events: str | None
    reads_others: bool
    others: Sequence[str] = ()

    row_noun: ClassVar[str] = "an item"
    fewest_columns: ClassVar[int] = 1
    separator_advice: ClassVar[str] = ""

    def candidates(self, header: Sequence[str]) -> dict[str, list[int]]:
        names = [self.name_in_events] if self.name_in_events and not self.name_in_events.isdecimal() else []
        found = (places_of("item", name, header) for name in (*names, None, "id"))
        return {"item": next(filter(None, found), [])}

    def places(self, header: Sequence[str], where: str) -> list[int]:
        places = self.candidates(header)["item"]
        if len(places) != 1:
            problem = "the item column could be any of" if places else "there is no item column among"
            names = listed([header[place] for place in places] or header)
            raise ValueError(f"{where}: {problem} {names}; give it the name that --item has, or else name it item")
        others = [place for place, name in enumerate(header) if self.reads_others and name and place not in places]
        self.others = [header[place] for place in others]
        return places + others

    def could_be_a_row(self, texts: list[str]) -> bool:
        return all(texts)

    def is_header(self, texts: list[str]) -> bool:
        return True


def _checked_rows(file: CellFile, keep_na_ids: bool) -> Iterator[tuple[int, list[str]]]:
    for line, texts in file:
        if not texts[0] or (texts[0] in NULL_WORDS and not keep_na_ids):
            raise ValueError(f"{file.where(line)}: the item is missing")
        refuse_rounded(texts[0], file.where(line))
        yield line, texts


def read_item_list(path: Path, encoding: str | None) -> list[str]:
    """An id on each line, or a table with an item column."""
    file = CellFile(path, _ItemColumns(None, reads_others=False), None, encoding)
    if file.text is None or file.names_its_columns():
        return [item for _, [item] in _checked_rows(file, keep_na_ids=True)]
    lines = {number: text_of(line).strip() for number, line in enumerate(file.text.lines(MAX_LINE), 1)}
    for number, item in lines.items():
        refuse_rounded(item, file.where(number))
    return [*filter(None, lines.values())]


def read_attributes(
    path: Path, item_column: str | None, encoding: str | None, keep_na_ids: bool
) -> dict[str, list[Attribute]]:
    """Each item's. An item with several rows has the values of all."""
    columns = _ItemColumns(item_column, reads_others=True)
    file = CellFile(path, columns, None, encoding)
    by_item: dict[str, dict[Attribute, None]] = {}
    for line, (item, *values) in _checked_rows(file, keep_na_ids):
        own = by_item.setdefault(item, {})
        own |= {pair: None for pair in zip(columns.others, values, strict=True) if pair[1] not in MISSING}
        if len(own) > MAX_ATTRIBUTES_OF_AN_ITEM:
            raise ValueError(f"{file.where(line)}: an item may have at most {MAX_ATTRIBUTES_OF_AN_ITEM} attributes")
    if not any(by_item.values()):
        raise ValueError(f"{path} has no attributes: it needs rows of an item and columns such as category or brand")
    return {item: [*own] for item, own in by_item.items()}


def catalogue_of(
    item_ids: list[str], listed_items: dict[str, list[Attribute]], earlier: Catalogue | None, name: str
) -> Catalogue:
    """Items that are not listed keep what they had. A value that only one item has says no more than its id does."""

    def attributes_of(item: int) -> list[Attribute]:
        if item_ids[item] in listed_items or earlier is None or item + 1 >= len(earlier.offsets):
            return listed_items.get(item_ids[item], [])
        return [earlier.attributes[number] for number in earlier.numbers[slice(*earlier.offsets[item : item + 2])]]

    by_item = [*map(attributes_of, range(len(item_ids)))]
    numbers = {attribute: number for number, attribute in enumerate(earlier.attributes if earlier else ())}
    counts = Counter(attribute for own in by_item for attribute in own)
    for attribute, count in counts.items():
        if count > 1:
            numbers.setdefault(attribute, len(numbers))
    if unused := sorted({column for column, _ in counts} - {column for column, _ in numbers}):
        warnings.warn(
            f"{name}: no two items share a value of {listed(unused)}, so the model has no use for it", stacklevel=2
        )
    bags = [[numbers[attribute] for attribute in own if attribute in numbers] for own in by_item]
    flat = numpy.array([number for bag in bags for number in bag], numpy.int64)
    return Catalogue([*numbers], offsets_of(numpy.array([*map(len, bags)])), flat)
