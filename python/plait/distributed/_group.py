"""A process group whose collectives are a communicator's."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from plait.comm._starting import over_store
from plait.distributed._work import Work, is_plain, joined, readable

Tensors = Sequence[Tensor]

# By the values of PyTorch's enumeration, which are quicker to look up than its members.
_OPS = {
    int(getattr(dist.ReduceOp, "PRODUCT" if name == "prod" else name.upper())): name
    for name in ("sum", "prod", "max", "min", "avg", "band", "bor", "bxor", "premul_sum")
}


def _is_async(opts: Any) -> bool:
    return getattr(opts, "asyncOp", True)


def _root(opts: Any) -> int:
    return getattr(opts, "rootRank", 0)


def _op(opts: Any) -> str:
    return "sum" if opts is None else _OPS[int(opts.reduceOp.op)]


def _reduction(opts: Any, tensor: Tensor) -> tuple[str, Tensor]:
    """The op, and what this rank brings to it."""
    op = _op(opts)
    if op == "premul_sum":
        return "sum", (tensor.detach() * opts.reduceOp.__getstate__()[1]).to(tensor.dtype)
    return op, tensor


def _sizes(tensors: Tensors) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _counts_if_uneven(tensors: Tensors) -> list[int] | None:
    sizes = _sizes(tensors)
    return sizes if len(set(sizes)) > 1 else None


# The base's methods have overloads that only C++ needs.
# mypy: disable-error-code="override, assignment"
class Group(dist.ProcessGroup):
    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._comm = over_store(store, rank, size, timeout.total_seconds())
        self._name = self._description = ""

    def getBackendName(self) -> str:
        return "plait"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def shutdown(self) -> None:
        self._comm.close()

    def abort(self) -> None:
        self._comm.abort("its process group was aborted")

    def barrier(self, opts: Any = None) -> Work:
        return Work([]).of(self._comm.barrier(async_op=_is_async(opts)))

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        (tensor,), work = tensors, Work(tensors)
        return work.of(self._comm.broadcast(work.writable(tensor), root=_root(opts), async_op=_is_async(opts)))

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Work | None:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        if _is_async(opts) or len(tensors) != 1 or not is_plain(tensors[0]) or (op := _op(opts)) == "premul_sum":
            return self.allreduce_coalesced(tensors, opts)
        # A Work would cost more than a small call does, and PyTorch needs none for one that blocks.
        self._comm.all_reduce(tensors[0], op=op)
        return None

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        work, started = Work(tensors), []
        for out in map(work.writable, tensors):
            op, x = _reduction(opts, out)
            started.append(self._comm.all_reduce(x, op=op, out=out, async_op=_is_async(opts)))
        return work.of(*started)

    def reduce(self, tensors: Tensors, opts: Any = None) -> Work:
        (tensor,), work = tensors, Work(tensors)
        out = work.writable(tensor)
        op, x = _reduction(opts, out)
        return work.of(self._comm.reduce(x, root=_root(opts), op=op, out=out, async_op=_is_async(opts)))

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        (blocks,), (tensor,) = outputs, inputs
        work = Work(blocks)
        out, counts = work.writable_as_one(blocks), _counts_if_uneven(blocks)
        return work.of(self._comm.all_gather(out, readable(tensor), counts=counts, async_op=_is_async(opts)))

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        work = Work(outputs)
        pairs = zip(map(work.writable, outputs), map(readable, inputs), strict=True)
        return work.of(*(self._comm.all_gather(out, x, async_op=_is_async(opts)) for out, x in pairs))

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        (tensor,), blocks = inputs, outputs[0] if outputs else []
        work = Work(blocks)
        out = work.writable_as_one(blocks) if blocks else None
        return work.of(self._comm.gather(out, readable(tensor), root=_root(opts), async_op=_is_async(opts)))

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        (output,), (blocks,), work = outputs, inputs, Work(outputs)
        out, (op, x), counts = work.writable(output), _reduction(opts, joined(blocks)), _counts_if_uneven(blocks)
        return work.of(self._comm.reduce_scatter(out, x, op=op, counts=counts, async_op=_is_async(opts)))

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        work, started = Work(outputs), []
        for output, tensor in zip(outputs, inputs, strict=True):
            op, x = _reduction(opts, readable(tensor))
            started.append(self._comm.reduce_scatter(work.writable(output), x, op=op, async_op=_is_async(opts)))
        return work.of(*started)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        (output,), work = outputs, Work(outputs)
        x = joined(inputs[0]) if inputs and inputs[0] else None
        return work.of(self._comm.scatter(work.writable(output), x, root=_root(opts), async_op=_is_async(opts)))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        work = Work(outputs)
        return self._exchange(
            work, work.writable_as_one(outputs), joined(inputs), _sizes(outputs), _sizes(inputs), opts
        )

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: Sequence[int], input_rows: Sequence[int], opts: Any = None
    ) -> Work:
        def counts(whole: Tensor, rows: Sequence[int]) -> list[int] | None:
            if not rows:
                return [whole.numel() // self._comm.size] * self._comm.size if output_rows or input_rows else None
            return [count * whole.shape[1:].numel() for count in rows]

        work = Work([output])
        out, x = work.writable(output), readable(tensor)
        x = x.clone() if x.data_ptr() == out.data_ptr() else x
        return self._exchange(work, out, x, counts(out, output_rows), counts(x, input_rows), opts)

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        (tensor,) = tensors
        return Work(tensors).of(self._comm.send(readable(tensor), peer, tag=tag, async_op=True))

    def recv(self, tensors: Tensors, peer: int | None, tag: int) -> Work:
        (tensor,), work = tensors, Work(tensors)
        return work.of(self._comm.recv(work.writable(tensor), peer, tag=tag, async_op=True))

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    # The names before PyTorch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _exchange(
        self, work: Work, out: Tensor, x: Tensor, received: list[int] | None, sent: list[int] | None, opts: Any
    ) -> Work:
        return work.of(self._comm.all_to_all(out, x, send_counts=sent, recv_counts=received, async_op=_is_async(opts)))
