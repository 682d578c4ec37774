"""Plait and llama.cpp on the very same GGUF files, and Plait's own formats beside them."""

import argparse
import json
from pathlib import Path
from typing import Any

from bench import cpu
from bench.quantised import report, speed
from bench.quantised.files import calibrated, gguf
from bench.quantised.quality import Reference
from bench.serve.servers import checkpoint
from plait import _native

# A model, and Plait's weight type, or None for llama.cpp.
Side = tuple[Path, str | None]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench quantised", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--types", nargs="*", default=["Q8_0", "Q4_K_M", "IQ4_XS"], help="as llama-quantize names them")
    add("--peer-types", nargs="*", default=["Q5_K_M"], help="further types, for llama.cpp alone")
    add("--importance", type=Path, help="text for an importance matrix, with which llama.cpp makes another Q4_K_M")
    add("--bits", nargs="*", type=float, default=[4.72], help="for plait quantize")
    add("--text", type=Path, help="UTF-8 text to measure quality on; without one, only speed is measured")
    add("--windows", type=int, default=12)
    add("--window", type=int, default=256, help="tokens, of which the second half are scored")
    add("--rounds", type=int, default=3, help="of timings")
    add("--publish", action="store_true", help=f"replace {report.RESULTS.name}, and the docs' table and chart")
    arguments = parser.parse_args()
    if arguments.publish and not (arguments.text and arguments.rounds):
        parser.error("--publish needs both quality and speed")

    original = checkpoint(arguments.model)
    sides = _sides(original, arguments)
    results: dict[str, dict[str, Any]] = {name: {} for name in sides}
    if arguments.text:
        reference = Reference(original, arguments.text.read_text("utf-8-sig"), arguments.windows, arguments.window)
        for name, (model, weight_dtype) in sides.items():
            results[name] |= reference.plait(model, weight_dtype) if weight_dtype else reference.llama_cpp(model)
            print(name, results[name], flush=True)
        del reference
    machine = f"{cpu.name()}, {cpu.physical_cores()} cores, {_native.measure_read_bandwidth() / 1e9:.0f} GB/s"
    for _ in range(arguments.rounds):
        for name, (model, weight_dtype) in sides.items():
            figures = speed.plait(model, weight_dtype) if weight_dtype else speed.llama_cpp(model)
            print(name, figures, flush=True)
            for work, figure in figures.items():
                results[name].setdefault(work, []).append(round(figure, 3))

    print(f"\n{machine}\n\n{report.table(results)}")
    if arguments.publish:
        run = {"model": arguments.model, "machine": machine, "sides": results}
        report.RESULTS.write_text(json.dumps(run, indent=1) + "\n")
        for path, text in report.published().items():
            path.write_text(text)


def _sides(original: Path, arguments: argparse.Namespace) -> dict[str, Side]:
    sides: dict[str, Side] = {}
    for kind in arguments.types:
        file = gguf(original, kind)
        sides |= {f"Plait {kind}": (file, "auto"), f"llama.cpp {kind}": (file, None)}
    sides |= {f"Plait {each}": (original, each) for each in ("int8", "int4")}
    sides |= {f"Plait quantize {bits:g}": (calibrated(original, bits), "auto") for bits in arguments.bits}
    if arguments.importance:
        sides["llama.cpp Q4_K_M, imatrix"] = gguf(original, "Q4_K_M", arguments.importance), None
    return sides | {f"llama.cpp {kind}": (gguf(original, kind), None) for kind in arguments.peer_types}


if __name__ == "__main__":
    main()
