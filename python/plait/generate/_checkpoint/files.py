"""The files of a checkpoint folder: which ones matter, and reading the small ones."""

import io
import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from plait._native import CheckpointError

ADAPTER = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
TEMPLATE_FOLDER = "additional_chat_templates"
TOOL_TEMPLATE = f"{TEMPLATE_FOLDER}/tool_use.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
PREFERRED_TO_GGUF = (_WEIGHTS, _INDEX, ADAPTER)
"""Without a tag, GGUF files are read only where there is none of these."""


def needed_files(folder: Path) -> Iterator[str]:
    """The files besides config.json that loading reads if they exist, weights last.

    Later names depend on what `folder` holds by then, so a download fetches each file before asking for the next.
    """
    yield from ("generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
    yield from (TOOL_TEMPLATE, ADAPTER)
    if (folder / ADAPTER).exists():
        yield ADAPTER_WEIGHTS
    if is_multimodal(folder):
        yield PROCESSOR_TEMPLATE
    yield "tokenizer.json"
    if not (folder / "tokenizer.json").exists():
        yield from ("vocab.json", "merges.txt", "added_tokens.json")
        yield from ("source.spm", "target.spm", "target_vocab.json", "spiece.model", "sentencepiece.bpe.model")
        yield "tokenizer.model"
    yield _WEIGHTS
    if not (folder / _WEIGHTS).exists():
        yield _INDEX
        yield from _shards(folder)


def is_multimodal(folder: Path) -> bool:
    """Whether the text model is one part of the checkpoint, so that transformers would chat through a processor."""
    config = read_json(folder / "config.json")
    return any(config.get(key) is not None for key in ("text_config", "vision_config", "audio_config"))


def has_weights(folder: Path) -> bool:
    """Whether the single file of weights, or else every shard, is there."""
    if (folder / _WEIGHTS).exists():
        return True
    return (folder / _INDEX).exists() and all((folder / shard).exists() for shard in _shards(folder))


def weight_files(folder: Path) -> list[Path]:
    return [folder / _WEIGHTS] if (folder / _WEIGHTS).exists() else [folder / shard for shard in _shards(folder)]


def is_lone_adapter(folder: Path) -> bool:
    """Whether it holds an adapter without the model that that changes."""
    has_model = (folder / "config.json").exists() and ((folder / _WEIGHTS).exists() or (folder / _INDEX).exists())
    return (folder / ADAPTER).exists() and not has_model


def require_safetensors(folder: Path, model: str) -> None:
    """Refuse a checkpoint whose weights are absent or in another format."""
    if not (folder / _WEIGHTS).exists() and not (folder / _INDEX).exists():
        config = read_json(folder / "config.json")
        has_encoder = config.get("is_encoder_decoder", "encoder_layers" in config or "d_kv" in config)
        task = "Seq2SeqLM" if has_encoder else "ImageTextToText" if is_multimodal(folder) else "CausalLM"
        loaders = f"t.AutoModelFor{task}, t.AutoTokenizer"
        convert = 'a.from_pretrained(sys.argv[1]).save_pretrained("converted")'
        program = f"import sys, transformers as t; [{convert} for a in ({loaders})]"
        raise CheckpointError(
            f"{model} has no {_WEIGHTS} or {_INDEX}, and Plait reads no other weights. "
            f"To convert a pytorch_model.bin, run: {shlex.join(['python', '-c', program, model])}"
        )


def require_adapter_weights(folder: Path, adapter: str) -> None:
    if not (folder / ADAPTER_WEIGHTS).exists():
        load = 'torch.load("adapter_model.bin", "cpu", weights_only=True)'
        program = f'import torch, safetensors.torch as s; s.save_file({load}, "{ADAPTER_WEIGHTS}")'
        fetch = "" if Path(adapter).is_dir() else f"fetch it with `hf download {adapter} --local-dir FOLDER`, and "
        raise CheckpointError(
            f"{adapter} has no {ADAPTER_WEIGHTS}, and Plait reads no other weights. "
            f"To convert an adapter_model.bin, {fetch}run in its folder: {shlex.join(['python', '-c', program])}"
        )


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    if not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object, got {type(value).__name__}")
    return value


def read_text(path: Path) -> str:
    """The text of a file."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path)), encoding="utf-8-sig").read()
    except UnicodeError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None


def read_bytes(path: Path) -> bytes:
    """The contents of a file, which must not be the stand-in that a clone without Git LFS leaves."""
    try:
        contents = path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
    if contents.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder")
    return contents


def _shards(folder: Path) -> list[str]:
    weight_map = read_json(folder / _INDEX).get("weight_map", {})
    if not isinstance(weight_map, dict):
        raise CheckpointError(f"{folder / _INDEX}: weight_map must map tensor names to file names")
    return sorted({str(shard) for shard in weight_map.values()})
