"""The calls of `torch.distributed`, made on a communicator."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from plait.comm import Communicator
from plait.distributed._sparse import all_reduce_sparse
from plait.distributed._uncompiled import uncompiled
from plait.distributed._work import Backlog, Work, is_plain, joined, readable, sizes_of

Tensors = Sequence[Tensor]

# By the values of PyTorch's enumeration, which are quicker to look up than its members.
_OPS = {
    int(getattr(dist.ReduceOp, "PRODUCT" if name == "prod" else name.upper())): name
    for name in ("sum", "prod", "max", "min", "avg", "band", "bor", "bxor", "premul_sum")
}

# Most methods also have a short form, with a bare tensor, and a root or an op in place of the options.


def _listed(tensors: Tensors | Tensor) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _blocks(lists: Any, partner: Tensors | Tensor) -> Any:
    """The one list of tensors, which is empty on ranks that have none."""
    return lists if isinstance(partner, Tensor) or not lists else lists[0]


def _is_async(opts: Any) -> bool:
    return getattr(opts, "asyncOp", True)


def _own_timeout(opts: Any, timeout: timedelta | None) -> timedelta | None:
    timeout = getattr(opts, "timeout", opts or timeout)
    return timeout if timeout is not None and timeout > timedelta() else None  # PyTorch's default is negative.


def _root(opts: Any, root: int) -> int:
    return root if opts is None else opts if isinstance(opts, int) else opts.rootRank


def _op_name(opts: Any, op: Any) -> str:
    op = getattr(opts, "reduceOp", op if opts is None or isinstance(opts, int) else opts)
    return "sum" if op is None else _OPS[int(getattr(op, "op", op))]


def _reduction(opts: Any, op: Any, tensor: Tensor) -> tuple[str, Tensor]:
    """The op, and what this rank brings to it."""
    name = _op_name(opts, op)
    if name != "premul_sum":
        return name, tensor
    _, factor = getattr(opts, "reduceOp", op or opts).__getstate__()
    return "sum", (tensor.detach() * factor).to(tensor.dtype)


def _counts_if_uneven(tensors: Tensors) -> list[int] | None:
    sizes = sizes_of(tensors)
    return sizes if len(set(sizes)) > 1 else None


@uncompiled
class Calls:
    """The methods that PyTorch's process groups and backends have in common.

    Every wait has the group's timeout. Of single calls, only a barrier may have its own.
    """

    _comm: Communicator
    _backlog: Backlog

    def getBackendName(self) -> str:
        return "plait"

    def set_timeout(self, timeout: timedelta) -> None:
        self._comm._native.set_timeout(timeout.total_seconds())

    def _get_sequence_number_for_group(self) -> int:
        return self._comm._native.rounds

    def shutdown(self) -> None:
        self._comm.close()

    def abort(self) -> None:
        self._comm.abort("its process group was aborted")

    def barrier(self, opts: Any = None, timeout: Any = None) -> Work:
        if (own := _own_timeout(opts, timeout)) is None:
            return self._work([]).of(self._comm.barrier(async_op=_is_async(opts)))
        return self._work([]).of(self._comm._track(self._comm._native.start_barrier(own.total_seconds()), None))

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names a rank that does not come. A backend is given options in place of the timeout."""
        self.barrier(timeout).wait()

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = None, timeout: Any = None, *, root: int = 0) -> Work:
        (tensor,), work = _listed(tensors), self._work(tensors)
        return work.of(self._comm.broadcast(work.writable(tensor), root=_root(opts, root), async_op=_is_async(opts)))

    def allreduce(
        self, tensors: Tensors | Tensor, opts: Any = None, timeout: Any = None, *, op: Any = None
    ) -> Work | None:
        tensors = _listed(tensors)
        is_simple = not (_is_async(opts) or self._backlog) and len(tensors) == 1 and is_plain(tensors[0])
        if not is_simple or (name := _op_name(opts, op)) == "premul_sum":
            return self.allreduce_coalesced(tensors, op if opts is None else opts)
        # A Work would cost more than a small call does, and PyTorch needs none for one that blocks.
        self._comm.all_reduce(tensors[0], op=name)
        return None

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        work, started = self._work(tensors), []
        for tensor in tensors:
            if tensor.is_sparse:
                all_reduce_sparse(self._comm, tensor, _op_name(opts, None))
                continue
            name, x = _reduction(opts, None, out := work.writable(tensor))
            started.append(self._comm.all_reduce(x, op=name, out=out, async_op=_is_async(opts)))
        return work.of(*started)

    def reduce(
        self, tensors: Tensors | Tensor, opts: Any = None, op: Any = None, timeout: Any = None, *, root: int = 0
    ) -> Work:
        (tensor,), work = _listed(tensors), self._work(tensors)
        out = work.writable(tensor)
        name, x = _reduction(opts, op, out)
        return work.of(self._comm.reduce(x, root=_root(opts, root), op=name, out=out, async_op=_is_async(opts)))

    def allgather(self, outputs: Any, inputs: Tensors | Tensor, opts: Any = None, timeout: Any = None) -> Work:
        blocks, (tensor,) = _blocks(outputs, inputs), _listed(inputs)
        work = self._work(blocks)
        out, counts = work.writable_as_one(blocks), _counts_if_uneven(blocks)
        return work.of(self._comm.all_gather(out, readable(tensor), counts=counts, async_op=_is_async(opts)))

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        blocks = [tensor for of_rank in outputs for tensor in of_rank]
        work = self._work(blocks)
        return work.of(self._comm.all_gather(work.writable_as_one(blocks), joined(inputs), async_op=_is_async(opts)))

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        work = self._work(outputs)
        pairs = zip(map(work.writable, outputs), map(readable, inputs), strict=True)
        return work.of(*(self._comm.all_gather(out, x, async_op=_is_async(opts)) for out, x in pairs))

    def gather(
        self, outputs: Any, inputs: Tensors | Tensor, opts: Any = None, timeout: Any = None, *, root: int = 0
    ) -> Work:
        blocks, (tensor,) = _blocks(outputs, inputs), _listed(inputs)
        work = self._work(blocks)
        out = work.writable_as_one(blocks) if blocks else None
        return work.of(self._comm.gather(out, readable(tensor), root=_root(opts, root), async_op=_is_async(opts)))

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        work, root = self._work(output), _root(opts, 0)
        out = work.writable(output) if root == self._comm.rank else None
        return work.of(self._comm.gather(out, readable(tensor), root=root, async_op=_is_async(opts)))

    def reduce_scatter(
        self, outputs: Tensors | Tensor, inputs: Any, opts: Any = None, timeout: Any = None, *, op: Any = None
    ) -> Work:
        (output,), blocks, work = _listed(outputs), _blocks(inputs, outputs), self._work(outputs)
        out, (name, x), counts = work.writable(output), _reduction(opts, op, joined(blocks)), _counts_if_uneven(blocks)
        return work.of(self._comm.reduce_scatter(out, x, op=name, counts=counts, async_op=_is_async(opts)))

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        work, started = self._work(outputs), []
        for output, tensor in zip(outputs, inputs, strict=True):
            name, x = _reduction(opts, None, readable(tensor))
            started.append(self._comm.reduce_scatter(work.writable(output), x, op=name, async_op=_is_async(opts)))
        return work.of(*started)

    def scatter(
        self, outputs: Tensors | Tensor, inputs: Any, opts: Any = None, timeout: Any = None, *, root: int = 0
    ) -> Work:
        (output,), blocks, work = _listed(outputs), _blocks(inputs, outputs), self._work(outputs)
        x = joined(blocks) if blocks else None
        return work.of(self._comm.scatter(work.writable(output), x, root=_root(opts, root), async_op=_is_async(opts)))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        work = self._work(outputs)
        out = work.writable_as_one(outputs)
        return self._exchange(work, out, joined(inputs), sizes_of(outputs), sizes_of(inputs), opts)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
        timeout: Any = None,
    ) -> Work:
        def counts(whole: Tensor, rows: Sequence[int]) -> list[int]:
            rows = rows or [len(whole) // self._comm.size] * self._comm.size
            if sum(rows) != len(whole):
                raise ValueError(f"all_to_all_single: splits of {[*rows]} do not make up a tensor's {len(whole)} rows")
            return [count * whole.shape[1:].numel() for count in rows]

        work = self._work(output)
        out, x = work.writable(output), readable(tensor)
        x = x.clone() if x.data_ptr() == out.data_ptr() else x
        return self._exchange(work, out, x, counts(out, output_rows), counts(x, input_rows), opts)

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        (tensor,) = tensors
        return self._work(tensors).of(self._comm.send(readable(tensor), peer, tag=tag, async_op=True))

    def recv(self, tensors: Tensors, peer: int | None, tag: int) -> Work:
        # It runs apart from the collectives, and so must not hold up their backlog.
        (tensor,), work = tensors, Work(tensors, Backlog())
        return work.of(self._comm.recv(work.writable(tensor), peer, tag=tag, async_op=True))

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    # Their names in older versions of PyTorch.
    gather_into_tensor = gather_single
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _work(self, outputs: Tensors | Tensor) -> Work:
        return Work(_listed(outputs), self._backlog)

    def _exchange(self, work: Work, out: Tensor, x: Tensor, received: list[int], sent: list[int], opts: Any) -> Work:
        return work.of(self._comm.all_to_all(out, x, send_counts=sent, recv_counts=received, async_op=_is_async(opts)))
