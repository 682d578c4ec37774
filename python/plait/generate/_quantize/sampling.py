"""Text that a model writes itself, which calibrates as well as other text."""

import random
from collections.abc import Callable
from pathlib import Path

from plait.generate._checkpoint.locate import chat_template_of
from plait.generate._generator import Generator
from plait.generate._options import Options

_BATCH = 36
_QUESTION_TOKENS = 24
_PLAIN_SAMPLING: Options = {
    "do_sample": True,
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "stop_strings": [],
    "num_beams": 1,
    "num_return_sequences": 1,
    "eos_token_id": [],
}


def sample_texts(
    folder: Path, start: list[int], count: int, length: int, show: Callable[[int, int], None]
) -> list[list[int]]:
    """So many texts of `length` tokens, which begin with the special tokens `start`.

    Each goes on from a random token. If the model chats, the last third are instead its answers to earlier texts.
    """
    show(0, count)
    generator = Generator(folder, weight_dtype="int4", kv_dtype="int8", max_batch_size=_BATCH)
    choose, texts = random.Random(0), list[list[int]]()
    chats = count // 3 if chat_template_of(folder) and length > 4 * _QUESTION_TOKENS else 0
    while len(texts) < count:
        prompts = []
        for index in range(len(texts), min(len(texts) + _BATCH, count)):
            if index >= count - chats and texts:
                question = generator.decode(choose.choice(texts[: count - chats])[-_QUESTION_TOKENS:])
                prompts.append(generator.tokenize([{"role": "user", "content": question}])[: length - 1])
            else:
                # Low ids are the common tokens.
                prompts.append([*start, int(generator.info.vocab_size * choose.random() ** 3)])
        requests = [
            generator.submit(prompt, **(_PLAIN_SAMPLING | {"max_new_tokens": length - len(prompt), "seed": seed}))
            for seed, prompt in enumerate(prompts, len(texts))
        ]
        for prompt, request in zip(prompts, requests, strict=True):
            texts.append(prompt + list(request.result().tokens))
            show(len(texts), count)
    return texts
