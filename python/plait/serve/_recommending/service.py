"""Answering requests from a model that can be replaced."""

import time
from collections.abc import Callable
from pathlib import Path
from threading import Lock

import torch

from plait.rec import Recommender, Suggestion
from plait.serve._errors import ApiError, as_api_error
from plait.serve._json import Object
from plait.serve._recommending.bodies import Event, EventsBody, SimilarBody, SuggestBody
from plait.serve._recommending.visitors import LiveEvent, Visitors
from plait.tables import Storage


class Service:
    def __init__(self, folder: Path, storage: Storage, cache_bytes: int) -> None:
        self._folder, self._storage = folder, storage
        self._in_use = Lock()
        self.visitors = Visitors(self._load(), cache_bytes)
        self.loads = 1

    def _load(self) -> Recommender:
        """With all that its first request would otherwise wait for."""
        recommender = Recommender(self._folder, storage=self._storage)
        recommender.suggest(items=[recommender.popular(top=1)[0].item], skip_unknown=True)
        return recommender

    def reload(self) -> None:
        """For another thread. Requests go on with the old model until the new one is ready."""
        recommender = self._load()
        with self._in_use:
            self.visitors.switch_to(recommender)
            self.loads += 1

    def answer(self, work: Callable[[], Object]) -> Object:
        """On the event loop: a request has all the cores, so a thread would only add two waits for a free one."""
        try:
            with self._in_use, torch.inference_mode():
                return work()
        except Exception as error:
            raise as_api_error(error) from None

    def add_events(self, body: EventsBody) -> Object:
        events, items = self._checked(body.events, "events"), self.visitors.recommender._items
        self.visitors.add(str(body.user), events)
        return {"unknown_items": [event.item for event in events if items.find(event.item) is None]}

    def suggest(self, body: SuggestBody) -> Object:
        recommender, unknown = self.visitors.recommender, list[str]()
        further = self._checked([each if isinstance(each, Event) else Event(item=each) for each in body.items], "items")
        biases = recommender._biases(body.allow, body.deny, unknown)
        history = recommender.history(skip_unknown=True) if body.user is None else self.visitors.take(str(body.user))
        if body.user is not None and len(history):
            history._current_state()
            self.visitors.keep(str(body.user), history)
            history = history._fork() if further else history
        for event in further:
            history.add(event.item, time=event.seconds, action=event.action)
        answer = _listing(history._suggest(body.top, biases, body.repeats), history.unknown_items + unknown)
        return answer | {"popular": history._gets_popular_items()}

    def similar(self, body: SimilarBody) -> Object:
        recommender, unknown = self.visitors.recommender, list[str]()
        if recommender._items.find(body.item) is None:
            raise ApiError(f"the model does not know {body.item!r}", "item", status=404)
        biases = recommender._biases(body.allow, body.deny, unknown)
        try:
            return _listing(recommender._similar(body.item, body.top, biases), unknown)
        except ValueError as error:
            raise ApiError(str(error), "item", status=404) from None

    def _checked(self, events: list[Event], field: str) -> list[LiveEvent]:
        for place, event in enumerate(events):
            try:
                self.visitors.recommender._action_number(event.action)
            except ValueError as error:
                raise ApiError(str(error), f"{field}[{place}].action") from None
        now = time.time()
        return [LiveEvent(str(each.item), each.action, int(now if each.time is None else each.time)) for each in events]


def _listing(suggestions: list[Suggestion], unknown: list[str]) -> Object:
    return {"suggestions": [each._asdict() for each in suggestions], "unknown_items": [*dict.fromkeys(unknown)]}
