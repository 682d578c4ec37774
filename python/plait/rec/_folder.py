"""The output folder: one checkpoint, with the best model so far and all that training needs to go on.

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
from plait.nn._checkpoint import read_extra
from plait.rec._events import Events
from plait.rec._model import NextItemModel
from plait.rec._settings import Settings

FORMAT = "plait-rec"
VERSION = 1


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
    events: Events
    progress: Progress
    # Of the model that is still learning.
    weights: dict[str, Any]
    optimizer: dict[str, Any]


def _holder(best: NextItemModel, learning: NextItemModel | None) -> torch.nn.Module:
    """Suggesting loads only the best model's table."""
    return torch.nn.ModuleDict({"best": best} | ({"learning": learning.items} if learning else {}))


def write(folder: Path, contents: Contents, best: NextItemModel, learning: NextItemModel) -> None:
    events = contents.events
    extra = {
        "format": FORMAT,
        "version": VERSION,
        "settings": asdict(contents.settings),
        "ids": json.dumps([events.user_ids, events.item_ids]).encode(),
        "events": {"offsets": events.offsets, "items": events.items, "seconds": events.seconds},
        "curve": contents.progress.curve,
        "losses": numpy.array(contents.progress.losses),
        "weights": contents.weights,
        "optimizer": contents.optimizer,
    }
    nn.save(folder, _holder(best, learning), extra)


def _contents(folder: Path, extra: Any) -> Contents:
    if not isinstance(extra, dict) or extra.get("format") != FORMAT:
        raise plait.CheckpointError(f"{folder} holds a checkpoint, but not one of `plait rec train`")
    if extra["version"] > VERSION:
        raise plait.CheckpointError(
            f"{folder} is from a newer release: its format is version {extra['version']}, above {VERSION}"
        )
    user_ids, item_ids = json.loads(extra["ids"])
    progress = Progress([Epoch(*epoch) for epoch in extra["curve"]], extra["losses"].tolist())
    events = Events(user_ids, item_ids, **extra["events"])
    return Contents(Settings(**extra["settings"]), events, progress, extra["weights"], extra["optimizer"])


def peek(folder: Path) -> Contents:
    """Without the tables."""
    return _contents(folder, read_extra(folder))


def read(folder: Path, best: NextItemModel, learning: NextItemModel | None = None) -> Contents:
    return _contents(folder, nn.load(folder, _holder(best, learning)))
