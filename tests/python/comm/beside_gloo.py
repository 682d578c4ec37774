"""A rank's program: each check runs on a "plait" group and on a Gloo one, and must give the same."""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

assert "plait" not in sys.modules
dist.init_process_group("plait")
RANK, SIZE = dist.get_rank(), dist.get_world_size()


def values(*shape):
    return (torch.arange(torch.Size(shape).numel()).view(shape) % 13 + RANK).float()


def collectives(group):
    for async_op in (False, True):

        def run(call, out, *arguments, async_op=async_op, **options):
            work = call(out, *arguments, group=group, async_op=async_op, **options)
            assert work is None or work.wait()
            assert work is None or group is gloo or work.is_completed()
            return out

        for op in (dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MIN, dist.ReduceOp.AVG):
            yield run(dist.all_reduce, values(300, 200), op)
        yield run(dist.all_reduce, values(4, 3).T.to(torch.cfloat))
        yield run(dist.broadcast, values(4, 3).T, 1)
        reduced = run(dist.reduce, values(5), 1)
        yield reduced if RANK == 1 else None
        yield run(dist.all_gather, [torch.empty(2, 3) for _ in range(SIZE)], values(2, 3))
        yield run(dist.all_gather_single, torch.empty(2 * SIZE, 3), values(2, 3))
        yield run(dist.reduce_scatter_single, torch.empty(3), values(3 * SIZE))
        yield run(dist.reduce_scatter, torch.empty(3), list(values(SIZE, 3)))
        yield run(dist.scatter, torch.empty(3), list(values(SIZE, 3)) if RANK == 0 else None, 0)
        gathered = [torch.empty(3) for _ in range(SIZE)] if RANK == 1 else None
        run(dist.gather, values(3), gathered, 1)
        yield gathered
        yield run(dist.all_to_all_single, torch.empty(SIZE, 2), values(SIZE, 2))
        yield run(dist.all_to_all_single, torch.empty(SIZE * RANK, 2), values(1, 2), [RANK] * SIZE, [0, 1])
        yield run(dist.all_to_all, list(torch.empty(SIZE, 2)), list(values(SIZE, 2)))


def unusual_forms(group):
    group.broadcast(x := values(1), 1).wait()
    group.allreduce(y := values(3), dist.ReduceOp.MAX).wait()
    group.reduce(z := values(3), 1, dist.ReduceOp.PRODUCT).wait()
    yield x, y, z if RANK == 1 else None
    dist.all_gather(unawaited := [torch.zeros(2) for _ in range(SIZE)], values(2), group, async_op=True)
    dist.barrier(group)
    yield unawaited
    dist.all_gather_coalesced(
        both := [[torch.empty(2), torch.empty(3)] for _ in range(SIZE)], [values(2), values(3)], group
    )
    yield both
    group.broadcast([pairs := values(3) * (1 + 2j)]).wait()
    yield pairs


def messages(group):
    peer, got = 1 - RANK, torch.empty(300, 200)
    operations = [dist.P2POp(dist.isend, values(300, 200), peer, group), dist.P2POp(dist.irecv, got, peer, group)]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    yield got
    yield dist.send(values(2), 0, group, tag=3) if RANK == 1 else dist.recv(torch.empty(2), None, group, tag=3)
    objects = [None] * SIZE
    dist.all_gather_object(objects, [RANK] * (RANK + 1), group)
    yield objects


def tensors_on_a_mesh(group):
    yield functional.all_reduce(values(3), "sum", group) + 0
    yield [x + 0 for x in functional.all_reduce_coalesced([values(3), values(2)], "max", group)]
    mesh = DeviceMesh.from_group(group, "cpu")
    sharded = distribute_tensor(values(5, 4), mesh, [Shard(0)])
    yield sharded.redistribute(mesh, [Shard(1)]).to_local()
    yield (sharded.T @ sharded).redistribute(mesh, [Replicate()]).to_local()
    folder = [tempfile.mkdtemp(dir=sys.argv[1])]
    dist.broadcast_object_list(folder, 0, group)
    checkpoint.save({"x": sharded}, checkpoint_id=folder[0], process_group=group)
    loaded = {"x": torch.zeros_like(sharded)}
    checkpoint.load(loaded, checkpoint_id=folder[0], process_group=group)
    yield loaded["x"].full_tensor()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 301), nn.Tanh(), nn.Linear(301, 301), nn.Tanh(), nn.Linear(301, 1))


def losses(model, steps=5):
    optimizer, data = torch.optim.SGD(model.parameters(), lr=0.05), torch.Generator().manual_seed(RANK)
    for _ in range(steps):
        x = torch.randn(8, 16, generator=data)
        loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def ddp(group):
    yield from losses(nn.parallel.DistributedDataParallel(network(), process_group=group, bucket_cap_mb=0.1))
    model = nn.parallel.DistributedDataParallel(network(), process_group=group, find_unused_parameters=True)
    model.register_comm_hook(group, default_hooks.allreduce_hook)
    with model.join():
        yield from losses(model, steps=3 + RANK)


def fsdp(group):
    for divisor in (None, 8):
        model, mesh = network(), DeviceMesh.from_group(group, "cpu")
        for module in (model[2], model):
            fully_shard(module, mesh=mesh)
            if divisor:
                module.set_gradient_divide_factor(divisor)
                # Gloo has no PREMUL_SUM.
                module.set_force_sum_reduction_for_comms(dist.get_backend(group) == "gloo")
        yield from losses(model)


gloo = dist.new_group(backend="gloo")
for check in (collectives, unusual_forms, messages, tensors_on_a_mesh, ddp, fsdp):
    ours, theirs = list(check(dist.group.WORLD)), list(check(gloo))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=lambda text, check=check: f"{check.__name__}: {text}")

import plait  # noqa: E402

with plait.comm.from_torch(gloo) as comm:
    comm.all_reduce(total := torch.tensor([RANK + 1]))
assert total.item() == 3

model = nn.parallel.DistributedDataParallel(network(), process_group=dist.new_group())
try:
    list(losses(model)) if RANK == 0 else dist.barrier(model.process_group)
except RuntimeError as error:
    assert "the ranks disagree" in str(error), error
    dist.destroy_process_group()
    os.write(1, b"passed\n")
