"""A rank under torchrun. Rank 0 prints seconds as JSON, by work and side."""

import json
import sys
from collections.abc import Iterator

import torch
import torch.distributed as dist

import plait
from bench.ranks import Run, race
from plait import ops, parallel
from plait.comm import Communicator

HIDDEN, EXPERTS, TOP_K = 7168, 64, 8
TOKENS = [8, 128, 4096]
MATMULS = [(16, 1024, 2048), (512, 512, 2048), (2048, 64, 2048)]

Works = Iterator[tuple[str, dict[str, Run]]]


def beside_gloo(comm: Communicator, tokens: int) -> dict[str, Run]:
    x, weights = torch.randn(tokens, HIDDEN).bfloat16(), torch.rand(tokens, TOP_K)
    ids = torch.rand(tokens, EXPERTS).topk(TOP_K).indices
    exchange = parallel.ExpertExchange(comm, num_experts=EXPERTS, hidden=HIDDEN, top_k=TOP_K, max_tokens=tokens)
    room = x.new_empty(2 * tokens * TOP_K, HIDDEN)

    def with_plait() -> torch.Tensor:
        received = exchange.dispatch(x, ids)
        return exchange.combine(received.rows, received, weights)  # type: ignore[no-any-return]

    def with_gloo() -> torch.Tensor:
        routed = ops.moe_permute(x, ids, EXPERTS)
        dist.all_to_all_single(counts := torch.empty_like(routed.counts), routed.counts)
        sent, got = (each.view(comm.size, -1).sum(1).tolist() for each in (routed.counts, counts))
        dist.all_to_all_single(arrived := room[: sum(got)], routed.rows, got, sent)
        dist.all_to_all_single(routed.rows, arrived, sent, got)
        return ops.moe_unpermute(routed.rows, routed.row_of, weights=weights)

    assert torch.equal(with_plait(), with_gloo())
    return {"plait": with_plait, "other": with_gloo}


def exchange(comm: Communicator) -> Works:
    return ((f"{tokens:,} tokens", beside_gloo(comm, tokens)) for tokens in TOKENS)


def fused_pair(comm: Communicator, rows: int, inner: int, columns: int) -> Works:
    a, b = torch.randn(rows, inner), torch.randn(inner, columns)
    own = a.chunk(comm.size)[comm.rank]

    def multiply_then_scatter() -> torch.Tensor:
        comm.reduce_scatter(out := a.new_empty(len(own), columns), ops.grouped_matmul(a, b, split="none"))
        return out

    def gather_then_multiply() -> object:
        comm.all_gather(gathered := torch.empty_like(a), own)
        return ops.grouped_matmul(gathered, b, split="none")

    pairs: dict[str, tuple[Run, Run]] = {
        "matmul_reduce_scatter": (lambda: parallel.matmul_reduce_scatter(a, b, comm), multiply_then_scatter),
        "all_gather_matmul": (lambda: parallel.all_gather_matmul(own, b, comm), gather_then_multiply),
    }
    for name, (fused, steps) in pairs.items():
        torch.testing.assert_close(fused(), steps())
        yield f"{name}, {rows} x {inner} x {columns}", {"plait": fused, "other": steps}


def matmuls(comm: Communicator) -> Works:
    return (work for shape in MATMULS for work in fused_pair(comm, *shape))


if __name__ == "__main__":
    plait.comm.bind()
    dist.init_process_group("gloo")
    world = plait.comm.from_torch()
    torch.manual_seed(world.rank)
    works = {each.__name__: each for each in (exchange, matmuls)}[sys.argv[1]](world)
    results = {title: race(world, sides, int(sys.argv[2])) for title, sides in works}
    if world.rank == 0:
        print(json.dumps(results))
    dist.destroy_process_group()
