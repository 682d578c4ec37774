"""Times Plait's tables beside PyTorch, FBGEMM, RocksDB and the machine's limit, and measures their memory."""

import argparse
import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch

from bench import cpu
from bench.markdown import figure, table, verdict
from bench.paths import HOME, ROOT
from bench.tables import increments, speed
from bench.tables.workload import ROW_BYTES
from bench.worker import BenchError

Rows = Iterator[list[str]]
MB = 10**6


def compare(work: str, rates: speed.Rates, ours: str, other: str, target: float | None = None) -> list[str]:
    ratio = median(rates[ours]) / median(rates[other])
    outcome = verdict(f"{target:g}x", ratio >= target) if target else ""
    return [work, figure(rates[ours]), f"{figure(rates[other])}; {other}", f"{ratio:.2f}x", outcome]


def output_of(*command: object) -> str:
    run = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if run.returncode != 0:
        raise BenchError(run.stderr.strip())
    return run.stdout


def step(options: argparse.Namespace, folder: Path) -> Rows:
    rates = speed.steps(options.rows, options.repeats)
    yield compare("Training step, M ids/s", rates, "Plait", "nn.EmbeddingBag", 10)
    yield compare("Training step, M ids/s", rates, "Plait", "FBGEMM", 5)


def lookup(options: argparse.Namespace, folder: Path) -> Rows:
    rates = speed.lookups(options.rows, options.repeats)
    yield compare("Pooled lookup, M ids/s", rates, "Plait", "gather of random rows", 0.5)
    yield compare("Pooled lookup, M ids/s", rates, "Plait", "gather of the same rows")


def tiers(options: argparse.Namespace, folder: Path) -> Rows:
    rates = speed.tiers(options.rows, options.repeats, folder)
    yield compare("Step with a tenth in memory, warm, M ids/s", rates, "a tenth, warm", "all in memory", 0.25)
    yield compare("The same, cold", rates, "a tenth, cold", "all in memory")


def disk(options: argparse.Namespace, folder: Path) -> Rows:
    program = ROOT / "build/dev/bench/beside_rocksdb"
    rates: dict[str, speed.Rates] = defaultdict(lambda: defaultdict(list))
    for line in output_of(program, folder, options.rows // 4, torch.get_num_threads(), options.repeats).splitlines():
        state, side, rate = line.split("\t")
        rates[state][side].append(float(rate) / 1e3)
    for state, sides in rates.items():
        for peer in [*sides][1:]:
            yield compare(f"Reads from disk, {state}, k rows/s", sides, "Plait", peer, 3)


def footprint(folder: Path, rows: int, budget: int, policy: str = "none", steps: int = 0) -> Any:
    return json.loads(output_of(sys.executable, "-m", "bench.tables.footprint", rows, budget, folder, policy, steps))


def memory(options: argparse.Namespace, folder: Path) -> Rows:
    for place, budget, target in (("in memory", 0, 40), ("on disk", 32 * MB, 24)):
        for policy in ("none", "LRU"):
            extra = footprint(folder, options.rows, budget, policy)["bytes_a_row"]
            work = f"Bytes beyond a row {place}; eviction: {policy}"
            yield [work, f"{extra:.1f}", "", "", verdict(str(target), extra <= target)]


def scale(options: argparse.Namespace, folder: Path) -> Rows:
    budget = options.rows // 4 * ROW_BYTES // 10
    for rows in (options.rows // 4, options.rows // 4 * 10):
        run = footprint(folder, rows, budget, steps=100)
        allowed = budget + run["index"] + 200 * MB
        yield [
            f"{rows:,} rows, {rows * ROW_BYTES / budget:.0f} times a budget of {budget / MB:.0f} MB",
            f"step {run['step'] * 1e3:.0f} ms; full save {run['save']:.1f} s; file {run['disk'] / MB:,.0f} MB",
            f"peak memory {run['peak'] / MB:.0f} MB",
            "",
            verdict(f"{allowed / MB:.0f} MB", run["peak"] <= allowed),
        ]


def saves(options: argparse.Namespace, folder: Path) -> Rows:
    def tenfold(what: str, usual: int, make: Callable[[Path, int], increments.Chain]) -> list[str]:
        with TemporaryDirectory(dir=folder) as own:
            chains = {f"{size:,} {what}": make(Path(own, str(size)), size) for size in (10 * usual, usual)}
            times = increments.race(chains, 3 * options.repeats)
        larger, smaller = chains
        return compare(f"Saving {increments.CHANGED_ROWS:,} changed rows, ms; {larger}", times, larger, smaller)

    yield tenfold("rows", options.rows // 10, increments.Chain)
    yield tenfold("rows, a tenth in memory", options.rows // 10, partial(increments.Chain, on_disk=True))
    yield tenfold("earlier saves", 100, lambda place, length: increments.Chain(place, 40_000, increments=length))


WORKS = {work.__name__: work for work in (step, lookup, tiers, disk, memory, scale, saves)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench tables", description=__doc__)
    parser.add_argument("--works", nargs="+", choices=[*WORKS], default=[*WORKS], help="default: all")
    parser.add_argument("--rows", type=int, default=4_000_000, help="default: %(default)s, which needs 10 GB of memory")
    parser.add_argument("--repeats", type=int, default=7, help="turns of each side (default: %(default)s)")
    parser.add_argument("--folder", type=Path, default=HOME, help="where the disk tiers go (default: build/bench)")
    options = parser.parse_args()
    if options.rows < 2_000_000 or options.repeats < 1:
        parser.error("--rows must be at least 2000000, and --repeats at least 1")
    rows = []
    for name in options.works:
        with TemporaryDirectory(dir=options.folder) as folder:
            for row in WORKS[name](options, Path(folder)):
                print(*row, sep=" | ", file=sys.stderr, flush=True)
                rows.append(row)
    print(table(["Work", "Plait", "Beside", "Ratio", "Target"], rows))
    print(f"\n{cpu.name()}; threads: {torch.get_num_threads()}; PyTorch {torch.__version__}")


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"scripts/bench: {error}")
