"""A group of ranks, and the calls that they make together."""

import operator
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal, Self, overload

from plait import _native
from plait._closing import close_when_dropped
from plait.comm._arrays import Array, DType, allocate, share
from plait.comm._work import InFlight, Plan, Work

Counts = Iterable[int] | None
Message = tuple[Array, int | None] | tuple[Array, int | None, int]

_ANY_RANK = -1


def _numbers(name: str, values: Counts) -> list[int]:
    try:
        return [] if values is None else list(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{name} must be a list of integers, got {values!r}") from None


class Communicator:
    """A group of ranks, from `init`, `join`, `from_torch` or `split`.

    All ranks make the same collective calls in the same order. With `async_op`, a call returns a `Work` at once.
    A bad argument raises `ValueError` or `TypeError`, and the call counts as never made. Anything else raises
    `CommError` on every rank, after which the communicator refuses all calls.

    Calls on CUDA arrays go through NCCL, on PyTorch's current stream. With `async_op`, such a call returns once the
    other ranks have made theirs and it is queued.
    """

    def __init__(self, native: _native.Communicator) -> None:
        self._native = native
        self._share = share
        self._in_flight = InFlight()
        close_when_dropped(self, partial(native.close, False), self._in_flight)

    def __repr__(self) -> str:
        return f"<plait.comm.Communicator: rank {self.rank} of {self.size}>"

    def __deepcopy__(self, memo: object) -> Self:
        """Copies of a model share their communicator."""
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._native.close(kind is None)

    @property
    def rank(self) -> int:
        return self._native.rank

    @property
    def size(self) -> int:
        return self._native.size

    @property
    def hosts(self) -> list[list[int]]:
        """The ranks on each host."""
        return self._native.hosts

    def barrier(self, *, async_op: bool = False) -> Work | None:
        return self._run(self._call("barrier", None, None), async_op)

    def broadcast(self, x: Array, *, root: int = 0, async_op: bool = False) -> Work | None:
        """Copy the root's `x` into every rank's."""
        return self._run(self._call("broadcast", x, x, root=root), async_op)

    def all_reduce(self, x: Array, *, op: str = "sum", out: Array = None, async_op: bool = False) -> Work | None:
        """Reduce every rank's `x`, in place unless `out` is given."""
        return self._run(self._call("all_reduce", x if out is None else out, x, op), async_op)

    def reduce(
        self, x: Array, *, root: int = 0, op: str = "sum", out: Array = None, async_op: bool = False
    ) -> Work | None:
        """Like `all_reduce`, but only the root's array is written."""
        return self._run(self._call("reduce", x if out is None else out, x, op, root), async_op)

    def all_gather(
        self, out: Array, x: Array, *, counts: Counts = None, offsets: Counts = None, async_op: bool = False
    ) -> Work | None:
        """Rank i's `x` becomes block i of every `out`. Blocks are equal and consecutive, unless told otherwise."""
        return self._run(self._call("all_gather", out, x, counts=counts, offsets=offsets), async_op)

    def gather(
        self,
        out: Array,
        x: Array,
        *,
        root: int = 0,
        counts: Counts = None,
        offsets: Counts = None,
        async_op: bool = False,
    ) -> Work | None:
        """Like `all_gather`, for the root alone. Other ranks may pass None for `out`."""
        return self._run(self._call("gather", out, x, root=root, counts=counts, offsets=offsets), async_op)

    def reduce_scatter(
        self,
        out: Array,
        x: Array,
        *,
        op: str = "sum",
        counts: Counts = None,
        offsets: Counts = None,
        async_op: bool = False,
    ) -> Work | None:
        """Rank i's `out` becomes the reduction of block i of every `x`."""
        return self._run(self._call("reduce_scatter", out, x, op, counts=counts, offsets=offsets), async_op)

    def scatter(
        self,
        out: Array,
        x: Array,
        *,
        root: int = 0,
        counts: Counts = None,
        offsets: Counts = None,
        async_op: bool = False,
    ) -> Work | None:
        """Rank i's `out` becomes block i of the root's `x`. Other ranks may pass None for `x`."""
        return self._run(self._call("scatter", out, x, root=root, counts=counts, offsets=offsets), async_op)

    def all_to_all(
        self,
        out: Array,
        x: Array,
        *,
        send_counts: Counts = None,
        recv_counts: Counts = None,
        send_offsets: Counts = None,
        recv_offsets: Counts = None,
        counts: Iterable[Iterable[int]] | None = None,
        async_op: bool = False,
    ) -> Work | None:
        """Block j of rank i's `x` becomes block i of rank j's `out`.

        For uneven blocks, give this rank's `send_counts` and `recv_counts`, or the matrix that all ranks share:
        `counts[i][j]` elements go from rank i to rank j.
        """
        call = self._call("all_to_all", out, x)
        self._cut_exchange(call, send_counts, recv_counts, send_offsets, recv_offsets, counts)
        return self._run(call, async_op)

    def send(self, x: Array, peer: int, *, tag: int = 0, async_op: bool = False) -> Work | None:
        """Wait for the peer to receive `x`. Messages with one tag arrive in order."""
        return self.batch_send_recv(sends=[(x, peer, tag)], async_op=async_op)

    @overload
    def recv(self, out: Array, peer: int | None = None, *, tag: int = 0, async_op: Literal[False] = False) -> int: ...
    @overload
    def recv(self, out: Array, peer: int | None = None, *, tag: int = 0, async_op: Literal[True]) -> Work: ...
    def recv(self, out: Array, peer: int | None = None, *, tag: int = 0, async_op: bool = False) -> int | Work:
        """Receive from `peer`, or from any rank, and return the sender."""
        batch = self._messages([], [(out, peer, tag)])
        return self._track(self._native.start_exchange(batch), batch) if async_op else self._native.exchange(batch)

    def batch_send_recv(
        self, *, sends: Iterable[Message] = (), recvs: Iterable[Message] = (), async_op: bool = False
    ) -> Work | None:
        """Each item is (array, peer) or (array, peer, tag). None of them waits for another."""
        batch = self._messages(sends, recvs)
        if async_op:
            return self._track(self._native.start_exchange(batch), batch)
        self._native.exchange(batch)
        return None

    def empty(self, shape: int | Sequence[int], dtype: DType) -> Array:
        """An array that ranks on this host read directly, with no copy through staging. It starts as zeros.

        It is a tensor if `dtype` is PyTorch's or one that NumPy lacks, and otherwise a NumPy array.
        """
        return allocate(shape, dtype, self._native.empty)

    def plan(
        self,
        operation: str,
        out: Array = None,
        x: Array = None,
        *,
        scratch: Array = None,
        op: str = "sum",
        root: int = 0,
        counts: Counts | Iterable[Iterable[int]] = None,
        offsets: Counts = None,
        send_counts: Counts = None,
        recv_counts: Counts = None,
        send_offsets: Counts = None,
        recv_offsets: Counts = None,
    ) -> Plan:
        """Prepare the collective method of that name, on all ranks together. With one array, it is in place.

        `scratch` must hold what `resources` says. Without it, the plan uses the communicator's.
        """
        x = out if x is None and operation in ("broadcast", "all_reduce", "reduce") else x
        exchange = (send_counts, recv_counts, send_offsets, recv_offsets)
        if operation == "all_to_all" and offsets is None:
            call = self._call(operation, out, x)
            self._cut_exchange(call, *exchange, counts)
        elif operation != "all_to_all" and all(each is None for each in exchange):
            call = self._call(operation, out, x, op, root, counts, offsets)
        else:
            raise ValueError("plan: all_to_all, and nothing else, has separate counts and offsets to send and receive")
        return Plan(self._native.plan(call, share(scratch)), call, self._in_flight, self, [out, x, scratch])

    def split(self, color: int | None, *, key: int = 0) -> "Communicator | None":
        """The ranks of one colour, ordered by key and then by rank. Every rank calls it; None joins no group."""
        native = self._native.split(color, key)
        return None if native is None else Communicator(native)

    def close(self) -> None:
        """Wait for the collectives under way, and leave. Peers that still need this rank then fail."""
        self._native.close(True)

    def abort(self, reason: str) -> None:
        """Leave at once, and make the other ranks fail with this reason."""
        self._native.abort(reason)

    def _call(
        self,
        operation: str,
        out: Array,
        x: Array,
        op: str = "sum",
        root: int = 0,
        counts: Any = None,
        offsets: Counts = None,
    ) -> _native.Call:
        shared = self._share(out)
        call = _native.Call(operation, shared, shared if x is out else self._share(x), op, root)
        if counts is not None or offsets is not None:
            cut = call.cut_input if operation.endswith("scatter") else call.cut_output
            cut(_numbers("counts", counts), _numbers("offsets", offsets))
        return call

    def _messages(self, sends: Iterable[Message], recvs: Iterable[Message]) -> _native.Messages:
        def complete(array: Array, peer: int | None, tag: int = 0) -> tuple[Array, int, int]:
            if peer == _ANY_RANK:
                raise ValueError(f"peer must be a rank, or for a receive from any, None; got {peer}")
            return self._share(array), _ANY_RANK if peer is None else peer, tag

        return _native.Messages([complete(*send) for send in sends], [complete(*recv) for recv in recvs])

    def _cut_exchange(
        self,
        call: _native.Call,
        send_counts: Counts,
        recv_counts: Counts,
        send_offsets: Counts,
        recv_offsets: Counts,
        matrix: Any,
    ) -> None:
        uneven = any(each is not None for each in (send_counts, recv_counts, send_offsets, recv_offsets))
        if uneven and matrix is not None:
            raise ValueError("all_to_all: counts takes the place of the counts and offsets to send and receive")
        if uneven:
            call.cut_input(_numbers("send_counts", send_counts), _numbers("send_offsets", send_offsets))
            call.cut_output(_numbers("recv_counts", recv_counts), _numbers("recv_offsets", recv_offsets))
        elif matrix is not None:
            flat = [count for row in matrix for count in _numbers("each row of counts", row)]
            call.cut_both(flat, self.rank, self.size)

    def _run(self, call: _native.Call, async_op: bool) -> Work | None:
        if async_op:
            return self._track(self._native.start(call), call)
        self._native.run(call)
        return None

    def _track(self, work: _native.Work, arrays: object) -> Work:
        return self._in_flight.track(work, arrays, self)
