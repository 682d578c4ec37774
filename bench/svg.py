"""What the docs' charts share."""

from collections.abc import Iterable
from html import escape

BOLD = 'font-weight="bold"'


def colour(side: str) -> str:
    return "#1f6fd0" if side.startswith("Plait") else "#6e7781" if side.startswith("llama.cpp") else "#d9822b"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style and " " + style}>{escape(words, quote=False)}</text>'


def bar(x: float, y: float, width: float, fill: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="16" fill="{fill}"/>'


def picture(width: int, height: int, shapes: Iterable[str]) -> str:
    size, font = f'width="{width}" height="{height}"', 'font-family="Helvetica, Arial, sans-serif" font-size="14"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {height}" {font} fill="#1f2328">'
    return "\n".join([opening, f'<rect {size} rx="8" fill="#f6f8fa"/>', *shapes, "</svg>\n"])
