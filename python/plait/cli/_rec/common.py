"""What the commands of `plait rec` share."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Argument, Option

import plait
from plait.tables import Storage

Folder = Annotated[Path, Argument(metavar="DIR", help="What `plait rec train` wrote.")]
Memory = Annotated[str | None, Option(metavar="SIZE", help="Each rank's budget for item rows, such as 2GiB.")]
Disk = Annotated[Path | None, Option(metavar="FOLDER", help="Scratch space for the rows beyond --memory.")]


def prepare(threads: int | None) -> None:
    if not all(map(find_spec, ("torch", "duckdb"))):
        raise plait.Error(
            "`plait rec` needs PyTorch and DuckDB: install Plait with its extra, as in pip install '.[rec]'"
        )
    import torch

    if threads is not None:
        if threads < 1:
            raise ValueError(f"threads must be at least 1, got {threads}")
        torch.set_num_threads(threads)


@contextmanager
def scratch_storage(memory: str | None, disk: Path | None) -> Iterator[Storage]:
    with TemporaryDirectory() as scratch:
        yield Storage(memory=memory, disk=disk or (scratch if memory else None))
