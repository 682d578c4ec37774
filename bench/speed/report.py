"""A run's results as the docs' tables and charts."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import median
from typing import Any, TypedDict

from bench import markdown, svg
from bench.paths import ROOT
from bench.speed import works
from bench.speed.ours import share_of
from bench.worker import BenchError

RESULTS = Path(__file__).with_name("results.json")
INT8_CACHE = "Plait, int8 cache"

Run = Mapping[str, Any]
Medians = dict[str, dict[str, float]]  # By engine, and then by work.


class Side(TypedDict):
    """One setting of an engine, and each work's figure in each round."""

    name: str
    figures: dict[str, list[float]]


def is_peer(name: str) -> bool:
    return not name.startswith("Plait")


def tables(run: Run) -> dict[str, str]:
    """By the title of each one's first column."""
    by_file = {kind: _medians(sides) for kind, sides in run["files"].items()}
    headed = [
        *(_rates(kind, engines) for kind, engines in by_file.items()),
        _long_contexts(by_file),
        _drafts(run["drafting"]),
    ]
    return {header[0]: markdown.table(header, rows) for header, rows in headed}


def published() -> dict[Path, str]:
    """The docs' files, as the stored results have them."""
    run, page = json.loads(RESULTS.read_text()), ROOT / "docs/performance.md"
    text = page.read_text()
    for title, table in tables(run).items():
        text, found = re.subn(rf"^\| {re.escape(title)} \|.*\n(\|.*\n)+", table + "\n", text, flags=re.MULTILINE)
        if found != 1:
            raise BenchError(f"{page} must have one table whose first column is {title!r}")
    by_file = {kind: _medians(sides) for kind, sides in run["files"].items()}
    return {page: text, ROOT / "docs/speed.svg": _speed_chart(by_file), ROOT / "docs/drafts.svg": _draft_chart(run)}


def _medians(sides: list[Side]) -> Medians:
    """For each work, those of an engine's best setting."""
    engines: Medians = {}
    for side in sides:
        own = engines.setdefault(side["name"], {})
        for work, figures in side["figures"].items():
            better = min if work == works.MEMORY else max
            own[work] = better(median(figures), own.get(work, median(figures)))
    return engines


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _ratio(ours: float, theirs: float | None) -> str:
    return "" if theirs is None else f"{ours / theirs:.2f}x" if ours >= theirs else f"**{ours / theirs:.2f}x**"


def _rates(kind: str, engines: Medians) -> tuple[list[str], list[list[str]]]:
    ours, peers = engines["Plait"], {name: own for name, own in engines.items() if is_peer(name)}
    rows = [
        [
            work,
            *(_number(own.get(work)) for own in (ours, *peers.values())),
            *("" if work == works.MEMORY else _ratio(ours[work], own.get(work)) for own in peers.values()),
        ]
        for work in (*works.RATES, works.MEMORY)
    ]
    return [f"{kind}, tokens/s", "Plait", *peers, *(f"Beside {name}" for name in peers)], rows


def _long_contexts(by_file: dict[str, Medians]) -> tuple[list[str], list[list[str]]]:
    long = works.CONTEXTS[-1]
    rows = []
    for kind, engines in by_file.items():
        for label, name, work in (
            ("empty", "Plait", works.EMPTY),
            (f"{long:,} tokens in 16 bits", "Plait", works.decode_at(long)),
            (f"{long:,} tokens in int8", INT8_CACHE, works.decode_at(long)),
        ):
            rows.append([f"{kind}, {label}", _number(engines[name][work]), f"{engines[name][share_of(work)]:.0%}"])
    return ["Weights and cache", "Decode, tokens/s", "Share of read bandwidth"], rows


def _draft_rates(prompts: list[dict[str, float]]) -> tuple[float, float]:
    """Without the draft and with it, over all the prompts."""
    plain, drafted = (len(prompts) / sum(1 / each[side] for each in prompts) for side in ("plain", "drafted"))
    return plain, drafted


def _drafts(drafting: Run) -> tuple[list[str], list[list[str]]]:
    rows = []
    for kind, texts in drafting.items():
        for text, prompts in texts.items():
            plain, drafted = _draft_rates(prompts)
            guessed, accepted = (sum(each[count] for each in prompts) for count in ("guessed", "accepted"))
            right = f"{accepted / guessed:.0%}" if guessed else ""
            rows.append(
                [
                    f"{kind}, {text.lower()}",
                    _number(plain),
                    _number(drafted),
                    _ratio(drafted, plain),
                    str(guessed),
                    right,
                ]
            )
    return ["Weights and text", "Alone, tokens/s", "With the draft", "Ratio", "Guesses verified", "Accepted"], rows


def _speed_chart(by_file: dict[str, Medians]) -> str:
    panels = {
        f"{kind}, tokens a second": {
            work: {name: own[work] for name, own in engines.items() if work in own and name != INT8_CACHE}
            for work in works.RATES
        }
        for kind, engines in by_file.items()
    }
    return _bar_chart(panels)


def _draft_chart(run: Run) -> str:
    sides = ("Plait alone", "Plait with a draft")
    panels = {
        f"{kind}, tokens a second": {
            text: dict(zip(sides, _draft_rates(each), strict=True)) for text, each in texts.items()
        }
        for kind, texts in run["drafting"].items()
    }
    return _bar_chart(panels, {"Plait alone": "#9cc3f0"})


def _bar_chart(panels: dict[str, dict[str, dict[str, float]]], colours: Mapping[str, str] | None = None) -> str:
    """Panels side by side, each with a group of bars for each work. A panel's bars share one scale."""
    groups = next(iter(panels.values()))
    fills = {name: (colours or {}).get(name, svg.colour(name)) for bars in groups.values() for name in bars}
    group_height = 18 * len(fills) + 12

    def shapes() -> Iterator[str]:
        for column, (name, fill) in enumerate(fills.items()):
            yield svg.bar(160 + 160 * column, 14, 16, fill)
            yield svg.text(182 + 160 * column, 27, name)
        for row, work in enumerate(groups):
            yield svg.text(16, 72 + (row + 0.5) * group_height, work)
        for column, (title, panel) in enumerate(panels.items()):
            left, longest = 160 + 330 * column, max(max(bars.values()) for bars in panel.values())
            yield svg.text(left, 60, title, svg.BOLD)
            for row, bars in enumerate(panel.values()):
                for line, (name, value) in enumerate(bars.items()):
                    top, width = 72 + row * group_height + 18 * line, 270 * value / longest
                    yield svg.bar(left, top, width, fills[name])
                    yield svg.text(left + width + 6, top + 13, _number(value), 'font-size="12"')

    return svg.picture(160 + 330 * len(panels), 76 + len(groups) * group_height, shapes())
