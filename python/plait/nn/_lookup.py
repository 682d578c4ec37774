"""A table's lookup as a step of autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from plait.nn._data_parallel import require_comm_if_data_parallel
from plait.nn._handle import handle_of
from plait.tables import Table
from plait.tables._arrays import Bags, Mode


def forward(table: Table, bags: Bags, timestamps: Any, *, train: bool, learns: bool) -> tuple[Tensor, Tensor | None]:
    """The rows, and which ids had one, if some may not."""
    if learns:
        require_comm_if_data_parallel(table)
    # Activation checkpointing runs the forward pass again, inside the backward one.
    counts = train and torch._C._current_graph_task_id() == -1
    return table._forward(bags, train=counts, timestamps=timestamps)


def weights_gradient(table: Table, bags: Bags, grad: Tensor) -> Tensor:
    rows = table.lookup(bags.arguments["ids"], train=False)
    grads = grad.reshape(-1, table.dim).repeat_interleave(torch.as_tensor(bags.arguments["offsets"]).diff(), 0)
    return torch.sum(rows * grads, 1).view(bags.ids.shape)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, proxy: Tensor, table: Table, bags: Bags, train: bool, timestamps: Any) -> Any:
        rows, ctx.found = forward(table, bags, timestamps, train=train, learns=True)
        ctx.table, ctx.bags = table, bags
        # Only so that autograd notices if they are changed in place.
        ctx.save_for_backward(*(value for value in bags.arguments.values() if isinstance(value, Tensor)))
        return rows

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        _ = ctx.saved_tensors
        handle_of(ctx.table).accumulate(ctx.table, ctx.bags, grad, ctx.found)
        return (None,) * 5


class _LearnedWeights(torch.autograd.Function):
    """A step of its own, so that asking for the weights' gradient alone leaves the table's as it is."""

    @staticmethod
    def forward(ctx: Any, pooled: Tensor, weights: Tensor, table: Table, bags: Bags) -> Tensor:
        ctx.table, ctx.bags = table, bags
        return pooled.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, weights_gradient(ctx.table, ctx.bags, grad), None, None


def look_up(
    table: Table,
    proxy: Tensor | None,
    ids: Tensor,
    offsets: Tensor | None,
    mode: Mode | None,
    weights: Tensor | None,
    timestamps: Any,
    train: bool,
) -> Tensor:
    """Without its proxy, the table gets no gradient."""
    bags = Bags(ids, offsets=offsets, mode=mode, weights=None if weights is None else weights.detach())
    if proxy is not None and torch.is_grad_enabled():
        rows: Tensor = _Lookup.apply(proxy, table, bags, train, timestamps)
    else:
        rows = forward(table, bags, timestamps, train=train, learns=proxy is not None)[0]
    if weights is not None and weights.requires_grad:
        rows = _LearnedWeights.apply(rows, weights, table, bags)
    return rows
