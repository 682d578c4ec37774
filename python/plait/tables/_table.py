"""A table, and the storage that holds its rows."""

import json
import math
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn, Self, TypeAlias

from plait import _native
from plait._sizes import parse_size
from plait.comm import Communicator
from plait.comm._arrays import Array, is_tensor, stream_on, threads_for, to_dlpack
from plait.comm._failing import failing_together
from plait.tables._arrays import Bags, Mode, empty_like, is_on_gpu, like_callers
from plait.tables._options import (
    SGD,
    Adagrad,
    Eviction,
    Initializer,
    Optimizer,
    TruncatedNormal,
    from_json,
    integer,
    number,
    to_json,
)

if TYPE_CHECKING:
    import torch

Folder = str | os.PathLike[str]
Sharding = Literal["rows", "replicated"]
Device: TypeAlias = "str | torch.device"

_ADAGRAD = Adagrad(lr=0.1)
_TRUNCATED_NORMAL = TruncatedNormal()


class Storage:
    """One budget of `memory` for the rows and optimizer state of any number of tables. The rest goes to `disk`.

    The folder is scratch space, which the ranks of a job may share. Tables on GPUs also keep copies of the rows in use
    there, within `device_memory`.
    """

    def __init__(
        self, *, memory: int | str | None = None, disk: Folder | None = None, device_memory: int | str | None = None
    ) -> None:
        on_device = "" if device_memory is None else f", device_memory={device_memory!r}"
        self._description = f"Storage(memory={memory!r}, disk={disk!r}{on_device})"
        self._has_disk = disk is not None
        in_memory = None if memory is None else parse_size(memory, "memory")
        in_device = None if device_memory is None else parse_size(device_memory, "device_memory")
        self._has_device_budget = in_device is not None
        # What the rows of one call must fit in.
        self._budget = min((each for each in (in_memory, in_device) if each is not None), default=None)
        self._native = _native.Storage(in_memory, None if disk is None else os.fspath(disk), in_device)

    def __repr__(self) -> str:
        return self._description


class Stats(NamedTuple):
    """Of this rank. The counts of events start when the table is made or loaded."""

    rows: int
    rows_in_memory: int
    rows_on_disk: int
    unadmitted: int
    capacity: int
    memory_bytes: int
    disk_bytes: int
    index_bytes: int
    hits: int
    misses: int
    prefetched: int
    admissions: int
    evictions: int
    hit_rate: float


class DeviceStats(NamedTuple):
    """Of this rank's copies of rows on a GPU: those there now, and those copied while a call waited or ahead of it."""

    rows: int
    memory_bytes: int
    fetched: int
    prefetched: int


def _optional_integer(name: str, value: int | None) -> int | None:
    if value is not None and not -(2**63) <= (value := integer(name, value)) < 2**63:
        raise ValueError(f"{name} must fit in 64 bits, got {value}")
    return value


class Table:
    """A row of `dim` floats for any int32 or int64 id, made when training first meets it, with its own optimizer.

    Any thread may use it, and a call that raises has changed nothing. With `comm`, all ranks make the same calls in the
    same order, each with its own ids; only `len`, `stats` and the properties need no other rank.
    """

    def __init__(
        self,
        dim: int,
        *,
        name: str = "",
        optimizer: Optimizer = _ADAGRAD,
        initializer: Initializer = _TRUNCATED_NORMAL,
        seed: int = 0,
        admit_after: int | None = None,
        evict: Eviction | None = None,
        padding_id: int | None = None,
        default_row: Iterable[float] | None = None,
        storage: Storage | None = None,
        device: Device = "cpu",
        comm: Communicator | None = None,
        sharding: Sharding = "rows",
        threads: int | None = None,
    ) -> None:
        with failing_together(comm, _native.fail_table_call):
            options = {
                "dim": integer("dim", dim),
                "name": name,
                "optimizer": to_json("optimizer", optimizer, Optimizer),
                "initializer": to_json("initializer", initializer, Initializer),
                "seed": integer("seed", seed),
                "admit_after": _optional_integer("admit_after", admit_after),
                "evict": None if evict is None else to_json("evict", evict, Eviction),
                "padding_id": _optional_integer("padding_id", padding_id),
                "default_row": [] if default_row is None else [number("default_row", value) for value in default_row],
                "sharding": sharding,
            }
            self._adopt(_native.Table(json.dumps(options), *self._place(storage, device, comm, threads)))

    @classmethod
    def load(
        cls,
        folder: Folder,
        *,
        storage: Storage | None = None,
        device: Device = "cpu",
        comm: Communicator | None = None,
        step: int | None = None,
        name: str | None = None,
        sharding: Sharding | None = None,
        rows_only: bool = False,
        threads: int | None = None,
    ) -> Self:
        """The table as last saved, or as saved after `step` steps, on any storage, device and number of ranks.

        `name` picks one of several tables. `rows_only` leaves out optimizer state, pending gradients and unadmitted
        ids: the optimizer becomes SGD, which has no state, and the table's next save must be full.
        """
        table = cls.__new__(cls)
        with failing_together(comm, _native.fail_table_call):
            placement = table._place(storage, device, comm, threads)
            step = _optional_integer("step", step)
            table._adopt(_native.Table.load(os.fspath(folder), *placement, step, name, sharding, bool(rows_only)))
        return table

    def _place(
        self, storage: Storage | None, device: Device, comm: Communicator | None, threads: int | None
    ) -> tuple[_native.Storage, _native.Communicator | None, str]:
        if not isinstance(storage, Storage | None):
            raise TypeError(f"storage must be a plait.tables.Storage, got {storage!r}")
        if not isinstance(comm, Communicator | None):
            raise TypeError(f"comm must be a plait.comm.Communicator, got {comm!r}")
        if threads is not None and not 1 <= integer("threads", threads) <= 1024:
            raise ValueError(f"threads must be from 1 to 1024, got {threads}")
        self._storage = storage or Storage()
        self._comm = comm
        self._fixed_threads = threads
        self._threads = threads or 0
        return self._storage._native, comm._native if comm else None, str(device)

    def _adopt(self, native: _native.Table) -> None:
        self._native = native
        self._dim: int = self._option("dim")
        self._name: str = self._option("name")
        self._device = native.device()
        # Why the next step must be refused, if a framework's backward pass could not raise.
        self._spoiled: str | None = None

    def _option(self, name: str) -> Any:
        return json.loads(self._native.options())[name]

    def _threads_for(self, ids: Array) -> int:
        """Tensors follow PyTorch's setting, and a step follows the call before it."""
        if self._fixed_threads is None:
            self._threads = threads_for(ids) if is_tensor(ids) else 0
        return self._threads

    def _call(self, method: Callable[..., None], bags: Bags, **more: Any) -> None:
        """Tensors on a GPU are read and written on PyTorch's current stream."""
        on_gpu = next(filter(is_on_gpu, (bags.ids, more.get("rows"))), None)
        stream = None if on_gpu is None else stream_on(on_gpu.device.index)
        method(bags.arguments | more, to_dlpack, self._threads_for(bags.ids), stream)

    def __repr__(self) -> str:
        device = "" if self._device == "cpu" else f", device={self._device!r}"
        return f"Table({self._dim}, name={self._name!r}, optimizer={self.optimizer}{device})"

    def __len__(self) -> int:
        """The rows of all ranks."""
        return self._native.size()

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Table cannot be pickled or copied; use its save and load, or plait.nn's")

    @property
    def dim(self) -> int:
        return self._dim

    @property
    def name(self) -> str:
        return self._name

    @property
    def device(self) -> str:
        """Where its lookups and updates run: "cpu" or "cuda:N"."""
        return self._device

    @property
    def optimizer(self) -> Optimizer:
        optimizer: Optimizer = from_json(self._option("optimizer"), Optimizer)
        return optimizer

    @property
    def steps(self) -> int:
        return self._native.steps()

    @property
    def lr(self) -> float:
        return self._native.lr()

    @lr.setter
    def lr(self, lr: float) -> None:
        self._native.set_lr(number("lr", lr))

    @property
    def admit_after(self) -> int | None:
        return self._native.admit_after()

    @admit_after.setter
    def admit_after(self, count: int | None) -> None:
        self._native.set_admit_after(_optional_integer("admit_after", count))

    def lookup(
        self,
        ids: Array,
        *,
        train: bool = True,
        timestamps: Array = None,
        offsets: Array = None,
        mode: Mode | None = None,
        weights: Array = None,
    ) -> Array:
        """The f32 rows of `ids`, with their shape plus `dim`. Training counts the ids and makes rows for them.

        `mode` pools the last axis of `ids` by "sum" or "mean". With `offsets`, B + 1 of them, the B bags are ranges of
        flat ids instead, and are summed by default. `timestamps` have the shape of `ids`, or only its first axes.
        """
        bags = Bags(ids, offsets=offsets, mode=mode, weights=weights)
        return like_callers(self._lookup(bags, train=train, timestamps=timestamps), ids)

    def _lookup(self, bags: Bags, *, train: bool, timestamps: Array, found: Array = None) -> Array:
        out = empty_like(bags.ids, (*bags.shape, self._dim), "float32")
        call = {"out": out.reshape(-1, self._dim), "train": bool(train), "timestamps": bags.times(timestamps)}
        self._call(self._native.lookup, bags, **call, found=found)
        return out

    def prefetch(self, ids: Array) -> None:
        """Start to read the rows of a coming lookup from disk, and to copy them to the table's GPU."""
        self._call(self._native.prefetch, Bags(ids))

    def accumulate(
        self, ids: Array, grads: Array, *, offsets: Array = None, mode: Mode | None = None, weights: Array = None
    ) -> None:
        """Add the gradient of a lookup with these arguments to what the next `step` applies."""
        self._accumulate(Bags(ids, offsets=offsets, mode=mode, weights=weights), grads)

    def _accumulate(self, bags: Bags, grads: Array, **more: Any) -> None:
        self._call(self._native.accumulate, bags, grads=bags.for_each_bag(grads, self._dim), **more)

    def _forward(self, bags: Bags, *, train: bool, timestamps: Array) -> tuple[Array, Array]:
        """A framework's lookup: the rows, and which ids had one, if some may not."""
        found = None if train and not self.admit_after else empty_like(bags.ids, (len(bags.arguments["ids"]),), "bool")
        return self._lookup(bags, train=train, timestamps=timestamps, found=found), found

    def _backward(self, bags: Bags, grads: Array, found: Array) -> None:
        """Averages over the ranks. A loss scaler makes infinite gradients on purpose, so they are the step's error."""
        try:
            self._accumulate(bags, grads, found=found, scale=1 / (self._comm.size if self._comm else 1))
        except _native.NonFiniteGradient as error:
            self._spoiled = str(error)

    @property
    def _has_gradients(self) -> bool:
        """Whether the next step has a gradient to apply or refuse. All ranks get the same answer, without a message."""
        return self._spoiled is not None or self._native.has_gradients()

    def _squared_gradient_norm(self) -> float:
        """Of what the next step would apply on all ranks, which all call it. Infinite if that step would be refused."""
        return math.inf if self._spoiled else self._native.squared_gradient_norm(self._threads)

    def step(self) -> None:
        """Update the rows that have gradients, and sweep if a sweep is due."""
        self._step(1)

    def _step(self, scale: float) -> None:
        if cause := self._spoiled:
            self.zero_grad()
            raise _native.NonFiniteGradient(f"{cause}. The step's gradients are dropped, and no row has changed")
        self._native.step(scale, self._threads)

    def zero_grad(self) -> None:
        """Drop the gradients accumulated since the last step. A step does so too."""
        self._native.zero_grad()
        self._spoiled = None

    def sweep(self) -> int:
        """Apply the eviction policy now, and return how many rows went."""
        return self._native.sweep(self._threads)

    def assign(self, ids: Array, rows: Array) -> None:
        """Give these ids these rows, such as pretrained ones. Any optimizer state that they have stays."""
        bags = Bags(ids)
        self._call(self._native.assign, bags, rows=bags.for_each_bag(rows, self._dim))

    @property
    def _fits_in_framework_files(self) -> bool:
        return not self._storage._has_disk and (self._comm is None or self._comm.size == 1)

    def _replace(self, ids: Array, rows: Array) -> None:
        """With what a framework's file holds, which is no optimizer state."""
        # If they are not valid, this table keeps its rows.
        Table(self._dim, optimizer=SGD(), device=self._device).assign(ids, rows)
        self._native.clear()
        self.assign(ids, rows)

    def export(self) -> tuple[Array, Array]:
        """All ids, ascending, and their rows, as NumPy arrays. Every rank gets those of all."""
        ids, rows = self._native.export()
        return ids.view("int64"), rows.view("float32").reshape(-1, self._dim)

    def save(self, folder: Folder, *, incremental: bool = False) -> None:
        """Replace the folder's checkpoint, atomically; or add what has changed since it was saved or loaded."""
        _native.save_tables(os.fspath(folder), [self._native], "", {}, bool(incremental))

    def stats(self) -> Stats:
        *counts, hits, misses, prefetched, admissions, evictions = self._native.stats()
        hit_rate = hits / (hits + misses) if misses else 1.0
        return Stats._make([*counts, hits, misses, prefetched, admissions, evictions, hit_rate])

    def device_stats(self) -> DeviceStats:
        return DeviceStats._make(self._native.device_stats())
