"""The learning curve, as an SVG picture."""

from collections.abc import Sequence

from plait.rec._folder import Epoch

WIDTH, HEIGHT, LEFT, TOP = 560, 170, 60, 34
PANEL = HEIGHT + 70


def _panel(title: str, lines: dict[str, list[float]], best: int, lowest: float) -> str:
    epochs = len(next(iter(lines.values())))
    span = max(map(max, lines.values())) - lowest or 1

    def x(epoch: float) -> float:
        return round(LEFT + WIDTH * (epoch - 1) / max(epochs - 1, 1), 1)

    def y(value: float) -> float:
        return round(TOP + HEIGHT * (1 - (value - lowest) / span), 1)

    parts = [f'<text x="{LEFT}" y="{TOP - 14}" font-weight="bold">{title}</text>']
    for value in (lowest + span * quarter / 4 for quarter in range(5)):
        parts.append(f'<path d="M{LEFT} {y(value)}h{WIDTH}" stroke="#ddd"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y(value) + 4}" text-anchor="end">{value:.3f}</text>')
    for epoch in sorted({1 + (epochs - 1) * fifth // 5 for fifth in range(6)}):
        parts.append(f'<text x="{x(epoch)}" y="{TOP + HEIGHT + 18}" text-anchor="middle">{epoch}</text>')
    for colour, (name, values) in zip(["#1f6fb2", "#c8571b"], lines.items(), strict=False):
        points = " ".join(f"{x(epoch)},{y(value)}" for epoch, value in enumerate(values, 1))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<circle cx="{x(best)}" cy="{y(values[best - 1])}" r="4" fill="{colour}"/>')
        parts.append(f'<text x="{LEFT + WIDTH + 8}" y="{y(values[-1]) + 4}" fill="{colour}">{name}</text>')
    return "\n".join(parts)


def draw(curve: Sequence[Epoch], best: int) -> str:
    losses = [epoch.loss for epoch in curve]
    quality = {"HR@10": [epoch.hit_rate for epoch in curve], "NDCG@10": [epoch.ndcg for epoch in curve]}
    return f"""<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {LEFT + WIDTH + 80} {2 * PANEL}" \
font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
{_panel(f"Validation, by epoch; the model kept is epoch {best}'s", quality, best, 0)}
<g transform="translate(0 {PANEL})">
{_panel("Training loss, by epoch", {"loss": losses}, best, min(losses))}
</g>
</svg>
"""
