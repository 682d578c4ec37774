"""The user, item, time and action of each row of an event file, as text."""

import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from plait.rec._cells import CellFile
from plait.rec._columns import Columns
from plait.rec._ids import MISSING, NULL_WORDS, refuse_rounded

# Its line, user, item, time and action. The action is empty if no column has one.
Row = tuple[int, str, str, str, str]

_CLOCK = re.compile(r"\d\d?:\d\d")


def event_paths(given: Iterable[Path], others: Iterable[Path]) -> list[Path]:
    """Each file once, with a folder's in order of name. `others` are the run's own files and folders."""
    own = {path.resolve() for path in others}
    paths: dict[Path, Path] = {}
    for path in given:
        found = [*_files_under(path, own)] if path.is_dir() else [path]
        if not found:
            raise ValueError(f"{path} has no files of events")
        paths |= {each.resolve(): each for each in found}
    if not paths:
        raise ValueError("give at least one file of events")
    return [*paths.values()]


def _files_under(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Spark and Hive start the names of their own files, such as _SUCCESS, with a dot or an underscore."""
    visited = visited | {folder.resolve()}
    for path in sorted(folder.iterdir()):
        if not path.name.startswith((".", "_")) and path.resolve() not in visited:
            yield from _files_under(path, visited) if path.is_dir() else [path]


class EventFile:
    def __init__(
        self,
        path: Path,
        columns: Columns,
        separator: str | None,
        *,
        encoding: str | None = None,
        skip_missing_users: bool = False,
        keep_na_ids: bool = False,
    ) -> None:
        self._cells = CellFile(path, columns, separator, encoding)
        self.path, self.where, self.has_actions = path, self._cells.where, columns.action is not None
        self.columns = columns
        self._skip_missing_users, self._keep_na_ids = skip_missing_users, keep_na_ids
        self.skipped_rows = 0

    def __iter__(self) -> Iterator[Row]:
        self.skipped_rows = 0
        no_user = frozenset([""]) if self._keep_na_ids else MISSING
        # Words such as NA and None can be an item's code or title, so there they only draw a warning.
        no_item = no_user & (NULL_WORDS | {""})
        doubtful_items = set(no_user - no_item)
        for line, texts in self._cells:
            action = texts.pop(3) if self.has_actions else ""
            user, item, time, *clock = texts
            if user in no_user:
                if not self._skip_missing_users:
                    raise self._missing(line, "user", user)
                self.skipped_rows += 1
                continue
            if item in no_item:
                raise self._missing(line, "item", item)
            if item in doubtful_items:
                doubtful_items.remove(item)
                doubt = f"{item!r} is taken as an item's id, but may be a missing value; if it is an id, --keep-na-ids"
                warnings.warn(f"{self.where(line)}: {doubt} says so", stacklevel=2)
            if time in MISSING:
                raise ValueError(f"{self.where(line)}: the time is missing")
            if self.has_actions and action in no_item:
                raise self._missing(line, "action", action)
            for text in (user, item):
                if "+" in text:
                    refuse_rounded(text, self.where(line))
            if clock and not _CLOCK.match(clock[0]):
                raise ValueError(f"{self.where(line)}: there are a date and a time column; pick one with --time")
            yield line, user, item, f"{time} {clock[0]}" if clock else time, action

    def _missing(self, line: int, role: str, word: str) -> ValueError:
        remedies = ["--skip-missing-users leaves such rows out"] if role == "user" else []
        remedies += [f"--keep-na-ids takes {word!r} as an id"] if word else []
        return ValueError("; ".join([f"{self.where(line)}: the {role} is missing", *remedies]))
