"""Raw results: a JSON file for each model and width. A work is replaced whole, since only one run's figures compare."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from bench.generate.sides import Side
from bench.generate.works import METRICS


@dataclass
class Entry:
    """What one side did in one work."""

    side: Side
    version: str
    shortfall: float
    peak_memory: int = 0
    samples: dict[str, list[float]] = field(default_factory=dict)

    def merit(self, metric: str) -> float:
        return METRICS[metric].merit(median(self.samples[metric]))


@dataclass
class Outcome:
    """One work, with all sides interleaved."""

    machine: str
    entries: list[Entry]
    limits: dict[str, list[float]] = field(default_factory=dict)
    plait_sizes: dict[str, int] = field(default_factory=dict)

    def best_by_engine(self, metric: str) -> dict[str, Entry]:
        return {entry.side.engine: entry for entry in sorted(self.entries, key=lambda entry: entry.merit(metric))}


def load(folder: Path, model: str, width: str) -> dict[str, Outcome]:
    path = _path(folder, model, width)
    works = json.loads(path.read_bytes()) if path.exists() else {}
    for outcome in works.values():
        outcome["entries"] = [Entry(**entry | {"side": Side(**entry["side"])}) for entry in outcome["entries"]]
    return {work: Outcome(**outcome) for work, outcome in works.items()}


def save(folder: Path, model: str, width: str, work: str, outcome: Outcome) -> None:
    works = load(folder, model, width) | {work: outcome}
    _path(folder, model, width).write_text(json.dumps(works, default=asdict, indent=1))


def _path(folder: Path, model: str, width: str) -> Path:
    return folder / f"{model}-{width}.json"
