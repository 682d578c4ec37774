"""A rank's program: each check runs on a "plait" group and on a Gloo one, and must give the same."""

import os
import sys
import tempfile
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

assert "plait" not in sys.modules
dist.init_process_group("plait")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
# Older versions keep a backend that is written in Python from their dispatcher.
IS_DISPATCHED = isinstance(dist.group.WORLD._get_backend(torch.device("cpu")), torch._C._distributed_c10d.Backend)


def spelled(*names):
    """The functions with these names that this version of PyTorch has."""
    return [getattr(dist, name) for name in names if hasattr(dist, name)]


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
        for call in spelled("all_gather_single", "all_gather_into_tensor"):
            yield run(call, torch.empty(2 * SIZE, 3), values(2, 3))
        for call in spelled("reduce_scatter_single", "reduce_scatter_tensor"):
            yield run(call, torch.empty(3), values(3 * SIZE))
        for call in spelled("gather_single", "gather_into_tensor"):
            whole = torch.empty(SIZE, 3, 2).mT if RANK == 1 else None
            if group is gloo:  # It takes only lists.
                run(dist.gather, values(2, 3), parts := [torch.empty(2, 3) for _ in range(SIZE)] * RANK or None, 1)
                whole = parts and torch.stack(parts)
            else:
                run(call, values(2, 3), whole, 1)
            yield whole
        yield run(dist.reduce_scatter, torch.empty(3), list(values(SIZE, 3)))
        yield run(dist.scatter, torch.empty(3), list(values(SIZE, 3)) if RANK == 0 else None, 0)
        gathered = [torch.empty(3) for _ in range(SIZE)] if RANK == 1 else None
        run(dist.gather, values(3), gathered, 1)
        yield gathered
        yield run(dist.all_to_all_single, torch.empty(SIZE, 2), values(SIZE, 2))
        yield run(dist.all_to_all_single, torch.empty(SIZE * RANK, 2), values(1, 2), [RANK] * SIZE, [0, 1])
        if group is gloo:  # Only its newer versions take lists.
            yield list(run(dist.all_to_all_single, torch.empty(SIZE, 2), values(SIZE, 2)))
        else:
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
    dist.all_reduce_coalesced(several := [values(2), values(3)], group=group, async_op=True).wait()
    yield several
    if torch.__version__ >= "2.9":  # Before that, Gloo refuses it.
        group.broadcast([pairs := values(3) * (1 + 2j)]).wait()
        yield pairs


def sparse_sums(group):
    repeated = torch.sparse_coo_tensor([[4, RANK, 4]], values(3, 2), (5, 2), check_invariants=True)
    for tensor in (repeated, (values(3, 4) * RANK).to_sparse(), torch.zeros(3).to_sparse(), values(2, 3).to_sparse(1)):
        for async_op in (False, True):
            work = dist.all_reduce(x := tensor.clone(), group=group, async_op=async_op)
            yield work and work.get_future().wait()[0].to_dense()
            yield x.indices(), x.values()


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
    dist.gather_object({RANK}, gathered := [None] * SIZE if RANK == 1 else None, 1, group)
    dist.scatter_object_list(scattered := [None], [[3], [4, 5]], 0, group)
    (dist.recv_object_list if RANK else dist.send_object_list)(sent := [RANK, [RANK]], 1 - RANK, group)
    yield gathered and [[*each] for each in gathered], scattered, sent


def questions(group):
    yield dist.get_rank(group), dist.get_world_size(group), dist.get_process_group_ranks(group)
    yield dist.get_group_rank(group, 1), dist.get_global_rank(group, 1)
    name = dist.get_backend(group)
    assert f"cpu:{name}" in dist.get_backend_config(group)
    assert all(call(group).name() == name for call in spelled("get_backend_impl") if IS_DISPATCHED)
    before = group._get_sequence_number_for_group()
    dist.barrier(group)
    yield group._get_sequence_number_for_group() - before


def subgroups(group):
    backend = dist.get_backend(group)
    made = [dist.new_subgroups(1, backend=backend)[0], dist.new_subgroups_by_enumeration([[0, 1]], backend=backend)[0]]
    for subgroup in made:
        dist.all_reduce(x := values(2), group=subgroup)
        yield x
        dist.destroy_process_group(subgroup)


def through_the_dispatcher(group):
    with dist._coalescing_manager(group, async_ops=True) as manager:
        for x in (several := [values(2), values(3)]):
            dist.all_reduce(x, group=group)
    manager.wait()
    yield several
    if not IS_DISPATCHED:
        return
    torch.ops.c10d.broadcast_([x := values(3)], group.boxed(), 1, 0, False, -1)
    if dist.get_backend(group) == "gloo":  # It returns before the broadcast has ended, but its barrier waits for that.
        dist.barrier(group)
    yield x
    if hasattr(torch.ops._c10d_functional, "batch_p2p_ops"):
        tensors = [values(3), torch.empty(3)]
        ends = torch.ops._c10d_functional.batch_p2p_ops(
            ["isend", "irecv"], [1 - RANK] * 2, [0, 0], tensors, group.group_name
        )
        yield [functional.wait_tensor(end) for end in ends][1]


def timeouts(group):
    def fresh(seconds):
        made = dist.new_group(backend=dist.get_backend(group))
        made.set_timeout(timedelta(seconds=seconds))
        return made

    def without_rank_1(call):
        if RANK == 0:
            with pytest.raises(RuntimeError, match=r"(?i)timed out|timeout|failed to pass"):
                call()
        dist.barrier(group)

    if not hasattr(dist, "set_timeout"):
        return
    brief, hasty, patient, watched = timedelta(seconds=0.1), fresh(999), fresh(999), fresh(999)
    dist.set_timeout(brief, hasty)
    time.sleep(0.3 * RANK)
    dist.barrier(hasty, timeout=timedelta(seconds=60))
    without_rank_1(lambda: dist.all_reduce(values(1), group=hasty))
    without_rank_1(lambda: dist.barrier(patient, timeout=brief))
    yield dist.monitored_barrier(watched, wait_all_ranks=True)
    without_rank_1(lambda: dist.monitored_barrier(watched, brief))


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
    checkpoint.async_save({"x": 2 * sharded}, checkpoint_id=f"{folder[0]}/later", process_group=group).result()
    checkpoint.load(loaded, checkpoint_id=f"{folder[0]}/later", process_group=group)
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


def ddp_with_sparse_gradients(group):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.EmbeddingBag(50, 16, sparse=True), network())
    model = nn.parallel.DistributedDataParallel(layers, process_group=group)
    optimizer, data = torch.optim.SGD(model.parameters(), lr=0.05), torch.Generator().manual_seed(RANK)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randint(50, (4 + RANK, 3), generator=data)).square().mean().backward()
        optimizer.step()
        assert layers[0].weight.grad.is_sparse
    yield layers.state_dict()


def fsdp(group):
    for divisor in (None, 8):
        model, mesh = network(), DeviceMesh.from_group(group, "cpu")
        for module in (model[2], model):
            fully_shard(module, mesh=mesh)
            if divisor:
                module.set_gradient_divide_factor(divisor)
            # Gloo has no PREMUL_SUM, and in PyTorch 2.8 it adds where it is asked for the mean.
            module.set_force_sum_reduction_for_comms(dist.get_backend(group) == "gloo")
        yield from losses(model)


def pipeline(group):
    part = network()[2:] if RANK else network()[:2]
    stage, found = PipelineStage(part, RANK, SIZE, torch.device("cpu"), group=group), []
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    schedule.step(target=values(8, 1), losses=found) if RANK else schedule.step(values(8, 16))
    yield found, [weight.grad for weight in part.parameters()]


def check_refusals():
    with pytest.raises(TypeError, match="takes dense tensors"):
        dist.broadcast(values(3).to_sparse(), 0)
    with pytest.raises(ValueError, match="take only SUM, got MAX"):
        dist.all_reduce(values(3).to_sparse(), dist.ReduceOp.MAX)
    with pytest.raises(ValueError, match=r"rank 0's sparse tensor is \[3\] .* rank 1's is \[4\]"):
        dist.all_reduce(values(3 + RANK).to_sparse())
    with pytest.raises(RuntimeError, match="split"):
        dist.split_group(split_ranks=[[0, 1]])
    with pytest.raises(NotImplementedError, match="pre and post hooks"):
        dist.group.WORLD.register_post_hook(1, print)
    for call in spelled("shrink_group"):
        with pytest.raises(TypeError, match="does not support shrinking"):
            call([1])


gloo = dist.new_group(backend="gloo")
check_refusals()
CHECKS = [collectives, unusual_forms, sparse_sums, messages, questions, subgroups, through_the_dispatcher, timeouts]
for check in (*CHECKS, ddp, ddp_with_sparse_gradients, tensors_on_a_mesh, fsdp, pipeline):
    ours, theirs = list(check(dist.group.WORLD)), list(check(gloo))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=lambda text, check=check: f"{check.__name__}: {text}")

import plait  # noqa: E402

with plait.comm.from_torch(gloo) as comm:
    comm.all_reduce(total := torch.tensor([RANK + 1]))
assert total.item() == 3

if IS_DISPATCHED:
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    debugged, hooked = dist.new_group(), []
    dist.set_debug_level(dist.DebugLevel.OFF)
    debugged.register_pre_hook(1, hooked.append)
    torch.testing.assert_close(list(messages(debugged)), list(messages(gloo)))
    assert hooked

model = nn.parallel.DistributedDataParallel(network(), process_group=dist.new_group())
try:
    list(losses(model)) if RANK == 0 else dist.barrier(model.process_group)
except RuntimeError as error:
    assert "the ranks disagree" in str(error), error
    dist.destroy_process_group()
    os.write(1, b"passed\n")
