"""Results as one SVG: a panel of bars for each model and main work."""

from collections.abc import Iterator
from html import escape

from bench.generate.models import MODELS
from bench.generate.report import Results
from bench.generate.sides import ENGINES, PLAIT
from bench.generate.works import METRICS

CHARTED = ("decode", "prefill", "requests")
COLOURS = dict(zip(ENGINES, ("#1565c0", "#e69f00", "#4daf8d", "#cc79a7", "#999999"), strict=True))
MARGIN, PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, BAR_HEIGHT, GROUP_GAP = 16, 290, 36, 195, 14, 10

Groups = dict[str, dict[str, float]]  # Rates by width, then by engine.


def svg(results: Results) -> str:
    shapes = list(_legend())
    top = 2 * MARGIN + 30
    for model in dict.fromkeys(model for model, _ in results):
        shapes.append(_text(MARGIN, top, MODELS[model], size=15, bold=True))
        panels = {metric: _groups(results, model, metric) for metric in CHARTED}
        for column, (metric, groups) in enumerate(panels.items()):
            shapes += _panel(MARGIN + column * PANEL_WIDTH, top + 22, METRICS[metric].title, groups)
        top += 56 + max(sum(map(_height, groups.values())) for groups in panels.values())
    size = f'width="{2 * MARGIN + len(CHARTED) * PANEL_WIDTH}" height="{top - MARGIN}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" fill="#222">'
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"])


def _groups(results: Results, model: str, metric: str) -> Groups:
    return {
        width: {engine: entry.merit(metric) for engine, entry in outcome.best_by_engine(metric).items()}
        for (name, width), works in results.items()
        if name == model and (outcome := works.get(METRICS[metric].work))
    }


def _legend() -> Iterator[str]:
    yield _text(MARGIN, MARGIN + 11, "Tokens a second; more is better")
    left = MARGIN + PANEL_WIDTH
    for engine, name in ENGINES.items():
        yield _bar(left, MARGIN, 12, engine)
        yield _text(left + 17, MARGIN + 11, name)
        left += 38 + 7 * len(name)


def _panel(left: int, top: int, title: str, groups: Groups) -> Iterator[str]:
    yield _text(left, top, title, bold=True)
    top += GROUP_GAP
    fastest = max((rate for rates in groups.values() for rate in rates.values()), default=1)
    for width, rates in groups.items():
        yield _text(left, top + 10, width)
        for row, engine in enumerate(filter(rates.__contains__, ENGINES)):
            rate, y = rates[engine], top + row * BAR_HEIGHT
            length = round(BAR_WIDTH * rate / fastest)
            label = f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"
            yield _bar(left + LABEL_WIDTH, y, length, engine)
            yield _text(left + LABEL_WIDTH + length + 4, y + 10, label, size=11, bold=engine == PLAIT)
        top += _height(rates)


def _height(rates: dict[str, float]) -> int:
    return len(rates) * BAR_HEIGHT + GROUP_GAP


def _bar(x: int, y: int, length: int, engine: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length}" height="{BAR_HEIGHT - 2}" fill="{COLOURS[engine]}"/>'


def _text(x: int, y: int, text: str, size: int = 12, bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x}" y="{y}" font-size="{size}"{weight}>{escape(text)}</text>'
