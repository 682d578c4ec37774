"""A shop's daily work, at a usual size and at ten times it: suggestions for all users, and one over HTTP."""

import http.client
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy
import torch

from bench.markdown import table
from plait import _native, rec
from plait.rec import _folder
from plait.rec._events import Events
from plait.rec._log import Log
from plait.rec._model import NextItemModel
from plait.rec._ranking import nothing_excluded, states_at_once

EVENTS_A_USER = 10
REQUESTS = 3000
# Prints a command's peak memory in kB.
_MEASURED = (
    "import resource, subprocess, sys; subprocess.check_call(sys.argv[1:]); print(resource.getrusage(-1).ru_maxrss)"
)
_PLAIT = [sys.executable, "-m", "plait", "rec"]


def random_folder(folder: Path, users: int, items: int) -> None:
    """The default model with random weights, which take as long to score as learned ones."""
    random, settings, count = numpy.random.default_rng(0), rec.Settings(), users * EVENTS_A_USER
    events = Events(
        [f"user{number:08}" for number in range(users)],
        [f"item{number}" for number in range(items)],
        numpy.arange(users + 1) * EVENTS_A_USER,
        random.integers(items, size=count),
        numpy.sort(random.integers(10**7, size=(users, EVENTS_A_USER))).ravel(),
    )
    model = NextItemModel(settings, Log(events), "best", None, None)
    model.table.assign(torch.arange(items), torch.randn(items, settings.dim))
    _folder.write(folder, _folder.Contents(settings, Log(events), _folder.Progress(), {}, {}, {}), model)


def share_of_peak(folder: Path) -> float:
    """Of scoring and top-k alone, in turns with the probe of peak arithmetic."""
    recommender, shares = rec.Recommender(folder), []
    events, ranker = recommender._events, recommender._ranker
    ranker.top(torch.ones(1, recommender.settings.dim), nothing_excluded(1), 1)
    offsets = events.offsets[: states_at_once(10) // 8 + 1]
    states = recommender._model.last_states(events, offsets[:-1], offsets[1:])
    for _ in range(7):
        started = time.perf_counter()
        ranker.top(states, events.seen(offsets[:-1], offsets[1:]), 10)
        rate = 2 * states.numel() * len(events.item_ids) / (time.perf_counter() - started)
        shares.append(rate / _native.measure_peak_rate("f32"))
    return median(shares)


def all_users(users: int, items: int) -> list[str]:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        random_folder(folder, users, items)
        command = [*_PLAIT, "suggest", str(folder), "--all", "--output", f"{scratch}/all.csv"]
        started = time.perf_counter()
        peak = int(subprocess.check_output([sys.executable, "-c", _MEASURED, *command]))
        seconds = time.perf_counter() - started
        return [f"{users:,}", f"{items:,}", f"{seconds:.0f}", f"{peak / 1e3:,.0f}", f"{share_of_peak(folder):.0%}"]


def _latencies(port: int, bodies: list[dict[str, object]]) -> Iterator[float]:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    for body in bodies:
        started = time.perf_counter()
        connection.request("POST", "/v1/suggest", json.dumps(body).encode())
        answer = connection.getresponse().read()
        yield time.perf_counter() - started
        assert len(json.loads(answer)["suggestions"]) == 10


def over_http(items: int) -> list[str]:
    """One request after another, each for a user whose history is not cached yet."""
    with TemporaryDirectory() as scratch:
        random_folder(Path(scratch), REQUESTS, items)
        with subprocess.Popen([*_PLAIT, "serve", scratch, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
            try:
                assert server.stderr is not None
                port = int(re.findall(r"\d+$", server.stderr.readline())[0])
                count = REQUESTS if items <= 100_000 else REQUESTS // 3
                times = [*_latencies(port, [{"user": f"user{number:08}"} for number in range(count)])]
            finally:
                server.kill()
    read = 4 * rec.Settings().dim * items / median(_native.measure_read_bandwidth() for _ in range(3))
    figures = (read, *numpy.quantile(times, [0.5, 0.99]), 3 * read + 0.002)
    return [f"{items:,}", *(f"{1e3 * seconds:.1f}" for seconds in figures)]


def all_users_table() -> str:
    header = ["Users", "Items", "Seconds", "Peak MB", "Scoring, as a share of peak arithmetic"]
    return table(header, (all_users(users, 100_000) for users in (100_000, 1_000_000)))


def http_table() -> str:
    header = ["Items", "One read of their vectors, ms", "Median, ms", "99th percentile, ms", "Target, ms"]
    return table(header, map(over_http, (100_000, 1_000_000)))


if __name__ == "__main__":
    print(all_users_table(), http_table(), sep="\n\n")
