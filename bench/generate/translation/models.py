"""The translation checkpoints that are timed, and their sentences."""

import json
import re
import shutil
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from bench.generate.models import DEFAULT_TEXT
from bench.paths import HOME, cached

T5, MARIAN = "t5-small", "random-marian"
MODELS = {T5: "t5-small", MARIAN: "Random Marian-base"}
TASK = "translate English to German: "
SENTENCES, BEAMS, LIMIT = 128, 4, 100
GROUP = 32  # Sentences that share an output length, on the random model.


class Sentence(NamedTuple):
    ids: list[int]
    min_tokens: int
    max_tokens: int


def checkpoint(model: str) -> Path:
    """A Hugging Face folder with f32 weights."""
    return cached(HOME / "models" / model / "checkpoint", {T5: _download, MARIAN: _make_random}[model])


def prose() -> list[str]:
    """The paragraphs of Python's help topics that are plain text."""
    paragraphs = (" ".join(block.split()) for block in DEFAULT_TEXT.split("\n\n"))
    return list(dict.fromkeys(text for text in paragraphs if re.fullmatch(r"[A-Z][\w ,.;:()\"-]+\.", text, re.ASCII)))


def english() -> list[str]:
    """Sentences of 4 to 40 words, in no order of length."""
    every = dict.fromkeys(sentence for text in prose() for sentence in re.split(r"(?<=\.) (?=[A-Z])", text))
    return Random(0).sample([sentence for sentence in every if 4 <= len(sentence.split()) <= 40], SENTENCES)


def sentences(model: str) -> list[Sentence]:
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint(model))
    sources = [tokenizer.encode((TASK if model == T5 else "") + text) for text in english()]
    if model == T5:
        return [Sentence(ids, 0, LIMIT) for ids in sources]
    # Random weights never stop, so outputs are as long as their sources. The peers take one limit for a batch, so
    # sentences of like length share theirs, which spares those peers the ragged ends of a real batch.
    order = sorted(range(SENTENCES), key=lambda index: len(sources[index]))
    groups = [order[first : first + GROUP] for first in range(0, SENTENCES, GROUP)]
    lengths = {index: sum(len(sources[each]) for each in group) // GROUP for group in groups for index in group}
    return [Sentence(ids, lengths[index], lengths[index]) for index, ids in enumerate(sources)]


def _download(folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "spiece.model"):
        shutil.copyfile(hf_hub_download("google-t5/t5-small", name), folder / name)


def _make_random(folder: Path) -> None:
    """The sizes of opus-mt-en-de, with T5's pieces."""
    import torch
    from sentencepiece import SentencePieceProcessor
    from transformers import MarianConfig, MarianMTModel, MarianTokenizer

    sizes = {"layers": 6, "attention_heads": 8, "ffn_dim": 2048}
    settings: dict[str, Any] = {
        f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()
    }
    config = MarianConfig(
        d_model=512,
        max_position_embeddings=512,
        activation_function="swish",
        scale_embedding=True,
        forced_eos_token_id=None,
        init_std=0.05,
        **settings,
    )
    torch.manual_seed(0)
    model: Any = MarianMTModel(config)
    model.generation_config.bad_words_ids = [[config.pad_token_id]]
    model.save_pretrained(folder)

    file = str(checkpoint(T5) / "spiece.model")
    pieces = SentencePieceProcessor(file)
    tokens = [pieces.id_to_piece(id) for id in range(1, len(pieces))]
    tokens += [*(f"unused{id}" for id in range(len(tokens), config.vocab_size - 1)), "<pad>"]
    (folder / "vocab.json").write_text(json.dumps({token: id for id, token in enumerate(tokens)}))
    MarianTokenizer(file, file, str(folder / "vocab.json")).save_pretrained(folder)
