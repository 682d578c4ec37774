"""Times Plait's collectives beside Open MPI and Gloo, and prints Markdown tables."""

import argparse
import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from statistics import geometric_mean, median

import plait
from bench import cpu
from bench.markdown import figure, table, verdict
from bench.paths import ROOT

KB, MB = 1 << 10, 1 << 20
SIZES = [4 * KB, 32 * KB, 256 * KB, 4 * MB, 64 * MB]
ALL_REDUCES = ["all_reduce", "all_reduce_in_place"]
OTHERS = ["all_gather", "reduce_scatter", "all_to_all", "broadcast"]
# With the kernel's copies between processes, and through shared memory alone. Each wins at some sizes.
MPI_SETTINGS = [["--mca", "btl_vader_single_copy_mechanism", mechanism] for mechanism in ("cma", "none")]

Sides = dict[str, list[float]]


def label(size: int) -> str:
    return f"{size // MB} MB" if size >= MB else f"{size // KB} KB" if size >= KB else f"{size} B"


def beside_mpi(ranks: int, works: list[tuple[str, int]], rounds: int) -> dict[tuple[str, int], Sides]:
    """Microseconds. Each work's figures are from the run whose setting suited Open MPI best."""
    placing = ["--bind-to", "core"] if ranks <= cpu.physical_cores() else ["--oversubscribe", "--bind-to", "none"]
    mpirun = ["mpirun", "--allow-run-as-root", "-n", str(ranks), *placing, "--mca", "btl", "vader,self"]
    program = [str(ROOT / "build/dev/bench/comm/beside_mpi"), str(rounds), *(f"{name}:{size}" for name, size in works)]
    runs = []
    for setting in MPI_SETTINGS:
        run: dict[tuple[str, int], Sides] = defaultdict(dict)
        for line in subprocess.check_output([*mpirun, *setting, *program], text=True).splitlines():
            name, size, side, *times = line.split()
            run[name, int(size)][side] = list(map(float, times))
        runs.append(run)
    return {work: min((run[work] for run in runs), key=lambda sides: median(sides["mpi"])) for work in works}


def ratio(sides: Sides, ours: str, theirs: str = "mpi") -> float:
    return median(sides[theirs]) / median(sides[ours])


def mpi_table(results: dict[tuple[str, int], Sides], targets: dict[tuple[str, int], tuple[float, float]]) -> str:
    def cells(work: tuple[str, int]) -> Iterator[str]:
        sides = results[work]
        yield from (work[0], label(work[1]), figure(sides["mpi"]))
        for side, target in zip(("ordinary", "registered"), targets.get(work, (0, 0)), strict=True):
            yield figure(sides[side])
            yield f"{ratio(sides, side):.2f}x" + (
                f"; {verdict(f'{target:g}x', ratio(sides, side) >= target)}" * bool(target)
            )

    header = ["Operation", "Size", "Open MPI (µs)", "Ordinary (µs)", "Ratio", "Registered (µs)", "Ratio"]
    return table(header, ([*cells(work)] for work in results))


def all_reduce(rounds: int) -> str:
    works = list(product(ALL_REDUCES, SIZES))
    return mpi_table(beside_mpi(2, works, rounds), {work: (1.5, 3 if work[1] >= 4 * MB else 2) for work in works})


def others(rounds: int) -> str:
    results = beside_mpi(2, list(product(OTHERS, SIZES)), rounds)
    means = {name: geometric_mean(ratio(results[name, size], "registered") for size in SIZES) for name in OTHERS}
    rows = [[name, f"{mean:.2f}x", verdict("1.2x", mean >= 1.2)] for name, mean in means.items()]
    return f"{mpi_table(results, {})}\n\n{table(['Registered', 'Geometric mean', 'Target'], rows)}"


def latency(rounds: int) -> str:
    results = beside_mpi(2, [(name, 8) for name in ["all_reduce", *OTHERS]], rounds)
    rows = []
    for (name, _), sides in results.items():
        share = median(sides["ordinary"]) / median(results["all_reduce", 8]["mpi"])
        rows.append(
            [name, figure(sides["mpi"]), figure(sides["ordinary"]), f"{share:.2f}", verdict("1.3", share <= 1.3)]
        )
    return table(["8 B", "Open MPI (µs)", "Plait (µs)", "Time over Open MPI's all-reduce", "Target"], rows)


def crowded(rounds: int) -> str:
    works = [("all_reduce", size) for size in (8, 4 * KB, 256 * KB, 4 * MB)]
    targets = dict.fromkeys(works, (1.0, 1.0))
    return "\n\n".join(f"{ranks} ranks:\n\n{mpi_table(beside_mpi(ranks, works, rounds), targets)}" for ranks in (4, 8))


def pytorch(rounds: int) -> str:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "bench.comm.beside_gloo", str(rounds)]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(max(cpu.physical_cores() // 2, 1))}
    results = json.loads(subprocess.check_output(command, env=os.environ | variables))
    waiting, alone = results.pop("waiting"), median(results["ddp"]["alone"])
    rows = []
    for name, sides in results.items():
        target = 0 if name == "ddp" else 15 if int(name) <= 256 * KB else 2 if int(name) == 64 * MB else 0
        gain = ratio(sides, "plait", "gloo")
        title = "DDP step, 8.4M weights" if name == "ddp" else f"All-reduce of {label(int(name))}"
        times = [figure([1e6 * time for time in sides[side]]) for side in ("gloo", "plait")]
        rows.append([title, *times, f"{gain:.2f}x", verdict(f"{target}x", gain >= target) if target else ""])
    return (
        f"{table(['torch.distributed', 'Gloo (µs)', 'Plait (µs)', 'Ratio', 'Target'], rows)}\n\n"
        f"Without DDP the step takes {1e6 * alone:,.0f} µs. "
        f"A waiting rank uses {waiting:.1%} of a core; {verdict('5%', waiting < 0.05)}."
    )


def schedules(rounds: int) -> str:
    rows = []
    for ranks, algorithm in product((16, 128, 1024), ("ring", "halving_doubling", "nhr", "sequential", "parallel")):
        needs = plait.comm.resources("all_reduce", 16 * MB, "f32", ranks=ranks, hosts=ranks // 8, algorithm=algorithm)
        megabytes = (f"{count / MB:.1f}" for count in (needs.sent_bytes, needs.network_bytes))
        rows.append([str(ranks), algorithm, str(needs.steps), *megabytes])
    header = ["Ranks", "Algorithm", "Steps", "MB sent by rank 0", "To other hosts"]
    return f"Calculated, not measured: an all-reduce of 64 MB, with 8 ranks on each host.\n\n{table(header, rows)}"


def main() -> None:
    parts = {part.__name__: part for part in (all_reduce, others, latency, crowded, pytorch, schedules)}
    parser = argparse.ArgumentParser(prog="scripts/bench comm", description=__doc__)
    parser.add_argument("--works", nargs="+", choices=[*parts], default=[*parts], help="default: all")
    parser.add_argument("--repeats", type=int, default=7, help="rounds of each work (default: %(default)s)")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    for name in options.works:
        print(parts[name](options.repeats), end="\n\n", flush=True)
    print(f"{cpu.name()}; {subprocess.check_output(['mpirun', '--version'], text=True).splitlines()[0]}")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"scripts/bench: {error}")
