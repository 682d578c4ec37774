"""The jagged operators beside FBGEMM's."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch

from bench.ops.work import Work
from bench.worker import BenchError
from plait import ops


def _tensors_in(result: Any) -> tuple[torch.Tensor, ...]:
    return (result,) if isinstance(result, torch.Tensor) else tuple(filter(torch.is_tensor, result))


def beside_fbgemm(name: str, shape: str, *arguments: Any) -> Work:
    ours, theirs = (partial(getattr(home, name), *arguments) for home in (ops, torch.ops.fbgemm))
    if not all(map(torch.equal, _tensors_in(ours()), _tensors_in(theirs()))):
        raise BenchError(f"{name}: FBGEMM and Plait disagree")
    check = (lambda: _tensors_in(ours()), lambda: _tensors_in(theirs()))
    return Work(f"`{name}`, {shape}", ours, {"FBGEMM": theirs}, ratio=1, check=check)


def jagged() -> Iterator[Work]:
    import_module("fbgemm_gpu")
    for batch in (128, 4096):
        bags = torch.randint(21, (26, batch), dtype=torch.int32)
        ids = torch.randint(2**62, (int(bags.sum()),))
        yield beside_fbgemm("asynchronous_complete_cumsum", f"26 x {batch} lengths", bags.flatten())
        permute = torch.randperm(26).int()
        yield beside_fbgemm(
            "permute_2D_sparse_data", f"26 x {batch} bags", permute, bags, ids, torch.rand(len(ids)), len(ids)
        )
        offsets = ops.asynchronous_complete_cumsum(torch.randint(25, (batch,)))
        values = torch.randn(int(offsets[-1]), 64)
        yield beside_fbgemm("jagged_to_padded_dense", f"{batch} x 20 x 64", values, [offsets], [20])
        yield beside_fbgemm("dense_to_jagged", f"{batch} x 20 x 64", torch.randn(batch, 20, 64), [offsets], len(values))
