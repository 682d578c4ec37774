"""Writing a model's text so that no terminal obeys it and no reader of lines splits it."""

import json

# C0 and C1 controls and Unicode's line and paragraph separators, but not the tab or the newline.
_CODES = [*range(0x09), *range(0x0B, 0x20), *range(0x7F, 0xA0), 0x2028, 0x2029]
_CONTROLS = {code: f"\\u{code:04x}" for code in _CODES} | {ord("\r"): "\\r"}
_ONE_LINE = _CONTROLS | {ord("\n"): "\\n", ord("\\"): "\\\\"}


def printable(text: str) -> str:
    """`text` with its lines kept and its control codes spelled out."""
    return text.translate(_CONTROLS)


def one_line(text: str) -> str:
    """`text` on one line. Backslashes are doubled, so the escapes can be undone."""
    return text.translate(_ONE_LINE)


def json_line(value: object) -> str:
    """`value` as one line of JSON, which by itself would let some control codes through."""
    return printable(json.dumps(value, ensure_ascii=False))
