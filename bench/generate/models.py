"""The checkpoints that are timed, and the text that they are checked on."""

import shutil
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from bench.paths import HOME, cached

SMALL, LARGE = "smollm2-135m", "random-1b"
MODELS = {SMALL: "SmolLM2-135M-Instruct", LARGE: "Random 1.2B"}
VOCABULARY = 49152  # Both models have SmolLM2's tokenizer.
DEFAULT_TEXT = "\n".join(topics[name] for name in sorted(topics))


def checkpoint(model: str) -> Path:
    """A Hugging Face folder with bf16 weights."""
    return cached(HOME / "models" / model / "checkpoint", {SMALL: _download, LARGE: _make_random}[model])


def windows(text: str, count: int, length: int) -> list[list[int]]:
    """The first `count` runs of `length` tokens of `text`, or as many whole ones as it has."""
    from tokenizers import Tokenizer

    ids = Tokenizer.from_file(str(checkpoint(SMALL) / "tokenizer.json")).encode(text, add_special_tokens=False).ids
    return [ids[index * length : (index + 1) * length] for index in range(min(count, len(ids) // length))]


def _download(folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name), folder / name)


def _make_random(folder: Path) -> None:
    """TinyLlama-1.1B's layers. Random weights take as long to run as trained ones."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(
        checkpoint(SMALL),
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=22,
        num_attention_heads=32,
        num_key_value_heads=4,
        tie_word_embeddings=False,
    )
    factory: Any = AutoModelForCausalLM
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in factory.from_config(config).state_dict().items()}
    torch.manual_seed(0)
    weights = {
        name: (torch.ones(shape) if "norm" in name else torch.empty(shape).normal_(std=0.02)).bfloat16()
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    config.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(checkpoint(SMALL) / name, folder / name)
