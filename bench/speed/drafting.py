"""What a draft model gains, on text that it can guess and on text that it cannot."""

import time
from pathlib import Path
from typing import Any

import plait
from bench.worker import BenchError
from plait.generate import Result

NEW_TOKENS = 96

_CHATS = [
    "Why is the sky blue, and why are sunsets red?",
    "I have a free weekend in Lisbon. What should I do?",
    "Give me advice on asking my manager for a raise.",
]
_TASKS = [
    "Write a Python function that merges two sorted lists, with a docstring.",
    "Write a C function that reverses a singly linked list.",
    "Write a JavaScript class for a queue, with enqueue, dequeue and peek.",
]
# At such a temperature, no two models agree on the next token.
_NOISE = {"do_sample": True, "temperature": 5.0, "top_k": 0, "seed": 1}
TEXTS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "Chat": (_CHATS, {"do_sample": False}),
    "Code": (_TASKS, {"do_sample": False}),
    "Unguessable": (_CHATS, _NOISE),
}


def measure(model: Path, draft: str) -> dict[str, list[dict[str, float]]]:
    """For each prompt: the rates from its first token on, in turns, and the counts of guesses."""
    generator = plait.Generator(model, draft_model=draft)
    generator.generate("Once upon a time", max_new_tokens=32, eos_token_id=[])
    runs: dict[str, list[dict[str, float]]] = {}
    for text, (prompts, options) in TEXTS.items():
        for prompt in prompts:
            before = generator.stats()
            drafted, result = _decode(generator, prompt, options)
            after = generator.stats()
            plain, expected = _decode(generator, prompt, options | {"num_assistant_tokens": 0})
            if (result.tokens, result.log_probs) != (expected.tokens, expected.log_probs):
                raise BenchError(f"the draft changed the answer to {prompt!r}")
            guessed, accepted = (
                after.guessed_tokens - before.guessed_tokens,
                after.accepted_tokens - before.accepted_tokens,
            )
            runs.setdefault(text, []).append(
                {"plain": round(plain, 2), "drafted": round(drafted, 2), "guessed": guessed, "accepted": accepted}
            )
    return runs


def _decode(generator: plait.Generator, prompt: str, options: dict[str, Any]) -> tuple[float, Result]:
    request = generator.submit([{"role": "user", "content": prompt}], max_new_tokens=1 + NEW_TOKENS, **options)
    chunks = iter(request)  # Dropping it would cancel the request.
    early = len(next(chunks).tokens)
    start = time.perf_counter()
    result = request.result()
    return (len(result.tokens) - early) / (time.perf_counter() - start), result
