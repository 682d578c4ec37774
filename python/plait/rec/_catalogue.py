"""Items' attributes, such as their categories and brands."""

import warnings
from collections import Counter
from dataclasses import dataclass

import numpy

from plait.rec._columns import listed
from plait.rec._events import Integers, offsets_of, ranges

# A column's name and a value of it, both without case.
Attribute = tuple[str, str]


@dataclass
class Catalogue:
    """Item i has the attributes numbers[offsets[i] : offsets[i + 1]]."""

    attributes: list[Attribute]
    offsets: Integers
    numbers: Integers

    def of(self, item: int) -> set[int]:
        return (
            {*self.numbers[slice(*self.offsets[item : item + 2])].tolist()} if item + 1 < len(self.offsets) else set()
        )

    def bags(self, items: Integers) -> tuple[Integers, Integers]:
        places, offsets = ranges(self.offsets[items], self.offsets[items + 1])
        return self.numbers[places], offsets


def catalogue_of(
    item_ids: list[str], listed_items: dict[str, list[Attribute]], earlier: Catalogue | None, name: str
) -> Catalogue:
    """Items that are not listed keep what they had. A value that only one item has says no more than its id does."""

    def attributes_of(item: int) -> list[Attribute]:
        if item_ids[item] in listed_items or earlier is None:
            return listed_items.get(item_ids[item], [])
        return [earlier.attributes[number] for number in sorted(earlier.of(item))]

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
