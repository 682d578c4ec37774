"""Plait beside llama.cpp and any engine that has its benchmark programs, on the very same GGUF files."""

import argparse
import json
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from bench import cpu
from bench.paths import HOME
from bench.quantised.files import gguf
from bench.serve.servers import checkpoint
from bench.speed import drafting, ours, report, works
from bench.speed.peers import Peer, llama_cpp
from bench.worker import BenchError
from plait import _native

# A peer's setting that is this far behind the best peer in every work is not timed again.
_OUTRUN = 0.8


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench speed", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--types", nargs="+", default=["Q4_K_M", "Q8_0"], help="as llama-quantize names them")
    add(
        "--peer",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "COMMAND"),
        help="its llama-bench, and optionally its llama-batched-bench: each a path with any flags, in quotes",
    )
    add("--rounds", type=int, default=3)
    add("--publish", action="store_true", help=f"replace {report.RESULTS.name}, and the docs' tables and charts")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or any(len(words) not in (2, 3) for words in arguments.peer):
        parser.error("--rounds must be at least 1, and --peer takes a name and one or two commands")

    peers = [*(Peer(*words) for words in arguments.peer), *llama_cpp()]
    files = {kind: gguf(checkpoint(arguments.model), kind) for kind in arguments.types}
    run = {
        "model": arguments.model,
        "draft": arguments.draft,
        "machine": f"{cpu.name()}, {cpu.physical_cores()} cores, {_native.system_info()['isa']}",
        "files": {kind: _race(file, peers, arguments.rounds) for kind, file in files.items()},
        "drafting": {kind: _apart(drafting.measure, file, arguments.draft) for kind, file in files.items()},
    }
    (report.RESULTS if arguments.publish else HOME / "speed.json").write_text(json.dumps(run, indent=1) + "\n")
    print(run["machine"], *report.tables(run).values(), sep="\n\n")
    if arguments.publish:
        for path, text in report.published().items():
            path.write_text(text)


def _race(file: Path, peers: list[Peer], rounds: int) -> list[report.Side]:
    """Each side's figures in each round. The sides take turns."""
    measures: list[tuple[str, Callable[[Path], works.Figures]]] = [
        ("Plait", partial(_apart, ours.measure)),
        *((peer.name, peer.measure) for peer in peers),
        (report.INT8_CACHE, partial(_apart, ours.measure_with_int8_cache)),
    ]
    sides: list[report.Side] = [{"name": name, "figures": {}} for name, _ in measures]
    for turn in range(rounds):
        for side, (name, measure) in zip(sides, measures, strict=True):
            if turn > 0 and _is_outrun(side, sides):
                continue
            figures = measure(file)
            print(file.parent.name, name, figures, file=sys.stderr, flush=True)
            for work, figure in figures.items():
                side["figures"].setdefault(work, []).append(round(figure, 3))
    return sides


def _is_outrun(side: report.Side, sides: list[report.Side]) -> bool:
    peers = [each["figures"] for each in sides if report.is_peer(each["name"])]
    return report.is_peer(side["name"]) and all(
        side["figures"][work][0] < _OUTRUN * max(each.get(work, [0])[0] for each in peers)
        for work in works.RATES
        if work in side["figures"]
    )


def _apart(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"scripts/bench: {error}")
