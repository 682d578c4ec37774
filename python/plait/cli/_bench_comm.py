"""`plait bench comm`: one collective's speed over a range of sizes, with nccl-tests' flags and columns."""

import re
from statistics import fmean
from typing import Annotated

import typer

from plait import Error
from plait._sizes import parse_size
from plait.cli._ranks import ranks_of_command

_ALIASES = {"half": "f16", "float": "f32", "double": "f64", "alltoall": "all_to_all"}
_COLUMNS = "{:>12} {:>12} {:>8} {:>6} {:>5}" + 2 * " {:>9} {:>7} {:>7} {:>6}"


def comm_command(
    operation: Annotated[str, typer.Argument(help="A collective, such as all_reduce, or sendrecv.")],
    *,
    least: Annotated[str, typer.Option("-b", "--minbytes", metavar="SIZE", help="The first size.")] = "8",
    most: Annotated[str, typer.Option("-e", "--maxbytes", metavar="SIZE", help="The largest size.")] = "32M",
    factor: Annotated[int, typer.Option("-f", "--stepfactor", min=2, metavar="N", help="Between sizes.")] = 2,
    calls: Annotated[int, typer.Option("-n", "--iters", min=1, max=10**9, metavar="N", help="Timed calls.")] = 20,
    warm_up: Annotated[
        int, typer.Option("-w", "--warmup_iters", min=0, max=10**9, metavar="N", help="Calls before those.")
    ] = 5,
    dtype: Annotated[str, typer.Option("-d", "--datatype", metavar="TYPE", help="Of the elements.")] = "float",
    op: Annotated[str, typer.Option("-o", "--op", metavar="OP", help="sum, prod, max, min or avg.")] = "sum",
    root: Annotated[int, typer.Option("-r", "--root", min=0, max=2**16, metavar="RANK", help="The root.")] = 0,
    check: Annotated[int, typer.Option("-c", "--check", min=0, metavar="0|1", help="Count wrong elements.")] = 1,
    gpus: Annotated[int, typer.Option("-g", "--ngpus", min=1, max=1, hidden=True)] = 1,  # Habitual in nccl-tests.
    ranks: Annotated[
        int | None, typer.Option(min=1, max=1024, metavar="N", help="Ranks to start. With no launcher, 2.")
    ] = None,
    registered: Annotated[bool, typer.Option("--registered", help="Replay a plan on shared arrays.")] = False,
) -> None:
    """Time a collective over a range of sizes, and check its results."""
    from plait.cli._comm_trial import Trial, Workload

    workload = Workload(_ALIASES.get(operation, operation), _ALIASES.get(dtype, dtype), op, root, registered)
    sizes = _sizes(_bytes(least, "-b"), _bytes(most, "-e"), factor)
    with ranks_of_command(ranks, default=2) as world:
        Trial(world, workload, 0, in_place=False)  # A bad root ends it before anything is printed.
        say = print if world.rank == 0 else lambda *_, **__: None
        say(f"# {workload.operation}: {world.size} ranks on {len(world.hosts)} host(s), {warm_up} + {calls} calls")
        say(f"#{'':46}{'out-of-place':^33}{'in-place':^33}".rstrip())
        say(_heading("size", "count", "type", "redop", "root", *2 * ["time", "algbw", "busbw", "#wrong"]))
        say(_heading("(B)", "(elements)", "", "", "", *2 * ["(us)", "(GB/s)", "(GB/s)", ""]))
        bandwidths, wrong = [], 0
        for size in sizes:
            cells: list[object] = []
            for in_place in (False, True):
                trial = Trial(world, workload, size, in_place=in_place)
                mistakes = trial.count_wrong() if check else None
                seconds = trial.time(warm_up, calls)
                rate = trial.bytes / seconds / 1e9
                bandwidths.append(rate * workload.bus_factor(world.size))
                wrong += mistakes or 0
                cells += [f"{1e6 * seconds:.2f}", f"{rate:.2f}", f"{bandwidths[-1]:.2f}", mistakes if check else "N/A"]
            say(_COLUMNS.format(trial.bytes, trial.count, dtype, *workload.shown(), *cells), flush=True)
        say(f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}")
        say(f"# Avg bus bandwidth    : {fmean(bandwidths):.4g}", flush=True)
        world.barrier()
    if wrong:
        raise Error(f"{wrong} elements were wrong")


def _heading(*names: str) -> str:
    return "#" + _COLUMNS.format(*names)[1:].rstrip()


def _bytes(size: str, flag: str) -> int:
    """As in nccl-tests, K, M and G count in 1024s."""
    return parse_size(re.sub(r"(?i)(?<=\d[kmg])$", "iB", size), flag)


def _sizes(least: int, most: int, factor: int) -> list[int]:
    if least > most:
        raise ValueError(f"-b must be at most -e, got {least} and {most}")
    sizes = [least]
    while (size := max(sizes[-1] * factor, 1)) <= most:
        sizes.append(size)
    return sizes
