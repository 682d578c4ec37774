"""Trains a small mixture of experts whose experts are spread over ranks: `torchrun --nproc-per-node 2 THIS_FILE`.

Every rank count that divides 8 prints the same losses.
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import plait
import plait.nn

dist.init_process_group("plait")
comm = plait.comm.from_torch()

torch.manual_seed(0)
experts = plait.nn.MoE(hidden=32, intermediate=64, num_experts=8, top_k=2, comm=comm)
network = torch.nn.Sequential(torch.nn.Linear(4, 32), experts, torch.nn.Linear(32, 4))
model = DistributedDataParallel(plait.nn.keep_experts_local(network))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

for step in range(20):
    x = torch.randn(256, 4).chunk(comm.size)[comm.rank]
    loss = (model(x) - x.abs()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    comm.all_reduce(loss, op="avg")
    if comm.rank == 0:
        print(f"step {step}: loss {loss.item():.6f}")
dist.destroy_process_group()
