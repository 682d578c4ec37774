"""Writing a file without harming what is there, or what the run reads."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

STDOUT = 1


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A draft that takes the place of `path` once it is whole. Until then, and on any failure, `path` is as it was."""
    path = path.resolve()
    draft = path.with_name(f"{path.name[:50]}.{secrets.token_hex(4)}.partial")
    draft.touch(0o600 if path.exists() else 0o666, exist_ok=False)
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def refuse_overwriting(output: Path | None, read: os.stat_result, what: str) -> None:
    """Output must not overwrite or extend a file that the run reads, under whatever name or redirection."""
    try:
        written = os.stat(output or STDOUT)
    except FileNotFoundError:
        return
    if stat.S_ISREG(read.st_mode) and os.path.samestat(read, written):
        raise ValueError(f"the output ({output or 'stdout'}) is the same file as {what}; write to another file")
