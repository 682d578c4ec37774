"""`plait rec suggest` and `plait rec similar`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from plait.cli import _flags
from plait.cli._escape import json_line, one_line
from plait.cli._files import refuse_overwriting
from plait.cli._formulas import inert_lines
from plait.cli._rec.common import Disk, Folder, Memory, prepare, scratch_storage
from plait.cli._rec.output import format_of, write_all
from plait.cli._terminal import report

if TYPE_CHECKING:
    from plait.rec import Recommender, Suggestion

Top = Annotated[int, Option(metavar="K", help="How many items.")]
Allow = Annotated[Path | None, Option(metavar="FILE", help="Only these items: one to a line, or a table of items.")]
Deny = Annotated[Path | None, Option(metavar="FILE", help="None of these items.")]


def _lists(recommender: "Recommender", allow: Path | None, deny: Path | None, encoding: str | None) -> dict[str, Any]:
    from plait.rec._item_files import read_item_list

    def is_known(item: str) -> bool:
        return recommender._items.find(item) is not None

    lists = {
        name: read_item_list(path, encoding, is_known) for name, path in (("allow", allow), ("deny", deny)) if path
    }
    if allow and not any(map(is_known, lists["allow"])):
        example = f"; its first is {lists['allow'][0][:60]!r}" if lists["allow"] else ""
        raise ValueError(f"{allow} lists no item that the model knows, so none could be suggested{example}")
    return lists


def _print(suggestions: list["Suggestion"], as_json: bool, if_none: str) -> None:
    if not suggestions:
        report(if_none)
    for each in suggestions:
        text = inert_lines(one_line(each.item).replace("\t", "\\t"), "\t")
        print(json_line(each._asdict()) if as_json else f"{text}\t{each.score:.4f}", flush=True)


def suggest(
    folder: Folder,
    *,
    user: Annotated[str | None, Option(metavar="ID", help="A user of the event files.")] = None,
    item: Annotated[list[str] | None, Option(metavar="ID", help="A further event. Repeat it, oldest first.")] = None,
    all_users: Annotated[bool, Option("--all", help="Write a table of every user's items.")] = False,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Where --all writes: .csv, .tsv, .jsonl or .parquet.")
    ] = None,
    top: Top = 10,
    allow: Allow = None,
    deny: Deny = None,
    repeats: Annotated[
        bool | None, Option("--repeats/--no-repeats", help="Whether seen items may come. By default, as in training.")
    ] = None,
    skip_unknown: Annotated[
        bool, Option("--skip-unknown", help="Skip unknown items, and give a new visitor what is popular.")
    ] = False,
    as_json: _flags.Json = False,
    encoding: _flags.Encoding = None,
    memory: Memory = None,
    disk: Disk = None,
    threads: _flags.Threads = None,
) -> None:
    """Print a history's best items, one to a line, each with a tab and its score; or with --all, every user's."""
    if all_users and (user is not None or item):
        raise ValueError("--all is for every user, so it takes no --user or --item")
    if output and not all_users:
        raise ValueError("--output needs --all")
    if user is None and not (item or all_users or skip_unknown):
        raise ValueError("give --user, or a history with --item; or --all")
    kind = format_of(output, as_json)
    for path in filter(None, (allow, deny)):
        refuse_overwriting(output, path.stat(), str(path))
    prepare(threads)
    from plait import rec

    with scratch_storage(memory, disk) as storage:
        recommender = rec.Recommender(folder, storage=storage)
        lists = _lists(recommender, allow, deny, encoding)
        if all_users:
            return write_all(recommender, output, kind, top=top, repeats=repeats, **lists)
        history = recommender.history(user=user, items=item or (), skip_unknown=skip_unknown)
        if history.unknown_items:
            report(f"Skipped items that the model does not know: {', '.join(map(repr, history.unknown_items))}")
        if history._gets_popular_items():
            report("The model knows none of this visitor's events, so these are the items that are popular now")
        suggestions = history.suggest(top=top, repeats=repeats, **lists)
    return _print(
        suggestions, as_json, "the lists leave no item" if lists else "this history has every item that the model knows"
    )


def similar(
    folder: Folder,
    *,
    item: Annotated[str, Option(metavar="ID", help="The item that they should be like.")],
    top: Top = 10,
    allow: Allow = None,
    deny: Deny = None,
    as_json: _flags.Json = False,
    encoding: _flags.Encoding = None,
    memory: Memory = None,
    disk: Disk = None,
    threads: _flags.Threads = None,
) -> None:
    """Print the items that are most like one, each with a tab and its score."""
    prepare(threads)
    from plait import rec

    with scratch_storage(memory, disk) as storage:
        recommender = rec.Recommender(folder, storage=storage)
        suggestions = recommender.similar(item, top=top, **_lists(recommender, allow, deny, encoding))
    _print(suggestions, as_json, "no other item is left")
