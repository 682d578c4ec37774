"""Files of events or items in Parquet."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from plait.rec._columns import Layout

_OWN_COLUMNS = "read_parquet(?, hive_partitioning = false)"
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, str, list[tuple[str, ...]]]]:
    """A database, the pattern by which it finds the file, and each column's name and type."""
    import duckdb

    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
            pattern = re.sub(r"[*?[]", r"[\g<0>]", str(path.absolute()))
            yield database, pattern, database.execute(f"DESCRIBE FROM {_OWN_COLUMNS}", [pattern]).fetchall()
    except duckdb.Error as error:
        raise ValueError(f"{path} cannot be read as Parquet: {str(error).splitlines()[0]}") from None


def column_names(path: Path) -> list[str]:
    with _opened(path) as (_, _, described):
        return [column[0] for column in described]


def rows(path: Path, columns: Layout) -> Iterator[tuple[int, list[str]]]:
    """Each row's number, and its texts at `Layout.places`."""
    with _opened(path) as (database, pattern, described):
        names = [column[0] for column in described]
        partition = _partition(path, columns, names)
        texts, constants = [], []
        for place in columns.places([*names, *partition], str(path)):
            text = f"coalesce(trim(#{place + 1}::VARCHAR), '')"
            if place >= len(names):
                text = "?"
                constants.append([*partition.values()][place - len(names)])
            elif described[place][1] in ("FLOAT", "DOUBLE"):  # As pandas stores ids beside gaps.
                text = rf"regexp_replace({text}, '\.0$', '')"
            texts.append(text)
        chosen = database.execute(f"SELECT {', '.join(texts)} FROM {_OWN_COLUMNS}", [*constants, pattern])
        yield from enumerate(map(list, chain.from_iterable(iter(lambda: chosen.fetchmany(65536), []))), 1)


def _partition(path: Path, columns: Layout, names: list[str]) -> dict[str, str]:
    """The values of folders such as `date=2024-01-31`, but only for a column that the file lacks."""
    lacking = [role for role, places in columns.candidates(names).items() if not places]
    folders = (folder.split("=", 1) for folder in path.absolute().parent.parts if "=" in folder)
    return {
        name: "" if value == _HIVE_NULL else unquote(value)
        for name, value in folders
        if any(columns.candidates([name])[role] for role in lacking)
    }
