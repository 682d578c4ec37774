"""From files to a trained folder."""

import fcntl
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import torch

import plait
from plait.comm import Communicator
from plait.rec import _defaults, _folder
from plait.rec._batches import training_windows
from plait.rec._columns import Columns
from plait.rec._folder import Contents, Epoch
from plait.rec._item_files import read_attributes
from plait.rec._log import Log, joined_log, unlearned_events, with_attributes
from plait.rec._placement import Placement, usable_device
from plait.rec._reading import name_of, read_events
from plait.rec._rows import EventFile, event_paths
from plait.rec._run import Report, Run
from plait.rec._settings import Settings
from plait.tables import Storage
from plait.tables._table import Device, Folder


def _resumed_settings(out: Path, saved: Contents, log: Log, given: Settings, chosen: Settings) -> Settings:
    """A folder may be from before the defaults followed the log, so it may have either kind."""
    advice = "; give another folder to start anew"
    if saved.log.fingerprint() != log.fingerprint():
        raise ValueError(f"{out} was trained on different events or items{advice}, and --from {out} to build on it")
    for name, value in asdict(saved.settings).items():
        is_default = given._is_unset(name) and value == getattr(given, name)
        if name not in _defaults.STOPPING and value != getattr(chosen, name) and not is_default:
            raise ValueError(f"{out} was trained with {name} {value}, not {getattr(chosen, name)}{advice}")
    return replace(saved.settings, epochs=chosen.epochs, patience=chosen.patience)


def _require_enough(log: Log, name: str) -> None:
    if not len(log.split.test.users) or not len(training_windows(log.events, log.split.training_ends, 4)[0]):
        which = "two of the predicted actions" if log.events.predicted else "two"
        raise ValueError(
            f"{name} has too few events: each user's last {which} are held out, and training needs two more"
        )


@contextmanager
def _sole_use(out: Path, comm: Communicator) -> Iterator[None]:
    """Two runs in one folder would replace each other's checkpoints."""

    out.mkdir(parents=True, exist_ok=True)
    with (out / "training.lock").open("a") as lock:
        try:
            if comm.rank == 0:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise plait.DiskError(f"{out} is in use by another run") from None
        yield


def train(
    events: Folder | Iterable[Folder],
    out: Folder,
    *,
    user: str | None = None,
    item: str | None = None,
    time: str | None = None,
    action: str | None = None,
    predict: str | Iterable[str] = (),
    items: Folder | None = None,
    warm_start: Folder | None = None,
    sep: str | None = None,
    encoding: str | None = None,
    skip_missing_users: bool = False,
    keep_na_ids: bool = False,
    settings: Settings | None = None,
    storage: Storage | None = None,
    device: Device = "cpu",
    comm: Communicator | None = None,
    on_step: Callable[[int, int], None] = lambda done, total: None,
    on_epoch: Callable[[Epoch], None] = lambda epoch: None,
) -> Report:
    """Train on files or folders of events until validation stops improving, test, and then learn the held-out events
    too. It goes on from whatever the folder `out` holds.

    `user`, `item`, `time` and `action` name the columns, or number them from 1, and `predict` names the actions to
    predict. `items` is a file of items' attributes. `warm_start` is an earlier model's folder, which is only read.
    `on_step` gets the steps done and in all, of an epoch or of the last passes. The folder is the same on any `device`.
    A user that is blank, or a word such as NA or null, is missing. That is an error, unless `skip_missing_users` leaves
    the row out or `keep_na_ids` takes the word as an id.
    """
    out, given = Path(out), settings or Settings()
    item_file, earlier_folder = (None if path is None else Path(path) for path in (items, warm_start))
    predicted = [predict] if isinstance(predict, str) else [*map(str, predict)]
    if earlier_folder and out.resolve().is_relative_to(earlier_folder.resolve()):
        raise ValueError(f"a warm start leaves {earlier_folder} alone, so its output must be elsewhere, not {out}")
    comm = comm or plait.comm.join(f"rec-{uuid.uuid4().hex}", 0, 1)
    placement = Placement(storage, comm, usable_device(device, comm))
    if storage and storage._has_device_budget and placement.device.type == "cpu":
        raise ValueError("--device-memory needs --device cuda")
    earlier_model, earlier = _folder.read_best(earlier_folder, storage, comm) if earlier_folder else (None, None)

    names = {"user": user, "item": item, "time": time, "action": action}
    named = {role: str(name) for role, name in names.items() if name is not None}
    columns = replace(earlier.log.events.columns if earlier else Columns(), **named)
    if predicted and columns.action is None:
        raise ValueError("--predict needs --action, which names the column of actions")
    places = [Path(events)] if isinstance(events, str | os.PathLike) else map(Path, events)
    files = [
        EventFile(path, columns, sep, encoding=encoding, skip_missing_users=skip_missing_users, keep_na_ids=keep_na_ids)
        for path in event_paths(places, filter(None, (out, item_file, earlier_folder)))
        if item_file is None or path.resolve() != item_file.resolve()
    ]
    if not files:
        raise ValueError(f"{item_file} cannot hold both the items and all the events")
    new_events = read_events(*files, earlier=earlier.log.events if earlier else None)
    log = joined_log(new_events, predicted, earlier.log if earlier else None, earlier_folder)
    attributes = read_attributes(item_file, log.events, encoding, keep_na_ids) if item_file else {}
    log = with_attributes(log, attributes, item_file)
    if earlier is None or earlier_folder is None:
        _require_enough(log, name_of(*files))
        unlearned, chosen = None, _defaults.for_log(given, log.events)
    else:
        # A run that did not finish has not learned all that it holds.
        unlearned = unlearned_events(log, earlier.log) | (earlier.measured is None)
        chosen = _defaults.for_warm_start(given, earlier.settings, earlier_folder)
    del earlier, new_events, attributes

    with _sole_use(out, comm), placement.own_random_state(), torch.enable_grad():
        if (out / "manifest.json").exists():
            saved = _folder.peek(out)
            run = Run(log, unlearned, out, _resumed_settings(out, saved, log, given, chosen), placement)
            run.resume(saved.version)
            del saved
        else:
            run = Run(log, unlearned, out, chosen, placement)
            if earlier_model is not None:
                run.start_from(earlier_model)
        del earlier_model
        while run.wants_an_epoch():
            on_epoch(run.run_epoch(on_step))
        run.finish(on_step)
        return run.report(sum(file.skipped_rows for file in files))
