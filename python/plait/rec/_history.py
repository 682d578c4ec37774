"""Someone's events, and what the model makes of them."""

import copy
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Self

import numpy
import torch
from torch import Tensor
from torch.nn.functional import normalize

from plait.rec._batches import skipped_events
from plait.rec._ids import Id
from plait.rec._ranking import Floats, nothing_excluded
from plait.rec._suggestion import Suggestion, suggestions_of
from plait.tables._options import number

if TYPE_CHECKING:
    from plait.rec._recommender import Recommender

Time = float | datetime

PAGE_SIZE = 32


def seconds_of(time: Time) -> int:
    if isinstance(time, datetime):
        time = time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    if abs(number("time", time)) >= 10**11:
        raise ValueError(f"time must be in seconds since 1970, got {time}")
    return int(time // 1)


class History:
    """Someone's events, from `Recommender.history`. Each layer keeps their keys and values in pages, so scoring any
    number of items, or adding an event, does not go over them again. For one thread at a time."""

    def __init__(self, recommender: "Recommender") -> None:
        self._recommender, self._model, self._skips_unknown = recommender, recommender._model, False
        self._items: list[int] = []
        self._actions: list[int] = []
        self._seconds: list[int] = []
        self.unknown_items: list[str] = []
        """Those that were skipped."""
        self._drop_pages()

    def __len__(self) -> int:
        return len(self._items)

    def add(self, item: Id, *, time: Time | None = None, action: str | None = None) -> None:
        """`time` is in seconds since 1970, or a `datetime`. By default it follows the last by the usual gap, and the
        action is the commonest."""
        recommender = self._recommender
        found = recommender._items.find(item) if self._skips_unknown else recommender._items.number_of(item)
        if time is None:
            time = self._seconds[-1] + recommender._usual_gap if self._seconds else 0
        seconds, action_number = seconds_of(time), recommender._action_number(action)
        if found is None:
            self.unknown_items.append(str(item))
            return
        self._items.append(found)
        self._actions.append(action_number)
        self._seconds.append(seconds)

    def score(self, items: Iterable[Id]) -> list[float]:
        """Of each as the next event. An item that training gave no row scores 0."""
        candidates = torch.tensor(self._recommender._items.numbers_of(items), dtype=torch.long)
        state = self._current_state()[0]
        return torch.cat([self._model.directions(part) @ state for part in self._model.pieces(candidates)]).tolist()

    def suggest(
        self, *, top: int = 10, allow: Iterable[Id] | None = None, deny: Iterable[Id] = (), repeats: bool | None = None
    ) -> list[Suggestion]:
        """The best items, best first. They are not in the history, unless `repeats` or the model's settings say so."""
        return self._suggest(top, self._recommender._biases(allow, deny), repeats)

    def _suggest(self, top: int, biases: Floats | None, repeats: bool | None) -> list[Suggestion]:
        recommender, events = self._recommender, self._recommender._events
        top = recommender._checked_top(top)
        excluded = nothing_excluded(1)
        if not recommender._allows_repeats(repeats):
            seen = {
                item for item, action in zip(self._items, self._actions, strict=True) if events.is_predicted(action)
            }
            excluded = numpy.array(sorted(seen), numpy.int64), numpy.array([0, len(seen)])
        if self._gets_popular_items():
            return suggestions_of(recommender._popularity.top(top, excluded[0], biases), events.item_ids)[0]
        return suggestions_of(recommender._ranker.top(self._current_state(), excluded, top, biases), events.item_ids)[0]

    def _gets_popular_items(self) -> bool:
        return self._skips_unknown and not any(self._recommender._has_vector[item] for item in self._items)

    def _fork(self) -> Self:
        fork = copy.copy(self)
        for name in ("_items", "_actions", "_seconds", "unknown_items"):
            setattr(fork, name, [*getattr(self, name)])
        fork._pages = self._pages.clone()
        return fork

    def _drop_pages(self) -> None:
        self._pages, self._cached, self._state = self._new_pages(0), range(0), torch.empty(0)

    def _new_pages(self, count: int) -> Tensor:
        settings = self._recommender.settings
        with torch.inference_mode(False):
            return torch.empty(settings.layers, 2, count, PAGE_SIZE, settings.heads, settings.dim // settings.heads)

    @torch.no_grad()
    def _current_state(self) -> Tensor:
        if not self._items:
            raise ValueError("a history needs at least one event: give a user or some items")
        wanted = range(int(skipped_events(len(self), self._recommender.settings.max_length)), len(self))
        if wanted != self._cached:
            known = len(self._cached) if wanted.start == self._cached.start else 0
            self._cached = range(0)
            if (needed := -(-len(wanted) // PAGE_SIZE)) > (held := self._pages.shape[2]):
                self._pages, old = self._new_pages(needed), self._pages
                self._pages[:, :, :held] = old
            self._state = self._encode(wanted, known)
            self._cached = wanted
        return self._state

    def _encode(self, window: range, known: int) -> Tensor:
        """Runs the model on the window's events after the first `known`, which the pages hold."""
        seconds = torch.from_numpy(numpy.array(self._seconds[window.start :]))
        items, actions = (
            torch.from_numpy(numpy.array(own[window.start + known :])) for own in (self._items, self._actions)
        )
        x = self._model.embed(items, actions, torch.arange(known, len(window)))
        numbers = {
            "cu_seqlens_q": [0, len(x)],
            "block_table": [range(self._pages.shape[2])],
            "kv_lens": [known],
            "num_targets": [0],
        }
        layout = {name: torch.from_numpy(numpy.array(values)) for name, values in numbers.items()}
        times = {"q_times": seconds[known:], "k_times": seconds[None]}
        for layer, (k_pages, v_pages) in zip(self._model.layers, self._pages, strict=True):
            u, v, q, k = layer._project(x)
            x = layer._attend(x, u, q, k, v, k_pages=k_pages, v_pages=v_pages, **layout, **times)
            k_pages.flatten(0, 1)[known : len(window)] = k
            v_pages.flatten(0, 1)[known : len(window)] = v
        return normalize(x[-1:])
