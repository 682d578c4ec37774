"""Times generation on a GPU in bf16, on random weights, beside transformers and the GPU's own bandwidth."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch
import transformers

from bench.gpu.check import check
from bench.gpu.models import SHAPES, write_model
from bench.gpu.race import BATCH_SIZE, NEW_TOKENS, race
from bench.markdown import figure, table, verdict
from plait import _native

# Beams, and the wanted ratio to eager transformers.
RACES = {"gpt2": (1, 10), "bart-base": (4, 7)}
SHARE_OF_BANDWIDTH = 0.7


def race_rows(name: str, folder: Path, repeats: int) -> list[list[str]]:
    beams, target = RACES[name]
    seconds = race(folder, beams, repeats)
    rows = []
    for side, samples in seconds.items():
        ratio, wanted = median(samples) / median(seconds["Plait"]), target if side == "eager" else 1
        outcome = "" if side == "Plait" else f"{ratio:.1f}x; {verdict(f'{wanted}x', ratio >= wanted)}"
        work = f"{name}, {f'{beams} beams' if beams > 1 else 'greedy'}"
        rows.append([work, side, figure([1000 * each for each in samples]), outcome])
    return rows


def one_stream(folder: Path) -> str:
    command = [sys.executable, "-m", "plait", "bench", "generate", str(folder), "--device", "cuda", "--json"]
    figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    share = figures["decode_share_of_bandwidth"]
    return (
        f"{figures['decode_tokens_per_second']:.0f} tokens/s, {share:.0%} of a copy's "
        f"{figures['read_bytes_per_second'] / 1e9:,.0f} GB/s; "
        f"{verdict(f'{SHARE_OF_BANDWIDTH:.0%}', share >= SHARE_OF_BANDWIDTH)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench gpu", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=[*SHAPES])
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    cuda = _native.cuda_info()
    if problem := cuda["problem"] or (not torch.cuda.is_available() and "PyTorch finds no GPU"):
        parser.exit(1, f"{parser.prog}: {problem}\n")
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    print(f"{cuda['gpus'][0]}; transformers {transformers.__version__} on PyTorch {torch.__version__}")

    for name in options.models:
        with tempfile.TemporaryDirectory() as temporary:
            folder = write_model(name, Path(temporary))
            check(folder, RACES[name][0] if name in RACES else 1)
            if name in RACES:
                header = [f"Batch of {BATCH_SIZE}, {NEW_TOKENS} new tokens", "Engine", "ms", "Plait's ratio"]
                print("\n" + table(header, race_rows(name, folder, options.repeats)), flush=True)
            else:
                print(f"\n{name}, one stream: {one_stream(folder)}", flush=True)


if __name__ == "__main__":
    main()
