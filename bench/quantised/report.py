"""A run's results as the docs' table and chart."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from statistics import median
from typing import Any

from bench import markdown, svg
from bench.paths import ROOT

RESULTS = Path(__file__).with_name("results.json")

Results = Mapping[str, Mapping[str, Any]]

# Each figure's title, and how it is written.
_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "bytes": ("MB", lambda size: f"{size / 1e6:,.0f}"),
    "kl_divergence": ("KL divergence", "{:#.3g}".format),
    "perplexity_rise": ("Rise in perplexity", "{:.1%}".format),
    "decode": ("Decode, tokens/s", "{:.1f}".format),
    "prefill of 256": ("Prefill, tokens/s", "{:.0f}".format),
    "launch": ("Seconds to the first token", "{:.2f}".format),
}
_KL_TICKS = (0.001, 0.003, 0.01, 0.03, 0.1)


def table(results: Results) -> str:
    rows = [
        [name, *(write(_value(own, key)) if key in own else "" for key, (_, write) in _COLUMNS.items())]
        for name, own in results.items()
    ]
    return markdown.table(["Weights", *(title for title, _ in _COLUMNS.values())], rows)


def published() -> dict[Path, str]:
    """The docs' files, as the stored results have them."""
    results, page = json.loads(RESULTS.read_text())["sides"], ROOT / "docs/performance.md"
    return {
        page: re.sub(r"^\| Weights \| MB .*\n(\|.*\n)+", table(results) + "\n", page.read_text(), count=1, flags=re.M),
        ROOT / "docs/divergence.svg": svg.picture(920, 440, _scatters(results)),
    }


def _value(own: Mapping[str, Any], key: str) -> float:
    return float(median(own[key]) if isinstance(own[key], list) else own[key])


def _scatters(results: Results) -> Iterator[str]:
    yield svg.text(16, 26, "KL divergence from bf16; lower is better", 'font-weight="bold"')
    for left, name in ((660, "Plait"), (750, "llama.cpp")):
        yield svg.text(left, 26, f"● {name}", f'fill="{svg.colour(name)}"')
    for tick in _KL_TICKS:
        yield svg.text(54, _height(tick) + 4, f"{tick:g}", 'text-anchor="end" font-size="12"')
    yield from _scatter(results, "bytes", 64, range(500_000_000, 2_000_000_001, 500_000_000))
    fastest = max(_value(own, "decode") for own in results.values())
    yield from _scatter(results, "decode", 500, range(0, 10 * math.ceil(fastest / 10 + 0.5) + 1, 10))


def _scatter(results: Results, key: str, left: int, ticks: range) -> Iterator[str]:
    title, write = _COLUMNS[key]

    def place(value: float) -> float:
        return left + 390 * (value - ticks[0]) / (ticks[-1] - ticks[0])

    for tick in _KL_TICKS:
        yield f'<path d="M{left} {_height(tick):.0f}h390" stroke="#d0d7de"/>'
    for tick in ticks:
        yield svg.text(place(tick), 408, write(tick).removesuffix(".0"), 'text-anchor="middle" font-size="12"')
    yield svg.text(left + 195, 428, title, 'text-anchor="middle"')
    labels: list[tuple[float, float]] = []
    for name, own in sorted(results.items(), key=lambda item: -item[1]["kl_divergence"]):
        x, y = place(_value(own, key)), _height(own["kl_divergence"])
        yield f'<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="{svg.colour(name)}"/>'
        # The two sides' labels point away from each other, and each goes below any that it would cover.
        anchor, shift = ("start", 1) if name.startswith("Plait") else ("end", -1)
        middle = x + 40 * shift
        line = max([y, *(other_y + 12 for other_x, other_y in labels if abs(other_x - middle) < 50)])
        labels.append((middle, line))
        style = f'font-size="11" text-anchor="{anchor}" fill="{svg.colour(name)}"'
        yield svg.text(x + 8 * shift, line + 4, name.split(" ", 1)[1], style)


def _height(divergence: float) -> float:
    return 390 - 165 * math.log10(divergence / _KL_TICKS[0])
