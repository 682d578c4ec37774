"""Collectives on CUDA arrays."""

import functools
import signal
from datetime import timedelta

import pytest
import torch

from comm.gpus import RANKS, needs_two_gpus, on_gpus, to_gpu, use_gpu
from comm.ranks import python_ranks
from devices import needs_real_gpu, needs_stand_in
from plait.comm import CommError
from plait.distributed._group import Group

REDUCTIONS = {"sum": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}


def numbers(rank, count, dtype=torch.float32):
    """They are small and whole, so every order of a reduction gives the same."""
    return torch.randint(0, 4, (count,), generator=torch.Generator().manual_seed(rank)).to(dtype)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "int64", "half", "bfloat16", "float", "double"])
def test_cuda_reductions(dtype):
    inputs = [numbers(rank, 12 * RANKS, getattr(torch, dtype)) for rank in range(RANKS)]

    def body(comm):
        for op, join in REDUCTIONS.items():
            expected, x = functools.reduce(join, inputs), to_gpu(inputs[comm.rank])
            everywhere, at_root, own = (to_gpu(torch.zeros_like(expected)) for _ in range(3))
            comm.all_reduce(x, op=op, out=everywhere)
            comm.reduce(x, op=op, out=at_root, root=RANKS - 1)
            comm.reduce_scatter(own[:12], x, op=op)
            assert torch.equal(x.cpu(), inputs[comm.rank])
            assert torch.equal(everywhere.cpu(), expected)
            assert torch.equal(at_root.cpu(), expected if comm.rank == RANKS - 1 else torch.zeros_like(expected))
            assert torch.equal(own[:12].cpu(), expected.chunk(RANKS)[comm.rank])
        comm.all_reduce(x := to_gpu(torch.full((3,), 6.0 * (1 + comm.rank))), op="avg")
        assert x.tolist() == pytest.approx([3 * (1 + RANKS)] * 3)

    on_gpus(body)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("counts", [None, [5, 0, 3], [2, 7, 4]], ids=str)
def test_cuda_gathers_and_scatters(counts, in_place):
    sizes, root = (counts or [4] * 3)[:RANKS], RANKS - 1
    # Uneven blocks lie in reverse, with gaps.
    offsets = [8 * (RANKS - 1 - rank) if counts else 4 * rank for rank in range(RANKS)]
    blocks = [slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True)]
    cut = {"counts": sizes, "offsets": offsets} if counts else {}
    wholes = [10 * rank + numbers(rank, (8 if counts else 4) * RANKS) for rank in range(RANKS)]

    def body(comm):
        own = blocks[comm.rank]

        def arrays():
            whole = to_gpu(wholes[comm.rank])
            return whole, whole[own] if in_place else to_gpu(wholes[comm.rank][own])

        gathered = wholes[comm.rank].clone()
        for rank, block in enumerate(blocks):
            gathered[block] = wholes[rank][block]
        whole, part = arrays()
        comm.all_gather(whole, part, **cut)
        assert torch.equal(whole.cpu(), gathered)
        whole, part = arrays()
        comm.gather(whole if comm.rank == root else None, part, root=root, **cut)
        assert torch.equal(whole.cpu(), gathered if comm.rank == root else wholes[comm.rank])
        whole, part = arrays()
        comm.scatter(part, whole if comm.rank == root else None, root=root, **cut)
        assert torch.equal(part.cpu(), wholes[root][own])
        whole, part = arrays()
        comm.reduce_scatter(part, whole, **cut)
        assert torch.equal(part.cpu(), sum(wholes)[own])

    on_gpus(body)


def test_cuda_broadcasts_all_to_alls_and_messages():
    counts = [[(2 * sender + receiver + 3) % 4 for receiver in range(RANKS)] for sender in range(RANKS)]
    inputs = [100 * rank + torch.arange(sum(counts[rank]), dtype=torch.int16) for rank in range(RANKS)]

    def body(comm):
        rank, before, after = comm.rank, (comm.rank - 1) % RANKS, (comm.rank + 1) % RANKS
        first, second = (to_gpu(torch.zeros(count)) for count in (3, 5))
        sends = [(to_gpu(numbers(rank, count)), after) for count in (3, 0, 5)]
        comm.batch_send_recv(sends=sends, recvs=[(first, before), (first[:0], before), (second, before)])
        assert (first.tolist(), second.tolist()) == (numbers(before, 3).tolist(), numbers(before, 5).tolist())

        comm.broadcast(x := to_gpu(numbers(rank, 9, torch.int16)), root=RANKS - 1)
        assert torch.equal(x.cpu(), numbers(RANKS - 1, 9, torch.int16))
        expected = torch.cat([each.split(counts[sender])[rank] for sender, each in enumerate(inputs)])
        work = comm.all_to_all(out := to_gpu(0 * expected), to_gpu(inputs[rank]), counts=counts, async_op=True)
        work.wait()
        assert work.done()
        assert torch.equal(out.cpu(), expected)
        comm.all_to_all(out := to_gpu(torch.zeros(RANKS)), to_gpu(10.0 * rank + torch.arange(RANKS)))
        assert out.tolist() == [10 * sender + rank for sender in range(RANKS)]
        if rank == 1:
            comm.send(to_gpu(torch.tensor([7.0, 8, 9])), 0)
        elif rank == 0 and RANKS > 1:
            assert (comm.recv(first, 1), first.tolist()) == (1, [7, 8, 9])

    on_gpus(body)


def test_cuda_calls_that_cannot_be_count_as_never_made():
    def body(comm):
        x = to_gpu(torch.ones(2, dtype=torch.int32))
        for error, words, call in [
            (
                ValueError,
                "x must be on cuda:. like the rest, got an array on the CPU",
                lambda: comm.all_reduce(x.cpu(), out=x),
            ),
            (TypeError, "op bor of int32 is not supported on a GPU", lambda: comm.all_reduce(x, op="bor")),
            (TypeError, "op sum of int16 is not supported on a GPU", lambda: comm.all_reduce(x.short())),
            (ValueError, "strict communicator cannot reduce floats", lambda: comm.all_reduce(x.float())),
            (ValueError, "needs a peer, and tag 0", lambda: comm.send(x, 0, tag=1)),
            (ValueError, "needs a peer, and tag 0", lambda: comm.recv(x)),
            (ValueError, "plan: the arrays must be on the CPU", lambda: comm.plan("all_reduce", x)),
        ]:
            with pytest.raises(error, match=words):
                call()
        comm.all_reduce(x)
        assert x.tolist() == [RANKS] * 2
        if RANKS > 1:
            use_gpu((comm.rank + 1) % RANKS)
            with pytest.raises(ValueError, match=f"must be on cuda:{comm.rank} like those of this communicator's"):
                comm.all_reduce(to_gpu(torch.ones(2, dtype=torch.int32)))

    on_gpus(body, strict=True)


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (lambda comm, x: comm.all_reduce(x), lambda comm, x: comm.all_reduce(x[1:]), "count=4.*on a GPU.*count=3"),
        (lambda comm, x: comm.all_reduce(x), lambda comm, x: comm.all_reduce(x.cpu()), r"on a GPU, but .*sum\)$"),
        (lambda comm, x: comm.send(x, 1), lambda comm, x: comm.recv(x.cpu(), 0), r"send.* on a GPU, but .*tag=0\)$"),
        (lambda comm, x: comm.all_reduce(x), lambda comm, x: comm.all_reduce(x), "ranks 0 and 1 both use the one at"),
    ],
    ids=["counts", "devices", "messages", "one GPU"],
)
def test_cuda_ranks_that_disagree_or_share_a_gpu_write_nothing(first, second, words):
    def body(comm):
        use_gpu(0)
        x = to_gpu(torch.full((4,), 1.0 + comm.rank))
        with pytest.raises(CommError, match=words):
            (first, second)[comm.rank](comm, x)
        assert x.tolist() == [1 + comm.rank] * 4

    on_gpus(body, ranks=2)


@needs_two_gpus
@needs_stand_in
def test_cuda_transfers_that_never_end_time_out(monkeypatch):
    monkeypatch.setenv("STAND_IN_NCCL_STALLS", "1")

    def body(comm):
        comm._native.set_timeout(0.3)
        with pytest.raises(CommError, match=r"all_reduce: .*did not .* within the timeout of 0\.3 s"):
            comm.all_reduce(to_gpu(torch.ones(2)))

    on_gpus(body)


REDUCE_WITHOUT_TORCH = """
import ctypes, numpy, plait
comm = plait.comm.init(timeout=60)
capsule = numpy.ones(4).__dlpack__()
open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
tensor = open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
(ctypes.c_int32 * 2).from_address(tensor + 8)[:] = 2, comm.rank  # It is on this rank's GPU.
try:
    comm.all_reduce(capsule)
except plait.Error as error:
    print(error)
"""


@needs_stand_in
def test_cuda_rank_that_dies_within_nccl_is_named():
    with python_ranks(3, REDUCE_WITHOUT_TORCH, STAND_IN_GPUS="3", STAND_IN_NCCL_LAST_RANK_DIES_IN="1") as ranks:
        assert [rank.communicate(timeout=30)[0] for rank in ranks[:2]] == [
            "all_reduce: rank 2 has died, or exited early\n"
        ] * 2
        assert ranks[2].wait() == -signal.SIGKILL


def test_cuda_needs_nccl_even_for_one_rank():
    with python_ranks(1, REDUCE_WITHOUT_TORCH, PLAIT_NCCL_LIBRARY="missing.so") as (rank,):
        (line,) = rank.communicate(timeout=60)[0].splitlines()
    assert line.startswith("NCCL cannot be loaded (install it, or set PLAIT_NCCL_LIBRARY to its path): missing.so")


@needs_real_gpu
def test_cuda_tensors_are_refused_by_the_torch_backend():
    group = Group(torch.distributed.HashStore(), 0, 1, timedelta(seconds=30))
    with pytest.raises(ValueError, match="takes CPU tensors, got one on cuda:0"):
        group.allreduce([torch.ones(1, device="cuda:0")])


@needs_real_gpu
def test_cuda_calls_keep_their_place_in_pytorchs_stream():
    def body(comm):
        x, out = to_gpu(torch.zeros(RANKS << 20)), to_gpu(torch.zeros(RANKS << 20))
        comm.all_to_all(out, x)
        with torch.cuda.device(comm.rank), torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(400_000_000)
            work = comm.all_to_all(out, x.add_(3), async_op=True)
            doubled = 2 * out
            assert not work.done()
            assert doubled.unique().tolist() == [6]
            assert work.done()
            with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="no CUDA graph can capture"):
                comm.all_reduce(x.add_(1))

    on_gpus(body, ranks=1)
