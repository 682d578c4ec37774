"""Times Plait on a GPU, on random weights, beside transformers, PyTorch and the GPU's own bandwidth."""

import argparse
import functools
from collections.abc import Callable

import torch
import transformers

from bench.gpu import attention, experts, generation, tables
from bench.gpu.models import IS_REHEARSAL, SHAPES
from plait import _native

GENERATION: dict[str, Callable[[int], None]] = {name: functools.partial(generation.main, name) for name in SHAPES}
PARTS = {"attention": attention.main, "experts": experts.main, "tables": tables.main} | GENERATION


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench gpu", description=__doc__)
    # The stand-in cannot take PyTorch's CUDA tensors.
    parts = GENERATION if IS_REHEARSAL else PARTS
    parser.add_argument("--parts", "--models", nargs="+", choices=parts, default=[*parts])
    parser.add_argument("--repeats", type=int, default=1 if IS_REHEARSAL else 9)
    options = parser.parse_args()
    cuda = _native.cuda_info()
    if problem := cuda["problem"] or (not IS_REHEARSAL and not torch.cuda.is_available() and "PyTorch finds no GPU"):
        parser.exit(1, f"{parser.prog}: {problem}\n")
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    print(f"{cuda['gpus'][0]}; transformers {transformers.__version__} on PyTorch {torch.__version__}", flush=True)
    if IS_REHEARSAL:
        print("This is a rehearsal on tiny models, and its figures mean nothing.")
    for name in options.parts:
        parts[name](options.repeats)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
