"""Settings for the options that a run was not given."""

from dataclasses import asdict
from pathlib import Path

from plait.rec._events import Events
from plait.rec._settings import Settings

# These only say when to stop.
STOPPING = ("epochs", "patience")
_MODEL_SHAPE = ("dim", "layers", "heads", "max_length")


def for_log(given: Settings, events: Events) -> Settings:
    return given._fixed()


def for_warm_start(given: Settings, earlier: Settings, folder: Path) -> Settings:
    """The earlier model's, but for a short run."""
    settings = given._or_else(**asdict(earlier) | {"epochs": 3, "patience": 1})._fixed()
    for name in _MODEL_SHAPE:
        if (theirs := getattr(earlier, name)) != (own := getattr(settings, name)):
            raise ValueError(f"{folder} was trained with {name} {theirs}, so a warm start from it cannot have {own}")
    return settings
