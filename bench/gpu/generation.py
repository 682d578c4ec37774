"""Generation: small models beside transformers, and one stream of a large one beside the GPU's bandwidth."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from bench.gpu.check import check
from bench.gpu.models import write_model
from bench.gpu.race import BATCH_SIZE, NEW_TOKENS, race
from bench.markdown import figure, row, table, verdict

# Beams, and the wanted ratio to eager transformers.
RACES = {"gpt2": (1, 10), "bart-base": (4, 7)}
SHARES_OF_BANDWIDTH = {"bf16": 0.8, "int4": 0.65}


def main(name: str, repeats: int) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = write_model(name, Path(temporary))
        check(folder, RACES[name][0] if name in RACES else 1)
        print(f"\n{name}: Plait's answers agree with transformers'", flush=True)
        if name in RACES:
            _print_race(name, folder, repeats)
        else:
            _print_one_stream(name, folder, repeats)


def _print_race(name: str, folder: Path, repeats: int) -> None:
    """A row at a time, so that a run which is cut short keeps what it has measured."""
    beams, target = RACES[name]
    work = f"{name}, {f'{beams} beams' if beams > 1 else 'greedy'}: batch of {BATCH_SIZE}, {NEW_TOKENS} new tokens"
    print("\n" + table([work, "Peer, ms", "Plait, ms", "Plait's ratio"], []), flush=True)
    for peer, theirs, ours in race(folder, beams, repeats):
        ratio, wanted = median(theirs) / median(ours), target if peer == "eager" else 1
        times = [figure([1000 * each for each in seconds]) for seconds in (theirs, ours)]
        print(row([peer, *times, f"{ratio:.1f}x; {verdict(f'{wanted}x', ratio >= wanted)}"]), flush=True)


def _print_one_stream(name: str, folder: Path, repeats: int) -> None:
    header = [name, "GB", "Prefill of 512, tokens/s", "16 streams", "One stream", "Its share of a copy's bandwidth"]
    print("\n" + table(header, []), flush=True)
    for dtype, target in SHARES_OF_BANDWIDTH.items():
        command = [sys.executable, "-m", "plait", "bench", "generate", str(folder), "--device", "cuda", "--json"]
        command += ["--weight-dtype", dtype, "--repeats", str(min(repeats, 3))]
        figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        rates = [f"{figures[f'{work}_tokens_per_second']:,.0f}" for work in ("prefill", "batch", "decode")]
        share, bandwidth = figures["decode_share_of_bandwidth"], figures["read_bytes_per_second"] / 1e9
        outcome = f"{share:.0%} of {bandwidth:,.0f} GB/s; {verdict(f'{target:.0%}', share >= target)}"
        print(row([dtype, f"{figures['weight_bytes'] / 1e9:.1f}", *rates, outcome]), flush=True)
