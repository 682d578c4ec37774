"""Starting the programs that are timed on several ranks, and timing within those under torchrun."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median
from typing import Any

from bench import cpu
from bench.paths import ROOT

# With the kernel's copies between processes, and through shared memory alone. Each wins at some sizes.
MPI_SETTINGS = [["--mca", "btl_vader_single_copy_mechanism", mechanism] for mechanism in ("cma", "none")]
TURN_SECONDS = 0.2

Sides = dict[str, list[float]]
Run = Callable[[], object]


def ratio(sides: Sides, ours: str, theirs: str = "mpi") -> float:
    return median(sides[theirs]) / median(sides[ours])


def under_mpirun(program: str, ranks: int, works: list[tuple[str, int]], rounds: int) -> dict[tuple[str, int], Sides]:
    """Microseconds. Each work's figures are from the run whose setting suited Open MPI best."""
    placing = ["--bind-to", "core"] if ranks <= cpu.physical_cores() else ["--oversubscribe", "--bind-to", "none"]
    mpirun = ["mpirun", "--allow-run-as-root", "-n", str(ranks), *placing, "--mca", "btl", "vader,self"]
    command = [str(ROOT / "build/dev/bench" / program), str(rounds), *(f"{name}:{size}" for name, size in works)]
    runs = []
    for setting in MPI_SETTINGS:
        run: dict[tuple[str, int], Sides] = defaultdict(dict)
        for line in subprocess.check_output([*mpirun, *setting, *command], text=True).splitlines():
            name, size, side, *times = line.split()
            run[name, int(size)][side] = list(map(float, times))
        runs.append(run)
    return {work: min((run[work] for run in runs), key=lambda sides: median(sides.get("mpi", [0]))) for work in works}


def under_torchrun(module: str, *arguments: object) -> Any:
    """The JSON that two ranks print."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", module, *map(str, arguments)]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(max(cpu.physical_cores() // 2, 1))}
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


def race(comm: Any, sides: dict[str, Run], rounds: int) -> Sides:
    """The slowest rank's seconds for a call of each side, in each round. `comm` is Plait's."""
    import numpy

    def seconds_per_call(run: Run, calls: int) -> float:
        comm.barrier()
        started = time.perf_counter()
        for _ in range(calls):
            run()
        comm.all_reduce(seconds := numpy.array([(time.perf_counter() - started) / calls]), op="max")
        return float(seconds[0])

    for run in sides.values():
        seconds_per_call(run, 2)
    calls = {name: max(1, int(TURN_SECONDS / seconds_per_call(run, 1))) for name, run in sides.items()}
    turns = [{name: seconds_per_call(run, calls[name]) for name, run in sides.items()} for _ in range(rounds)]
    return {name: [turn[name] for turn in turns] for name in sides}


def main(strand: str, description: str | None, parts: list[Callable[[int], str]]) -> None:
    """The command line of a strand whose parts each give Markdown for a number of rounds."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(prog=f"scripts/bench {strand}", description=description)
    parser.add_argument("--works", nargs="+", choices=[*by_name], default=[*by_name], help="default: all")
    parser.add_argument("--repeats", type=int, default=7, help="rounds of each work (default: %(default)s)")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    try:
        for name in options.works:
            print(by_name[name](options.repeats), end="\n\n", flush=True)
    except subprocess.CalledProcessError as error:
        sys.exit(f"scripts/bench: {error}")
    print(f"{cpu.name()}; {subprocess.check_output(['mpirun', '--version'], text=True).splitlines()[0]}")
