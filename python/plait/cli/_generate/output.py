"""The file that answers go to, and the files that it must not be."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from plait._text_files import BOM, TextFile
from plait.cli._files import STDOUT, draft_of, refuse_overwriting
from plait.generate._checkpoint.files import TEMPLATE_FOLDER, needed_files

_SEPARATORS = {".csv": ",;\t", ".tsv": "\t", ".tab": "\t"}
# Beside those that Plait reads, a model may have weights and tokenizers in other tools' formats.
_MODEL_SUFFIXES = (".safetensors", ".bin", ".gguf", ".h5", ".msgpack", ".onnx", ".pt", ".pth", ".model", ".spm")


def suffix_of(path: Path | None) -> str:
    return path.suffix.lower() if path else ""


def separators_of(path: Path | None) -> str:
    """What may part cells if a spreadsheet opens a file of this name. None does for other names."""
    return _SEPARATORS.get(suffix_of(path), "")


def encoding_like(source: TextFile, *, for_spreadsheets: bool) -> tuple[str, str]:
    """The output's encoding, and its byte-order mark if it has one.

    An older encoding cannot hold all that a model writes. It gives way to UTF-8, which Excel knows only by its mark.
    """
    if source.encoding.startswith(("utf-8", "utf-16", "utf-32")):
        same = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
        return same.get(source.encoding, source.encoding), BOM if source.has_bom else ""
    return "utf-8", BOM if for_spreadsheets else ""


def open_output(path: Path | None, encoding: str, *, keep: int = 0) -> TextIO:
    """The file, emptied but for its first `keep` bytes, or stdout for None."""
    if path is None:
        return open(STDOUT, "w", encoding="utf-8" if os.isatty(STDOUT) else encoding, newline="", closefd=False)
    if keep:
        os.truncate(path, keep)
    return open(path, "a" if keep else "w", encoding=encoding, newline="")


@contextmanager
def replacing(path: Path, encoding: str) -> Iterator[TextIO]:
    with draft_of(path) as draft, open_output(draft, encoding) as file:
        yield file


def refuse_model_files(output: Path | None, model: Path) -> None:
    """That includes a file which the model lacks but would read, and anything of any model in the Hub's cache."""
    # In a folder that does not exist, loading tries every name that it knows.
    names = {"config.json", *needed_files(model), *needed_files(model / "config.json")}
    files = [model / name for name in names] + [*model.glob(f"{TEMPLATE_FOLDER}/*")]
    files += [file for file in model.glob("*") if file.suffix in _MODEL_SUFFIXES]
    if model.is_file():
        files = [model, *model.parent.glob("*.gguf")]
    target = Path(os.path.realpath(output)) if output else None
    for file in files:
        if file.exists():
            refuse_overwriting(output, file.stat(), f"the model's {file.name}")
        elif target == Path(os.path.realpath(file)):
            raise ValueError(f"the output ({output}) would be read as a file of the model; write to another file")
    if output and target:
        for folder in [*Path(os.path.realpath(output.parent), output.name).parents, *target.parents]:
            if folder.name.startswith("models--") and (folder / "snapshots").is_dir():
                raise ValueError(f"the output ({output}) is among a model's files in the Hub's cache; write elsewhere")
