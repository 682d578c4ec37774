"""A benchmark that races some groups of works, and prints a Markdown table."""

import argparse
import resource
import sys
from collections.abc import Callable, Iterable
from statistics import median

import torch

from bench import cpu
from bench.markdown import figure, table, verdict
from bench.ops.work import PLAIT, Outcome, Work, race
from bench.worker import BenchError


def row(work: Work, outcome: Outcome) -> list[str]:
    ours, theirs = ([1e3 * time for time in outcome.times[name]] for name in (PLAIT, outcome.best_peer))
    ratio = median(theirs) / median(ours)
    verdicts = [verdict(f"{work.ratio:.2g}x", ratio >= work.ratio)] if work.ratio else []
    share = ""
    if work.limit:
        share = f"{median(outcome.shares):.0%} of {work.limit.kind}"
        if target := work.limit.target:
            verdicts.append(verdict(f"{target:.0%}", median(outcome.shares) >= target))
    return [
        work.title,
        figure(ours),
        f"{figure(theirs)}; {outcome.best_peer}",
        f"{ratio:.2f}x",
        share,
        "; ".join(verdicts),
    ]


def run_works(strand: str, description: str, makers: list[Callable[[], Iterable[Work]]], repeats: int) -> list[str]:
    """Returns the names of the groups that the command line chose."""
    groups = {each.__name__: each for each in makers}
    parser = argparse.ArgumentParser(prog=f"scripts/bench {strand}", description=description)
    parser.add_argument("--works", nargs="+", choices=[*groups], default=[*groups], help="default: all")
    parser.add_argument("--threads", type=int, default=cpu.physical_cores(), help="default: %(default)s")
    parser.add_argument("--repeats", type=int, default=repeats, help="rounds of each work (default: %(default)s)")
    options = parser.parse_args()
    if min(options.threads, options.repeats) < 1:
        parser.error("--threads and --repeats must be at least 1")
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    rows = []
    try:
        for name in options.works:
            for work in groups[name]():
                rows.append(row(work, race(work, options.repeats)))
                print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    except BenchError as error:
        sys.exit(f"scripts/bench: {error}")
    print(table(["Work", "Plait (ms)", "The best peer (ms)", "Ratio", "Share of the limit", "Targets"], rows))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(f"\n{cpu.name()}; threads: {options.threads}; PyTorch {torch.__version__}; peak memory: {peak:,.0f} MB")
    return list(options.works)
