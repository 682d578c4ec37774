"""A rank's program: tables under DDP and FSDP2, against plain PyTorch in one process on the joined batch."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import plait
from plait import nn
from plait.tables import SGD

dist.init_process_group("plait")
RANK, COMM, MESH = dist.get_rank(), plait.comm.from_torch(), DeviceMesh.from_group(dist.group.WORLD, "cpu")
torch.manual_seed(0)
WEIGHT, BATCHES = torch.randn(20, 4), torch.randint(20, (3, 2, 5, 3))


def network(bag):
    torch.manual_seed(0)
    return torch.nn.Sequential(bag, torch.nn.Linear(4, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))


def with_table(**options):
    return network(nn.EmbeddingBag.from_pretrained(WEIGHT, freeze=False, optimizer=SGD(1), **options))


def sharded(model, mesh=MESH):
    for module in (model[1], model[3], model):
        fully_shard(module, mesh=mesh)
    return model


def compiled_ddp(model):
    return torch.compile(DistributedDataParallel(model), backend="aot_eager")


def train(model, batches, optimizers, clip):
    for ids in batches:
        model(ids).square().mean().backward()
        yield clip()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        yield model(BATCHES[0, 0])


def check_clipped_training():
    plain = network(torch.nn.EmbeddingBag.from_pretrained(WEIGHT.clone(), freeze=False, mode="sum"))
    optimizers = [torch.optim.SGD(plain.parameters(), 1)]
    expected = list(
        train(plain, BATCHES.flatten(1, 2), optimizers, lambda: torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1))
    )
    assert min(expected[:-1]) > 0.1
    for wrap, sharding in [(compiled_ddp, "rows"), (sharded, "rows"), (sharded, "replicated")]:
        model = wrap(with_table(comm=COMM, sharding=sharding))
        optimizers = [torch.optim.SGD(model.parameters(), 1), nn.TableOptimizer(model)]
        found = train(model, BATCHES[:, RANK], optimizers, lambda model=model: nn.clip_grad_norm_(model, 0.1))
        assert_close(list(found), expected)


def check_the_norm_of_spread_experts():
    def norm(comm, ids):
        torch.manual_seed(0)
        bag = nn.EmbeddingBag.from_pretrained(WEIGHT, freeze=False, comm=comm)
        model = torch.nn.Sequential(bag, nn.MoE(4, 8, 4, comm=comm))
        if comm:
            nn.keep_experts_local(model)
            model = DistributedDataParallel(model)
        _optimizer = nn.TableOptimizer(model)
        model(ids).square().mean().backward()
        return nn.clip_grad_norm_(model, 1)

    assert_close(norm(COMM, BATCHES[0, RANK]), norm(None, BATCHES[0].flatten(0, 1)))


def check_tables_without_comm():
    ids, alone = BATCHES[0, RANK], dist.new_subgroups(1)[0]
    with warnings.catch_warnings(action="error", category=UserWarning):
        sharded(with_table(), DeviceMesh.from_group(alone, "cpu"))(ids).sum().backward()
        sharded(network(nn.EmbeddingBag.from_pretrained(WEIGHT)))(ids).sum().backward()
        sharded(with_table(comm=COMM.split(RANK)))(ids).sum().backward()
        with torch.no_grad():
            sharded(with_table()).eval()(ids)
    beside = with_table()
    fully_shard(beside[1], mesh=MESH)
    with pytest.warns(UserWarning, match="no comm, so beside FSDP's modules"):
        beside(ids)
    for wrap, name in [(DistributedDataParallel, "DDP"), (sharded, "FSDP")]:
        with pytest.raises(ValueError, match=f"no comm, so inside {name}"):
            wrap(with_table())(ids)


# If FSDP comes before the first backward pass, autograd starts threads for fake GPUs, which can abort a forked rank.
check_the_norm_of_spread_experts()
check_tables_without_comm()
check_clipped_training()
dist.destroy_process_group()
os.write(1, b"passed\n")
