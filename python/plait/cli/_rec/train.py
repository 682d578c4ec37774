"""`plait rec train`."""

import time as clock
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

import plait
from plait.cli import _flags
from plait.cli._escape import json_line
from plait.cli._rec.common import Disk, Memory, prepare
from plait.cli._terminal import counted, print_table, progress_bar, report
from plait.tables import Storage

if TYPE_CHECKING:
    from plait.rec import Epoch, Report

_MANY_REPEATS = 0.1
_COUNTS = (
    *("events", "new_events", "users", "tested_users", "testable_users", "repeated_tests", "items", "best_epoch"),
    *("skipped_rows", "unlearned_items"),
)


class TrainCommand(TyperCommand):
    """Every field of `Settings` can be given as --name=value, so that a script can turn them all into flags."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        plain = ["--repeats" if each == "--repeats=True" else each for each in args if each != "--repeats=False"]
        return super().parse_args(ctx, plain)


def _column(role: str) -> Any:
    return Option(metavar="COLUMN", help=f"The {role} column's name, or its number from 1.", rich_help_panel="The file")


def _setting(description: str) -> Any:
    return Option(help=description, rich_help_panel="The model (docs/recommending.md has the defaults)")


def train(
    events: Annotated[
        list[Path],
        Argument(help="Files or folders of CSV or TSV, maybe gzipped, or Parquet, with a user, item and time."),
    ],
    *,
    out: Annotated[Path, Option(metavar="DIR", help="The model's folder. A run that it holds is resumed.")],
    earlier: Annotated[
        Path | None, Option("--from", metavar="DIR", help="An earlier model to go on from. It is only read.")
    ] = None,
    repeats: Annotated[bool, Option("--repeats", help="Suggest and count items that a user has had before.")] = False,
    items: Annotated[
        Path | None, Option(metavar="FILE", help="A catalogue: items, with columns such as category and brand.")
    ] = None,
    as_json: _flags.Json = False,
    user: Annotated[str | None, _column("user")] = None,
    item: Annotated[str | None, _column("item")] = None,
    time: Annotated[str | None, _column("time")] = None,
    action: Annotated[str | None, _column("event type")] = None,
    predict: Annotated[
        list[str] | None, _flags.flag("The file", "TYPE", "An event type to predict; repeatable. By default, all.")
    ] = None,
    sep: Annotated[str | None, Option(help="The separator, such as ::.", rich_help_panel="The file")] = None,
    encoding: _flags.Encoding = None,
    skip_missing_users: Annotated[
        bool, _flags.flag("The file", None, "Leave out and count rows with no user.", "--skip-missing-users")
    ] = False,
    keep_na_ids: Annotated[
        bool, _flags.flag("The file", None, "Take words such as NA and null as ids.", "--keep-na-ids")
    ] = False,
    dim: Annotated[int | None, _setting("The width of an item's row.")] = None,
    layers: Annotated[int | None, _setting("HSTU layers.")] = None,
    heads: Annotated[int | None, _setting("Attention heads.")] = None,
    max_length: Annotated[int | None, _setting("The most events that the model looks back on.")] = None,
    dropout: Annotated[float | None, _setting("The share of activations dropped in training.")] = None,
    lr: Annotated[float | None, _setting("Adam's learning rate.")] = None,
    batch_size: Annotated[int | None, _setting("Events in a step, of all ranks together.")] = None,
    negatives: Annotated[int | None, _setting("Random items that a step's targets must beat.")] = None,
    temperature: Annotated[float | None, _setting("What the loss divides cosines by.")] = None,
    averaging: Annotated[float | None, _setting("What a running average of the weights keeps at each epoch.")] = None,
    admit_after: Annotated[int | None, _setting("An item gets a row once training has seen it this often.")] = None,
    seed: Annotated[int | None, _setting("Of all random draws.")] = None,
    epochs: Annotated[int | None, _setting("The most passes over the events.")] = None,
    patience: Annotated[int | None, _setting("Stop after so many epochs with no better validation.")] = None,
    memory: Memory = None,
    disk: Disk = None,
    device: _flags.Device = "cpu",
    device_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Each rank's budget for item rows on its GPU.")
    ] = None,
    threads: _flags.Threads = None,
) -> None:
    """Train a next-item model, test it on users' last events, and then learn those too. It also runs under torchrun."""
    given = {name: value for name, value in locals().items() if value is not None}
    prepare(threads)
    from plait import rec

    settings = rec.Settings(**{name: given[name] for name in vars(rec.Settings()) if name in given})
    storage = Storage(memory=memory, disk=disk or (out / "rows" if memory else None), device_memory=device_memory)
    with plait.comm.init() as comm, ExitStack() as bar:
        leads, started = comm.rank == 0, clock.monotonic()
        show = bar.enter_context(progress_bar("Training", wanted=leads))

        def on_epoch(epoch: "Epoch") -> None:
            nonlocal show
            bar.close()
            if leads:
                quality = f"validation HR@10 {epoch.hit_rate:.4f}, NDCG@10 {epoch.ndcg:.4f}"
                report(f"epoch {epoch.number}: loss {epoch.loss:.3f}; {quality}; {clock.monotonic() - started:.0f} s")
            show = bar.enter_context(progress_bar("Training", wanted=leads))

        outcome = rec.train(
            events,
            out,
            user=user,
            item=item,
            time=time,
            action=action,
            predict=predict or (),
            items=items,
            warm_start=earlier,
            sep=sep,
            encoding=encoding,
            skip_missing_users=skip_missing_users,
            keep_na_ids=keep_na_ids,
            settings=settings,
            storage=storage,
            device=device,
            comm=comm,
            on_step=lambda done, total: show(done, total),
            on_epoch=on_epoch,
        )
    if leads:
        _print_outcome(outcome, out, as_json, repeats=repeats, is_warm=earlier is not None)


def _print_outcome(outcome: "Report", out: Path, as_json: bool, *, repeats: bool, is_warm: bool) -> None:
    if outcome.skipped_rows:
        report(f"Skipped {counted(outcome.skipped_rows, 'row')} with no user")
    if not repeats and outcome.repeated_tests > _MANY_REPEATS * outcome.tested_users:
        share = outcome.repeated_tests / outcome.tested_users
        report(f"Hint: {share:.0%} of the tested events are repeats. To suggest such items, train with --repeats")
    if outcome.unlearned_items:
        report(
            f"The model has learned nothing of {counted(outcome.unlearned_items, 'item')}, which no history leads to"
        )
    if as_json:
        print(json_line(_as_json(outcome)), flush=True)
        return
    new = f"; {outcome.new_events:,} are new" if is_warm else ""
    rows: dict[str, object] = {
        "events": f"{outcome.events:,}, of {outcome.users:,} users and {outcome.items:,} items{new}"
    }
    rows |= (
        _test_rows(outcome, repeats, is_warm)
        if outcome.tested_users
        else {"tested on": "nothing: no new event can be held out"}
    )
    print_table(rows | ({"curve": out / "curve.svg"} if outcome.curve else {}))


def _as_json(outcome: "Report") -> dict[str, object]:
    def quality(hit_rate: float, ndcg: float) -> dict[str, object]:
        return {"hr@10": hit_rate, "ndcg@10": ndcg} if outcome.tested_users else {"hr@10": None, "ndcg@10": None}

    popular = {"most_popular": quality(outcome.popular_hit_rate, outcome.popular_ndcg)}
    run = {"epochs": len(outcome.curve), "settings": outcome.settings and asdict(outcome.settings)}
    return quality(outcome.hit_rate, outcome.ndcg) | popular | {name: getattr(outcome, name) for name in _COUNTS} | run


def _test_rows(outcome: "Report", repeats: bool, is_warm: bool) -> dict[str, object]:
    sample = f"a sample of {outcome.tested_users:,} of " if outcome.tested_users < outcome.testable_users else ""
    which = "for whom it is new" if is_warm else "with three or more"
    kept = f"epoch {outcome.best_epoch} of {len(outcome.curve)}" if outcome.curve else "the earlier model"
    counted_as = "" if repeats else ", and count as misses"
    return {
        "tested on": f"the last event of {sample}the {outcome.testable_users:,} users {which}",
        "repeats": f"{outcome.repeated_tests:,} of those are items that the user had before{counted_as}",
        "model": f"HR@10 {outcome.hit_rate:.4f}  NDCG@10 {outcome.ndcg:.4f}  ({kept})",
        "most popular": f"HR@10 {outcome.popular_hit_rate:.4f}  NDCG@10 {outcome.popular_ndcg:.4f}",
    }
