"""Amounts of memory as people write them."""

import re

_SIZE = re.compile(r"\s*(\d{1,19}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: int | str, name: str) -> int:
    """Bytes in `size`, where "2GiB" counts in 1024s and "2GB" in 1000s. `name` is the argument, for errors."""
    match = _SIZE.fullmatch(str(size))
    if match:
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        count = int(float(number) * (1024 if binary else 1000) ** power)
        if count < 2**63:
            return count
    raise ValueError(f"{name} must be a number of bytes or a size such as '2GiB', got {size!r}")


def format_size(count: int) -> str:
    """`count` bytes in the largest binary unit that fits."""
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"
