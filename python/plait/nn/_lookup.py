"""A table's lookup as a step of autograd."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from plait.tables import Table
from plait.tables._arrays import Bags

_PROXIES: WeakKeyDictionary[Table, Tensor] = WeakKeyDictionary()


def proxy_of(table: Table) -> Tensor:
    """The scalar that stands for a table's rows in autograd and in `TableOptimizer`.

    Its `grad` is the factor for the table's gradients: 1 after a backward pass, or NaN if they were not finite. So
    `GradScaler`, which checks and unscales an optimizer's `grad`s, does the same for the table.
    """
    if table not in _PROXIES:
        with torch.inference_mode(False):
            _PROXIES[table] = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
    return _PROXIES[table]


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, proxy: Tensor | None, weights: Tensor | None, table: Table, bags: Bags, train: bool, timestamps: Any
    ) -> Any:
        rows, ctx.found = table._forward(bags, train=train, timestamps=timestamps)
        ctx.table, ctx.bags = table, bags
        # Only so that autograd notices if they are changed in place.
        ctx.save_for_backward(*(value for value in bags.arguments.values() if isinstance(value, Tensor)))
        return rows

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        table, bags = ctx.table, ctx.bags
        if ctx.needs_input_grad[0]:
            table._backward(bags, grad, ctx.found)
            proxy_of(table).grad = grad.new_full((), math.nan if table._spoiled else 1)
        weights_grad = None
        if ctx.needs_input_grad[1]:
            lengths = torch.as_tensor(bags.arguments["offsets"]).diff()
            rows = table.lookup(bags.arguments["ids"], train=False)
            weights_grad = (
                (rows * grad.reshape(-1, table.dim).repeat_interleave(lengths, 0)).sum(1).view(bags.ids.shape)
            )
        return None, weights_grad, None, None, None, None


def look_up(table: Table, bags: Bags, weights: Tensor | None, timestamps: Any, *, train: bool, learns: bool) -> Tensor:
    # Activation checkpointing runs the forward pass again, inside the backward one.
    is_repeat = torch._C._current_graph_task_id() != -1
    rows: Tensor = _Lookup.apply(  # type: ignore[no-untyped-call]
        proxy_of(table) if learns else None, weights, table, bags, train and not is_repeat, timestamps
    )
    return rows
