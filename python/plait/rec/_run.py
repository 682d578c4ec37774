"""One run of training: epochs with early stopping, the test, and the last passes over the held-out events."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy

from plait.rec import _curve, _folder
from plait.rec._events import Flags
from plait.rec._exam import Exam
from plait.rec._folder import Contents, Epoch, Progress
from plait.rec._learner import Learner
from plait.rec._log import Log
from plait.rec._model import NextItemModel
from plait.rec._placement import Placement
from plait.rec._ranking import Ranker
from plait.rec._settings import Settings

STEPS_BETWEEN_SAVES = 2000
MAX_SAVES_AN_EPOCH = 10
MAX_VALIDATION_USERS = 25_000
MAX_TEST_USERS = 200_000
# A warm start's epochs have this share of the learning rate. In the last passes it falls from the whole rate to 0.
WARM_RATE = 0.25
LAST_PASSES = 6
# On a small log, more passes make up for their few steps.
LAST_STEPS, MAX_LAST_PASSES = 40, 12

OnStep = Callable[[int, int], None]


@dataclass(frozen=True)
class Report:
    """HR@10 and NDCG@10 on each tested user's last event, of the best epoch's model and of the most popular items.

    They are NaN if a warm start had no new event to test on.
    """

    hit_rate: float
    ndcg: float
    popular_hit_rate: float
    popular_ndcg: float
    events: int
    users: int
    tested_users: int
    repeated_tests: int
    items: int
    best_epoch: int
    curve: list[Epoch]
    skipped_rows: int = 0
    # More than `tested_users` if those are a sample.
    testable_users: int = 0
    # Those that the earlier model did not hold; or with none, all.
    new_events: int = 0
    settings: Settings | None = None
    # Those that have no vector, and so are suggested only as popular.
    unlearned_items: int = 0


class Run:
    """In a warm start, `unlearned` are the events that the earlier model has not learned."""

    def __init__(
        self,
        log: Log,
        unlearned: Flags | None,
        out: Path,
        settings: Settings,
        placement: Placement,
    ) -> None:
        self._log, self._unlearned, self._out = log, unlearned, out
        self._settings, self._placement, self._comm = settings, placement, placement.comm
        self._learner = Learner(log, log.split.training_ends, unlearned, settings, placement)
        self._best = NextItemModel(settings, log, "best", *placement)
        self._measured = NextItemModel(settings, log, "measured", *placement)
        self._averaged = NextItemModel(settings, log, "averaged", *placement) if settings.averaging else None
        self._is_finished = False
        self._progress = Progress()
        validation = log.split.validation.sample(MAX_VALIDATION_USERS)
        self._validation = Exam(log.events, validation, settings.repeats, self._comm)

    def start_from(self, earlier: NextItemModel) -> None:
        for model in (self._learner.model, self._best):
            model.copy_from(earlier)
        self._learner.set_lr(WARM_RATE * self._settings.lr)

    def resume(self, version: int) -> None:
        saved = _folder.read(self._out, self._best, *(self._other_models() if version > 1 else [self._learner.model]))
        self._learner.model.set_dense_state(saved.weights)
        self._learner.optimizer.load_state_dict(saved.optimizer)
        self._progress = saved.progress
        if saved.measured is not None:
            self._measured.set_dense_state(saved.measured)
            self._is_finished = True
        if self._averaged is not None and saved.averaged is not None:
            self._averaged.set_dense_state(saved.averaged)
        self._draw()

    def _other_models(self) -> list[NextItemModel]:
        return [model for model in (self._learner.model, self._measured, self._averaged) if model is not None]

    def _save(self) -> None:
        weights, optimizer = self._learner.model.dense_state(), self._learner.optimizer.state_dict()
        measured = self._measured.dense_state() if self._is_finished else None
        averaged = None if self._averaged is None else self._averaged.dense_state()
        contents = Contents(self._settings, self._log, self._progress, weights, optimizer, measured, averaged)
        _folder.write(self._out, contents, self._best, *self._other_models())
        self._draw()

    def _draw(self) -> None:
        if self._comm.rank == 0 and self._progress.curve:
            draft = self._out / "curve.svg.partial"
            draft.write_text(_curve.draw(self._progress.curve, self._progress.best.number), "utf-8")
            draft.replace(self._out / "curve.svg")

    def wants_an_epoch(self) -> bool:
        done, settings = len(self._progress.curve), self._settings
        if not done:  # A warm start may have no new events to spare.
            return len(self._validation) > 0 and len(self._learner.plan(1)) > 0
        return done < settings.epochs and done - self._progress.best.number < settings.patience

    def run_epoch(self, on_step: OnStep) -> Epoch:
        if self._is_finished:
            self._best.copy_from(self._measured)
            self._is_finished = False
        number, losses = len(self._progress.curve) + 1, self._progress.losses
        plan = self._learner.plan(number)
        while len(losses) < len(plan):
            losses.append(self._learner.step(plan[len(losses)], number, len(losses)))
            if len(losses) % max(STEPS_BETWEEN_SAVES, len(plan) // MAX_SAVES_AN_EPOCH) == 0:
                self._save()
            on_step(len(losses), len(plan))
        candidate = self._learner.model
        if self._averaged is not None:
            # The first epochs are soon outdated, so the average starts with a short memory.
            self._averaged.copy_from(candidate, keeping=min(self._settings.averaging, (number - 1) / (number + 1)))
            candidate = self._averaged
        quality = self._validation.of_model(candidate)
        self._progress = Progress([*self._progress.curve, Epoch(number, fmean(losses), *quality)])
        if self._progress.best.number == number:
            self._best.copy_from(candidate)
        self._save()
        return self._progress.curve[-1]

    def finish(self, on_step: OnStep) -> None:
        """Sets the best model aside for the test, and has a copy of it learn the events that were held out."""
        if self._is_finished:
            return
        self._measured.copy_from(self._best)
        events, unlearned = self._log.events, self._unlearned
        if unlearned is None:
            unlearned = numpy.ones(len(events.items), bool)
            unlearned[self._log.split.training_places(events)] = False
        learner = Learner(self._log, events.offsets[1:], unlearned, self._settings, self._placement)
        learner.model.copy_from(self._best)
        first = len(self._progress.curve) + 1
        passes = min(max(LAST_PASSES, LAST_STEPS // max(len(learner.plan(first)), 1)), MAX_LAST_PASSES)
        epochs = range(first, first + passes)
        steps = [(windows, epoch, step) for epoch in epochs for step, windows in enumerate(learner.plan(epoch))]
        for done, step in enumerate(steps):
            learner.set_lr(self._settings.lr * (1 - done / len(steps)))
            learner.step(*step)
            on_step(done + 1, len(steps))
        self._best.copy_from(learner.model)
        self._is_finished = True
        self._save()

    def report(self, skipped_rows: int) -> Report:
        events, split, curve = self._log.events, self._log.split, self._progress.curve
        test = Exam(events, split.test.sample(MAX_TEST_USERS), self._settings.repeats, self._comm)
        return Report(
            *test.of_model(self._measured),
            *test.of_popularity(split.training_places(events)),
            events=len(events.items),
            users=len(events.user_ids),
            tested_users=len(test),
            repeated_tests=test.repeated(),
            items=len(events.item_ids),
            best_epoch=self._progress.best.number if curve else 0,
            curve=curve,
            skipped_rows=skipped_rows,
            testable_users=len(split.test.users),
            new_events=len(events.items) if self._log.is_new is None else int(self._log.is_new.sum()),
            settings=self._settings,
            unlearned_items=int((~Ranker.of_model(self._best.eval()).has_vector()).sum()),
        )
