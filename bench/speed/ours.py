"""Plait on the works. Run it in a fresh process, so that its peak memory is its own."""

import time
from pathlib import Path
from statistics import median
from typing import Any

import plait
from bench.families.ours import peak_memory, random_ids
from bench.speed import works
from plait import _native


def share_of(work: str) -> str:
    """The name of a decoding rate's share of the read bandwidth."""
    return f"{work}: share of bandwidth"


def measure(model: Path) -> works.Figures:
    generator = plait.Generator(model)
    _rates(generator, 8)
    short, long = works.CONTEXTS
    figures = _in_context(generator, short)
    figures[works.MEMORY] = peak_memory() / 1e6
    empty = [_in_context(generator, 1, model.stat().st_size) for _ in range(3)]
    for name in (str, share_of):
        figures[name(works.EMPTY)] = median(each[name(works.decode_at(1))] for each in empty)
    figures[works.BATCH] = _rates(generator, works.STREAM_PROMPT, works.STREAMS)[1]
    return figures | _in_context(generator, long, model.stat().st_size)


def measure_with_int8_cache(model: Path) -> works.Figures:
    generator = plait.Generator(model, kv_dtype="int8")
    _rates(generator, 8)
    return _in_context(generator, works.CONTEXTS[-1], model.stat().st_size)


def _in_context(generator: plait.Generator, tokens: int, file_bytes: int = 0) -> works.Figures:
    """With the file's size, the bandwidth is measured straight afterwards, since a shared machine's keeps changing."""
    prefill, decode = _rates(generator, tokens)
    figures = {works.prefill(tokens): prefill, works.decode_at(tokens): decode}
    if file_bytes:
        read = file_bytes + (tokens + works.DECODED / 2) * generator.info.kv_bytes_per_token
        figures[share_of(works.decode_at(tokens))] = decode * read / _native.measure_read_bandwidth()
    return figures


def _rates(generator: plait.Generator, prompt: int, streams: int = 1) -> tuple[float, float]:
    """Of prefill and of decoding. Decoding is timed from when every stream has its first token."""
    start = time.perf_counter()
    options: Any = {"max_new_tokens": 1 + works.DECODED, "eos_token_id": [], "do_sample": False}
    requests = [generator.submit(random_ids(prompt), **options) for _ in range(streams)]
    chunks = [iter(request) for request in requests]
    # The last stream starts last. By then, those that were admitted a step earlier have two tokens waiting.
    early = sum(len(next(each).tokens) for each in reversed(chunks))
    first = time.perf_counter()
    for request in requests:
        request.result()
    decoded = streams * (1 + works.DECODED) - early
    return streams * prompt / (first - start), decoded / (time.perf_counter() - first)
