"""A ranking with the items' ids."""

from typing import NamedTuple

from plait.rec._ranking import Ranking


class Suggestion(NamedTuple):
    """The score is a cosine; or for what is popular, the item's share of recent events."""

    item: str
    score: float


def suggestions_of(ranking: Ranking, item_ids: list[str]) -> list[list[Suggestion]]:
    return [
        [Suggestion(item_ids[item], score) for score, item in zip(scores, items, strict=True) if item >= 0]
        for scores, items in zip(ranking.scores.tolist(), ranking.items.tolist(), strict=True)
    ]
