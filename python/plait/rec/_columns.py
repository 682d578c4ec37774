"""Which columns of a file hold what."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from plait.rec._ids import MISSING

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

_LIKE_A_TIME = re.compile(r"[-+]?\d.*|.*\d{4}.*")


class Layout(Protocol):
    """What a kind of file must hold."""

    row_noun: ClassVar[str]
    fewest_columns: ClassVar[int]
    separator_advice: ClassVar[str]

    def candidates(self, header: Sequence[str]) -> dict[str, list[int]]:
        """For each role, the columns that could have it."""

    def places(self, header: Sequence[str], where: str) -> list[int]:
        """The columns to read."""

    def could_be_a_row(self, texts: list[str]) -> bool: ...

    def is_header(self, texts: list[str]) -> bool: ...


@dataclass(frozen=True)
class Columns:
    """The layout of events. Each is a name, a number from 1, or None for any of the usual names, or for no action."""

    user: str | None = None
    item: str | None = None
    time: str | None = None
    action: str | None = None

    row_noun: ClassVar[str] = "an event"
    fewest_columns: ClassVar[int] = len(USUAL_NAMES)
    separator_advice: ClassVar[str] = "; give the separator with --sep"

    @property
    def _roles(self) -> dict[str, str | None]:
        return {role: given for role, given in vars(self).items() if role in USUAL_NAMES or given is not None}

    def candidates(self, header: Sequence[str]) -> dict[str, list[int]]:
        return {role: places_of(role, given, header) for role, given in self._roles.items()}

    def places(self, header: Sequence[str], where: str) -> list[int]:
        """In the order of the roles. If the time has a column for the date, that is its place, and its own is last."""
        found, clock = self.candidates(header), []
        if sorted(plain_name(header[place]) for place in found["time"]) == ["date", "time"]:
            date, *clock = sorted(found["time"], key=lambda place: plain_name(header[place]))
            found["time"] = [date]
        for role, places in found.items():
            given = getattr(self, role)
            if not places:
                wanted = f"column {given!r}" if given else f"{role} column"
                raise ValueError(f"{where}: there is no {wanted} among {listed(header)}; name it with --{role}")
            if len(places) > 1:
                names = listed([header[place] for place in places])
                raise ValueError(f"{where}: the {role} column could be any of {names}; pick one with --{role}")
        chosen = [places[0] for places in found.values()]
        if len(set(chosen[:3])) < 3:
            raise ValueError(f"{where}: the user, the item and the time must be three different columns")
        if len(set(chosen)) < len(chosen):
            raise ValueError(f"{where}: the action must have a column of its own")
        return chosen + clock

    def could_be_a_row(self, texts: list[str]) -> bool:
        return all(texts) and texts[2][0].isdigit()

    def is_header(self, texts: list[str]) -> bool:
        are_numbers = all(given and given.isdecimal() for given in self._roles.values())
        return not (are_numbers and (texts[2] in MISSING or _LIKE_A_TIME.fullmatch(texts[2])))


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:30])


def plain_name(name: str) -> str:
    """RecBole's headers give a type, as in `user_id:token`."""
    return re.sub(r":(token|float)$|[\W_]", "", name.casefold())


def places_of(role: str, given: str | None, header: Sequence[str]) -> list[int]:
    if given is not None and given.isdecimal():
        return [int(given) - 1] if 1 <= int(given) <= len(header) else []
    if given in header:
        return [place for place, name in enumerate(header) if name == given]
    for names in [[plain_name(given)]] if given else map(str.split, USUAL_NAMES.get(role, ())):
        if places := [place for place, name in enumerate(header) if plain_name(name) in names]:
            return places
    return []
