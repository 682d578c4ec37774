"""Settings for the options that a run was not given."""

from dataclasses import asdict
from pathlib import Path

from plait.rec._events import Events
from plait.rec._settings import Settings

# These only say when to stop.
STOPPING = ("epochs", "patience")
_MODEL_SHAPE = ("dim", "layers", "heads", "max_length")

# A small log has few steps in an epoch and few users to validate on, so both the model and its scores are noisy.
_SMALL_LOG_EVENTS, _LONG_HISTORY_EVENTS = 150_000, 25
_FOR_FEW_LONG_HISTORIES = {"lr": 0.012, "temperature": 0.1, "averaging": 0.75, "patience": 15}


def for_log(given: Settings, events: Events) -> Settings:
    is_small_and_long = _LONG_HISTORY_EVENTS * len(events.user_ids) <= len(events.items) <= _SMALL_LOG_EVENTS
    return given._or_else(**_FOR_FEW_LONG_HISTORIES) if is_small_and_long else given


def for_warm_start(given: Settings, earlier: Settings, folder: Path) -> Settings:
    """The earlier model's, but for a short run."""
    settings = given._or_else(**asdict(earlier) | {"epochs": 3, "patience": 1, "repeats": False})
    for name in _MODEL_SHAPE:
        if (theirs := getattr(earlier, name)) != (own := getattr(settings, name)):
            raise ValueError(f"{folder} was trained with {name} {theirs}, so a warm start from it cannot have {own}")
    return settings
