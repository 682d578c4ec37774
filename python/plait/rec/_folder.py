"""The output folder: one checkpoint, with the model that suggests and all that training needs to go on.

docs/recommending.md defines it.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch

import plait
from plait import nn
from plait.comm import Communicator
from plait.nn._checkpoint import read_extra
from plait.rec._catalogue import Catalogue
from plait.rec._columns import Columns
from plait.rec._events import Events
from plait.rec._log import Log
from plait.rec._model import NextItemModel
from plait.rec._settings import Settings
from plait.tables import Storage

FORMAT = "plait-rec"
VERSION = 2

# Version 1 had no actions, attributes or warm starts, and its best model never went on to the held-out events.
_ADDED_IN_VERSION_2: dict[str, Any] = {
    "names": b"[[], [], null]",
    "catalogue": None,
    "is_new": None,
    "measured": None,
    "averaged": None,
    "reading": {"columns": {}, "day_first": None},
}


class Epoch(NamedTuple):
    """From 1, with its mean loss, and HR@10 and NDCG@10 on the validation events."""

    number: int
    loss: float
    hit_rate: float
    ndcg: float


@dataclass
class Progress:
    curve: list[Epoch] = field(default_factory=list)
    # Of each step of the epoch under way.
    losses: list[float] = field(default_factory=list)

    @property
    def best(self) -> Epoch:
        return max(self.curve, key=lambda epoch: epoch.ndcg)


@dataclass
class Contents:
    settings: Settings
    log: Log
    progress: Progress
    # Of the model that is still learning.
    weights: dict[str, Any]
    optimizer: dict[str, Any]
    # Once the best model has gone on to learn the held-out events: the dense weights that it had before.
    measured: dict[str, Any] | None
    averaged: dict[str, Any] | None = None
    version: int = VERSION


def _holder(best: NextItemModel, others: tuple[NextItemModel, ...]) -> torch.nn.Module:
    """The others' dense weights are in the extra, so that suggesting needs no model but the best."""
    tables = torch.nn.ModuleList(module for model in others for module in model.table_modules)
    return torch.nn.ModuleDict({"best": best, "others": tables})


def write(folder: Path, contents: Contents, best: NextItemModel, *others: NextItemModel) -> None:
    events, catalogue = contents.log.events, contents.log.catalogue
    extra = {
        "format": FORMAT,
        "version": VERSION,
        "settings": asdict(contents.settings),
        "ids": json.dumps([events.user_ids, events.item_ids]).encode(),
        "names": json.dumps([events.action_names, events.predicted, catalogue and catalogue.attributes]).encode(),
        "events": {name: getattr(events, name) for name in ("offsets", "items", "seconds", "actions")},
        "catalogue": catalogue and {"offsets": catalogue.offsets, "numbers": catalogue.numbers},
        "reading": {"columns": asdict(events.columns), "day_first": events.day_first},
        "is_new": contents.log.is_new,
        "curve": contents.progress.curve,
        "losses": numpy.array(contents.progress.losses),
        "weights": contents.weights,
        "optimizer": contents.optimizer,
        "measured": contents.measured,
        "averaged": contents.averaged,
    }
    nn.save(folder, _holder(best, others), extra)


def _contents(folder: Path, extra: Any) -> Contents:
    if not isinstance(extra, dict) or extra.get("format") != FORMAT:
        raise plait.CheckpointError(f"{folder} holds a checkpoint, but not one of `plait rec train`")
    if extra["version"] > VERSION:
        raise plait.CheckpointError(
            f"{folder} is from a newer release: its format is version {extra['version']}, above {VERSION}"
        )
    extra = _ADDED_IN_VERSION_2 | extra
    action_names, predicted, attributes = json.loads(extra["names"])
    user_ids, item_ids = json.loads(extra["ids"])
    events = Events(user_ids, item_ids, **extra["events"], action_names=action_names, predicted=predicted)
    events.columns, events.day_first = Columns(**extra["reading"]["columns"]), extra["reading"]["day_first"]
    catalogue = extra["catalogue"] and Catalogue([(name, value) for name, value in attributes], **extra["catalogue"])
    progress = Progress([Epoch(*epoch) for epoch in extra["curve"]], extra["losses"].tolist())
    log, settings = Log(events, catalogue, extra["is_new"]), Settings(**extra["settings"])
    return Contents(
        settings,
        log,
        progress,
        extra["weights"],
        extra["optimizer"],
        extra["measured"],
        extra["averaged"],
        extra["version"],
    )


def peek(folder: Path) -> Contents:
    """Without the tables."""
    return _contents(folder, read_extra(folder))


def read(folder: Path, best: NextItemModel, *others: NextItemModel) -> Contents:
    return _contents(folder, nn.load(folder, _holder(best, others)))


def read_best(folder: Path, storage: Storage | None, comm: Communicator | None) -> tuple[NextItemModel, Contents]:
    """The model that suggests, and no other's rows."""
    place = folder.resolve() if folder.is_symlink() else folder  # A link may move on to another model meanwhile.
    outline = peek(place)
    with torch.random.fork_rng([]):
        model = NextItemModel(outline.settings, outline.log, "best", storage, comm).eval().requires_grad_(False)
    del outline
    contents = read(place, model)
    if not contents.progress.curve and contents.measured is None:
        raise plait.CheckpointError(f"{folder} has no model yet: its first epoch has not finished")
    return model, contents
