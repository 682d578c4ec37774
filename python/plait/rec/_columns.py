"""Which columns of an event file hold the user, the item and the time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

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
        """The user's, the item's and the time's; or if the time has a column for the date, that and then its own."""
        found, clock = self.candidates(header), []
        if sorted(_plain(header[place]) for place in found["time"]) == ["date", "time"]:
            date, *clock = sorted(found["time"], key=lambda place: _plain(header[place]))
            found["time"] = [date]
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
        return [places[0] for places in found.values()] + clock


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:30])


def _plain(name: str) -> str:
    """RecBole's headers give a type, as in `user_id:token`."""
    return re.sub(r":(token|float)$|[\W_]", "", name.casefold())


def _places_of(role: str, given: str | None, header: Sequence[str]) -> list[int]:
    if given is not None and given.isdecimal():
        return [int(given) - 1] if 1 <= int(given) <= len(header) else []
    if given in header:
        return [place for place, name in enumerate(header) if name == given]
    for names in [[_plain(given)]] if given else map(str.split, USUAL_NAMES[role]):
        if places := [place for place, name in enumerate(header) if _plain(name) in names]:
            return places
    return []
