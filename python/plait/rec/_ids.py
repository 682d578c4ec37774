"""The ids of users and items. They are text, which other tools may have spelled their own way."""

import numbers
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable
from decimal import Decimal

Id = str | int

# What databases and spreadsheets write for no value.
NULL_WORDS = frozenset(["NULL", "null", "\\N", "NaN", "nan", "#N/A"])
# The same in R, pandas and other languages. "Na" and "Nan" are left out, since they are people's names.
_OTHER_WORDS = (
    *("NA", "N/A", "N.A.", "#NA", "<NA>", "NaN", "-NaN", "Null", "(Null)", "<Null>", "[Null]", "#NULL!", "#REF!"),
    *("#VALUE!", "None", "(None)", "nil", "<nil>", "Undefined", "(Blank)", "(not set)"),
)
NA_WORDS = NULL_WORDS | {spelling for word in _OTHER_WORDS for spelling in (word, word.lower(), word.upper())}
MISSING = NA_WORDS | {""}

_ROUNDED = re.compile(r"-?\d([.,]\d+)?[eE]\+\d\d")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?(e[-+]?[0-9]{1,3})?")


def refuse_rounded(id: str, where: str) -> None:
    """A spreadsheet takes a long id for a number, and keeps only its first digits."""
    if _ROUNDED.fullmatch(id):
        raise ValueError(f"{where}: the id {id} has lost digits; export ids as text")


def warn_of_look_alikes(where: str, kind: str, ids: Collection[str], *, among: Iterable[str] | None = None) -> None:
    """Of two ids that may be spellings of one: any two of `ids`, or else one of them and one `among` others."""
    seen: dict[str | Decimal, str] = {}
    for id in ids:
        if (other := seen.setdefault(_without_spelling(id), id)) != id and among is None:
            return _warn_of_pair(where, kind, other, id)
    for id in among if ids and among is not None else ():
        if (other := seen.get(_without_spelling(id), id)) != id:
            return _warn_of_pair(where, kind, id, other)
    return None


def _warn_of_pair(where: str, kind: str, first: str, second: str) -> None:
    warnings.warn(f"{where}: ids are text, so {first!a} and {second!a} are two {kind}", stacklevel=3)


def each_id(kind: str, given: Iterable[Id]) -> Iterable[Id]:
    if isinstance(given, str):
        raise TypeError(f"expected a list of {kind}s, got the text {given!r}")
    return given


class Ids:
    """From ids to their numbers."""

    def __init__(self, kind: str, texts: list[str]) -> None:
        self._kind, self._numbers = kind, {text: place for place, text in enumerate(texts)}

    def find(self, given: Id) -> int | None:
        if not isinstance(given, str | numbers.Integral):
            raise TypeError(f"an id must be text or an integer, got {given!r}")
        return self._numbers.get(str(given).strip())

    def number_of(self, given: Id) -> int:
        if (number := self.find(given)) is None:
            text = str(given).strip()
            wanted = _without_spelling(text)
            alike = [repr(known) for known in self._numbers if _without_spelling(known) == wanted]
            hint = f"; did you mean {' or '.join(alike[:3])}?" if alike else ""
            raise ValueError(f"unknown {self._kind} {text!r}: the events that the model learned from have none{hint}")
        return number

    def numbers_of(self, given: Iterable[Id]) -> list[int]:
        return [self.number_of(each) for each in each_id(self._kind, given)]


def _without_spelling(id: str) -> str | Decimal:
    """The same for ids that differ in case, spaces, leading zeros, a number's form, or spreadsheets' marks of text."""
    plain = "".join(unicodedata.normalize("NFKC", id).casefold().split()).lstrip("'=").strip('"')
    return Decimal(plain) if _NUMBER.fullmatch(plain) else plain.lstrip("0")
