"""The requests, and their limits. docs/recommending.md states each of these."""

from typing import Annotated

from pydantic import AfterValidator, ConfigDict, Field

from plait.serve._body import Body, Part

MAX_TOP = 1000
MAX_EVENTS = 1000
MAX_LISTED_ITEMS = 200_000
MAX_ID_CHARACTERS = 1000


def _as_text(id: str | int) -> str:
    if not 0 < len(text := str(id).strip()) <= MAX_ID_CHARACTERS:
        raise ValueError(f"an id must have from 1 to {MAX_ID_CHARACTERS} characters")
    return text


Id = Annotated[str | int, AfterValidator(_as_text)]


class Event(Part):
    model_config = ConfigDict(extra="forbid")

    item: Id
    action: str | None = None
    time: float | None = Field(default=None, gt=-1e11, lt=1e11)


class EventsBody(Body):
    """Add to a visitor's history."""

    user: Id
    events: list[Event] = Field(max_length=MAX_EVENTS)


class RankingBody(Body):
    top: int = Field(10, ge=1, le=MAX_TOP)
    allow: list[Id] | None = Field(None, max_length=MAX_LISTED_ITEMS)
    deny: list[Id] = Field([], max_length=MAX_LISTED_ITEMS)


class SuggestBody(RankingBody):
    """The best items after a visitor's history and any further items, which are not kept."""

    user: Id | None = None
    items: list[Id | Event] = Field([], max_length=MAX_EVENTS)
    repeats: bool | None = None


class SimilarBody(RankingBody):
    """The items that are most like one."""

    item: Id
