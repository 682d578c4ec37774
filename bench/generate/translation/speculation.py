"""What prompt lookup gains where it finds much, and costs where it finds little. It runs in Plait's environment."""

import time
from pathlib import Path
from typing import Any

import plait
from bench.generate.translation.models import TASK, english, prose

_NOTHING_RECURS = {"no_repeat_ngram_size": 1, "encoder_no_repeat_ngram_size": 1}
_GUESSES = 10


class Trials:
    def __init__(self, t5: Path, decoder: Path, threads: int) -> None:
        self._t5, self._decoder = (plait.Generator(folder, threads=threads) for folder in (t5, decoder))

    def run(self, repeats: int) -> dict[str, dict[str, Any]]:
        passages = [text for text in prose() if 70 <= len(text.split()) <= 120][:8]
        summaries = [f"summarize: {text}" for text in passages]
        chats = [[{"role": "user", "content": f"Summarise this text.\n\n{text}"}] for text in passages[:4]]
        return {
            "t5-small, summarising": _trial(self._t5, summaries, repeats),
            "SmolLM2, summarising": _trial(self._decoder, chats, repeats),
            "t5-small, translating": _trial(self._t5, [TASK + text for text in english()[:12]], repeats),
            "t5-small, with no token allowed to recur": _trial(self._t5, summaries, repeats, **_NOTHING_RECURS),
        }


def _trial(generator: plait.Generator, prompts: list[Any], repeats: int, **options: Any) -> dict[str, Any]:
    """One prompt at a time, with and without lookup in turns. A decoder finds its prompt in the cache on both sides."""
    gains, before = [], generator.stats()
    for turn in range(repeats):
        seconds = {0: 0.0, _GUESSES: 0.0}
        for prompt in prompts:
            generator.generate([prompt], max_new_tokens=1)
            results = []
            for guesses in sorted(seconds, reverse=turn % 2 == 1):
                started = time.perf_counter()
                results += generator.generate([prompt], max_new_tokens=64, prompt_lookup_num_tokens=guesses, **options)
                seconds[guesses] += time.perf_counter() - started
            if results[0] != results[1]:
                raise RuntimeError(f"prompt lookup changed a result: {results}")
        gains.append(seconds[0] / seconds[_GUESSES])
    after = generator.stats()
    guessed, accepted = after.guessed_tokens - before.guessed_tokens, after.accepted_tokens - before.accepted_tokens
    return {"gains": gains, "guessed": guessed // repeats, "accepted": accepted // repeats}
