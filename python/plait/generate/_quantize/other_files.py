"""The files that go with a checkpoint's weights."""

import json
import os
import shutil
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from plait.generate._checkpoint import download
from plait.generate._checkpoint.files import TEMPLATE_FOLDER, needed_files, read_json

# Plait itself reads none of these, but other programs may, and a licence may require them.
_COMPANIONS = (
    *("LICENSE*", "NOTICE*", "USE_POLICY*", "*processor_config.json", "*.py"),
    *("vocab.json", "merges.txt", "added_tokens.json", "tokenizer.model"),
)


def find_other_files(model: str, folder: Path) -> list[Path]:
    """What to copy from the folder of `model`, after fetching any that a Hub name has yet to bring."""
    if not Path(model).expanduser().exists():
        try:
            download.download_matching(model, folder.name, _COMPANIONS)
        except download.UnavailableError as error:
            warnings.warn(f"any licence or processor that is not in the cache will be left out: {error}", stacklevel=1)
    patterns = (*_COMPANIONS, f"{TEMPLATE_FOLDER}/*.jinja")
    files = {*(folder / name for name in needed_files(folder) if ".safetensors" not in name)}
    files.update(file for pattern in patterns for file in folder.glob(pattern))
    return sorted(file for file in files if file.is_file())


def write_other_files(
    source: Path, files: Iterable[Path], out: Path, quantization: Mapping[str, Any], *, is_tied: bool
) -> None:
    """Also writes config.json, and makes sure that all of `out` is on disk."""
    for file in files:
        copy = out / file.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
    config: dict[str, Any] = read_json(source / "config.json") | {"quantization_config": quantization}
    if not is_tied:  # A fine-tune may store a head of its own, and yet say that it is tied.
        for settings in (config, config.get("text_config") or {}):
            settings["tie_word_embeddings"] = False
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    for path in (*out.rglob("*"), out):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
