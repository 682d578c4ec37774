"""What every engine is timed on. Each figure is in tokens a second, but for the memory."""

CONTEXTS = (512, 3000)
DECODED = 32
STREAMS = 16
STREAM_PROMPT = 8

EMPTY = "Decode"
BATCH = f"Decode, {STREAMS} streams"
MEMORY = "Peak memory, MB"

Figures = dict[str, float]


def prefill(tokens: int) -> str:
    return f"Prefill of {tokens:,}"


def decode_at(tokens: int) -> str:
    return f"Decode at {tokens:,}"


RATES = [*map(prefill, CONTEXTS), EMPTY, *map(decode_at, CONTEXTS), BATCH]
