"""One batch through Plait and through transformers, eager and compiled, in turns."""

import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import plait
from bench.gpu.models import PEERS_DEVICE, load_peer

BATCH_SIZE, PROMPT_TOKENS, NEW_TOKENS = 4, 32, 32
WARM_UPS = 3  # PyTorch compiles in the first, and records its graphs in the next.

Prompts = list[list[int]]


def race(folder: Path, beams: int, repeats: int) -> dict[str, list[float]]:
    """Each side's seconds, from prompts on the host to tokens on the host."""
    options: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "num_beams": beams, "do_sample": False}
    generator, dice = plait.Generator(folder, device="cuda"), random.Random(0)

    def fresh_prompts() -> Prompts:  # So that no prefix is reused.
        return [dice.choices(range(3, generator.info.vocab_size), k=PROMPT_TOKENS) for _ in range(BATCH_SIZE)]

    sides: dict[str, Callable[[Prompts], Prompts]] = {
        "Plait": lambda prompts: [result.tokens for result in generator.generate(prompts, **options)],
        "eager": _peer(load_peer(folder), options),
    }
    static = options | {"cache_implementation": "static"}
    if beams == 1:  # transformers then compiles its steps itself, with CUDA graphs.
        sides["compiled"] = _peer(load_peer(folder), static)
    for mode in ("default", "reduce-overhead") if beams > 1 else ():
        model = load_peer(folder)
        model.forward = torch.compile(model.forward, mode=mode)
        if _runs(side := f"compiled, {mode}", generate := _peer(model, static), fresh_prompts()):
            sides[side] = generate

    seconds: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(WARM_UPS + repeats):
        prompts = fresh_prompts()
        for side, generate in sides.items():
            started = time.perf_counter()
            tokens = generate(prompts)
            seconds[side].append(time.perf_counter() - started)
            if [*map(len, tokens)] != [NEW_TOKENS] * BATCH_SIZE:
                raise RuntimeError(f"{side} stopped early")
    return {side: samples[WARM_UPS:] for side, samples in seconds.items()}


def _runs(side: str, generate: Callable[[Prompts], Prompts], prompts: Prompts) -> bool:
    """transformers does not promise that beam search can be compiled."""
    try:
        for _ in range(2):
            generate(prompts)
    except RuntimeError as error:
        print(f"transformers cannot run {side}: {str(error).splitlines()[0]}")
        return False
    return True


def _peer(model: Any, options: dict[str, Any]) -> Callable[[Prompts], Prompts]:
    def generate(prompts: Prompts) -> Prompts:
        ids = torch.tensor(prompts, device=PEERS_DEVICE)
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return list(output[:, 1 if model.config.is_encoder_decoder else PROMPT_TOKENS :].tolist())

    return generate
