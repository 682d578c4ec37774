"""One of the ranks that split a model, or the only one. For each line of input, rank 0 prints a run's rates as JSON."""

import json
import random
import sys
import time

import numpy

import plait

PROMPT_TOKENS, NEW_TOKENS = 512, 64


def rate(generator: plait.Generator, prompt_tokens: int, new_tokens: int) -> float:
    prompt = random.choices(range(generator.info.vocab_size), k=prompt_tokens)
    started = time.perf_counter()
    generator.generate([prompt], max_new_tokens=new_tokens, eos_token_id=[], do_sample=False)
    return max(prompt_tokens, new_tokens) / (time.perf_counter() - started)


def main() -> None:
    plait.comm.bind()
    comm = plait.comm.init()
    generator = plait.Generator(sys.argv[1], weight_dtype=sys.argv[2], threads=2 // comm.size, comm=comm)
    comm.all_reduce(most := numpy.array([generator.info.weight_bytes]), op="max")
    if comm.rank > 0:
        return generator.follow()
    for _ in sys.stdin:
        rates = {"decode": rate(generator, 1, NEW_TOKENS), "prefill": rate(generator, PROMPT_TOKENS, 1)}
        print(json.dumps(rates | {"weights": int(most[0])}), flush=True)


if __name__ == "__main__":
    main()
