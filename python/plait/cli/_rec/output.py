"""Every user's suggestions as a table, with a row for each: the user, a rank from 1, the item and its score."""

import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import TYPE_CHECKING, Any

import plait
from plait._delimited import cell_of
from plait.cli._escape import json_line, printable
from plait.cli._files import draft_of
from plait.cli._formulas import inert_cell
from plait.cli._terminal import counted, progress_bar, report

if TYPE_CHECKING:
    from plait.rec import Recommender
    from plait.rec._ranking import Ranking

_COLUMNS = {"user": "VARCHAR", "rank": "INTEGER", "item": "VARCHAR", "score": "FLOAT"}
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_JSON_ROW = '{"user": %s, "rank": %d, "item": %s, "score": %.6g}\n'

_Rankings = Iterable[tuple[list[str], "Ranking"]]


def format_of(output: Path | None, as_json: bool) -> str:
    if output is None:
        return ".jsonl" if as_json else ".csv"
    suffix = output.suffix.lower()
    if suffix not in ([".jsonl"] if as_json else [*_SEPARATORS, ".jsonl", ".parquet"]):
        wanted = ".jsonl, with --json" if as_json else ".csv, .tsv, .jsonl or .parquet"
        raise ValueError(f"the output's name must end in {wanted}; got {output}")
    if output.is_dir() or not output.parent.is_dir():
        raise ValueError(f"the output must be a file in a folder that exists, got {output}")
    return suffix


def _lines(rankings: _Rankings, item_ids: list[str], row: str, cell: Callable[[str], str]) -> Iterator[str]:
    """All the lines of one user at a time."""
    item_cells = [*map(cell, item_ids)]
    for users, (scores, items) in rankings:
        for user, own_scores, own_items in zip(map(cell, users), scores.tolist(), items.tolist(), strict=True):
            ranked = enumerate(zip(own_items, own_scores, strict=True), 1)
            yield "".join([row % (user, rank, item_cells[item], score) for rank, (item, score) in ranked if item >= 0])


def _text(rankings: _Rankings, item_ids: list[str], kind: str) -> Iterator[str]:
    if kind == ".jsonl":
        yield from _lines(rankings, item_ids, _JSON_ROW, json_line)
        return
    separator = _SEPARATORS[kind]
    yield separator.join(_COLUMNS) + "\n"
    row = separator.join(["%s", "%d", "%s", "%.6g\n"])
    yield from _lines(rankings, item_ids, row, lambda id: cell_of(inert_cell(id), separator))


def _write_parquet(rankings: _Rankings, item_ids: list[str], path: Path) -> None:
    """DuckDB converts a file of JSON lines, so the table is never all in memory."""
    import duckdb

    with NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, prefix=".", suffix=".partial") as lines:
        lines.writelines(_text(rankings, item_ids, ".jsonl"))
        lines.flush()
        try:
            with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
                source = f"/proc/self/fd/{lines.fileno()}"  # DuckDB would take a * or [ in its name for a pattern.
                database.read_json(source, format="newline_delimited", columns=_COLUMNS).write_parquet(
                    str(path), use_tmp_file=False
                )
        except duckdb.Error as error:
            raise plait.DiskError(f"cannot write Parquet in {path.parent}: {str(error).splitlines()[0]}") from None


def write_all(
    recommender: "Recommender", output: Path | None, kind: str, *, top: int, repeats: bool | None, **lists: Any
) -> None:
    events, short = recommender._events, 0
    top, biases = recommender._checked_top(top), recommender._biases(lists.get("allow"), lists.get("deny", ()))

    def rankings() -> _Rankings:
        nonlocal short
        with progress_bar("Suggesting", wanted=output is not None) as show:
            done = 0
            for users, ranking in recommender._rank_all(top, biases, recommender._allows_repeats(repeats)):
                short += int((ranking.items[:, -1] < 0).sum())
                show(done := done + len(users), len(events.user_ids))
                yield users, ranking

    if output is None:
        text = _text(rankings(), events.item_ids, kind)
        sys.stdout.writelines(map(printable, text) if sys.stdout.isatty() else text)
        sys.stdout.flush()
    else:
        with draft_of(output) as draft:
            if kind == ".parquet":
                _write_parquet(rankings(), events.item_ids, draft)
            else:
                with draft.open("w", encoding="utf-8", newline="") as file:
                    file.writelines(_text(rankings(), events.item_ids, kind))
    if short:
        report(f"{counted(short, 'user')} got fewer than {top:,} items, since no more were left")
