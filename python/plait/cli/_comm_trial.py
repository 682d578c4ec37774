"""One collective at one size: its arrays, its right answer and its time."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from plait import _native, comm
from plait.comm._arrays import Array, allocate, short_name

_REDUCTIONS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum, "avg": np.add}
_PERIOD = 251  # Of the values. As a prime, it shows a block that has moved.


@dataclass(frozen=True)
class _Shape:
    blocks_in: bool = False
    blocks_out: bool = False
    reduces: bool = False
    rooted: bool = False


_SHAPES = {
    "all_reduce": _Shape(reduces=True),
    "reduce": _Shape(reduces=True, rooted=True),
    "broadcast": _Shape(rooted=True),
    "all_gather": _Shape(blocks_out=True),
    "gather": _Shape(blocks_out=True, rooted=True),
    "reduce_scatter": _Shape(blocks_in=True, reduces=True),
    "scatter": _Shape(blocks_in=True, rooted=True),
    "all_to_all": _Shape(blocks_in=True, blocks_out=True),
    "sendrecv": _Shape(),
}
_TYPES = ["f16", "bf16", "f32", "f64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]


@dataclass(frozen=True)
class Workload:
    operation: str
    dtype: str
    op: str
    root: int
    registered: bool

    def __post_init__(self) -> None:
        choices = {
            "OPERATION": (self.operation, [*_SHAPES]),
            "-d": (short_name(self.dtype), _TYPES),
            "-o": (self.op, [*_REDUCTIONS]),
        }
        for name, (given, known) in choices.items():
            if given not in known:
                raise ValueError(f"{name} must be one of {', '.join(known)}; got {given!r}")

    @property
    def shape(self) -> _Shape:
        return _SHAPES[self.operation]

    def shown(self) -> tuple[str, int]:
        return self.op if self.shape.reduces else "none", self.root if self.shape.rooted else -1

    def bus_factor(self, ranks: int) -> float:
        if self.operation == "all_reduce":
            return 2 * (ranks - 1) / ranks
        return (ranks - 1) / ranks if self.shape.blocks_in or self.shape.blocks_out else 1


class Trial:
    """Broadcast is always in place, and all_to_all and sendrecv never are."""

    def __init__(self, world: comm.Communicator, workload: Workload, size: int, *, in_place: bool) -> None:
        self._world, self._workload = world, workload
        operation, shape, rank = workload.operation, workload.shape, world.rank
        self._is_bf16 = short_name(workload.dtype) == "bf16"  # NumPy holds its bits.
        dtype = "uint16" if self._is_bf16 else short_name(workload.dtype)
        blocks, width = world.size if shape.blocks_in or shape.blocks_out else 1, _native.element_bytes(dtype)
        self.count = count = size // width // blocks
        self.bytes = count * blocks * width

        def make(has_blocks: bool) -> Array:
            memory = world._native.empty if workload.registered else partial(np.zeros, dtype=np.uint8)
            return allocate(count * (blocks if has_blocks else 1), dtype, memory)

        if operation == "broadcast" or (in_place and operation not in ("all_to_all", "sendrecv")):
            whole = make(True)
            own = whole[rank * count : (rank + 1) * count] if blocks > 1 else whole
            self._x, self._out = (whole if shape.blocks_in else own), (whole if shape.blocks_out else own)
        else:
            self._x, self._out = make(shape.blocks_in), make(shape.blocks_out)
        self._x[:] = self._stored(self._values(rank, 0, len(self._x)))

        if operation == "sendrecv":
            after, before = (rank + 1) % world.size, (rank - 1) % world.size
            batch = _native.Messages([(self._x, after, 0)], [(self._out, before, 0)])
            self._time = partial(world._native.time_exchange, batch)
            return
        self._call = _native.Call(operation, self._out, self._x, workload.op, workload.root)
        if self._is_bf16:
            self._call.view_as_bf16()
        plan = world._native.plan(self._call, None)
        self._time = partial(plan.time) if workload.registered else partial(world._native.time, self._call)

    def count_wrong(self) -> int:
        """On all ranks. It must come before `time`, which may reduce in place."""
        self._time(1)
        expected = self._expected()
        return int(self._total(0 if expected is None else int(np.count_nonzero(self._out != self._stored(expected)))))

    def time(self, warm_up: int, calls: int) -> float:
        """The seconds of a call, averaged over the ranks."""
        if warm_up:
            self._time(warm_up)
        self._world.barrier()
        return self._total(self._time(calls)) / self._world.size

    def _total(self, own: float) -> float:
        total = np.array([own], np.float64)
        self._world.all_reduce(total)
        return float(total[0])

    def _values(self, rank: int, start: int, count: int) -> NDArray[np.int32]:
        """Part of a rank's input. Few ranks differ from the op's identity, so every type holds the result exactly."""
        places = (np.arange(_PERIOD, dtype=np.int32) + start) % _PERIOD
        values = (places + 7 * rank) % 11
        if self._workload.shape.reduces:
            values = np.where((places + rank) % self._world.size < 2, values, int(self._workload.op == "prod"))
        return np.resize(values, count)

    def _expected(self) -> Array:
        rank, size, count, workload = self._world.rank, self._world.size, self.count, self._workload
        if workload.operation in ("reduce", "gather") and rank != workload.root:
            return None
        part = partial(self._values, start=rank * count % _PERIOD if workload.shape.blocks_in else 0, count=count)
        if workload.shape.blocks_out:
            return np.concatenate([part(peer) for peer in range(size)])
        if not workload.shape.reduces:
            return part(workload.root if workload.shape.rooted else (rank - 1) % size)
        total = part(0)
        for peer in range(1, size):
            total = _REDUCTIONS[workload.op](total, part(peer))
        return total / size if workload.op == "avg" else total

    def _stored(self, values: Array) -> Array:
        if not self._is_bf16:
            return values.astype(self._x.dtype)
        bits = values.astype(np.float32).view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
