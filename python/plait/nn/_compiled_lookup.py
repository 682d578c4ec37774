"""A table's lookup under `torch.compile`: two operators, which find the table by its key when the graph runs."""

from typing import Any

import torch
from torch import Tensor

from plait.nn._handle import handle_of, table_of
from plait.nn._lookup import forward, weights_gradient
from plait.nn._ordered import LIBRARY, ordered_operator
from plait.tables import Table
from plait.tables._arrays import Bags, Mode

_BAGS = "Tensor key, Tensor ids, Tensor? offsets, str? mode, Tensor? weights"


def _lookup(
    key: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    mode: Mode | None,
    weights: Tensor | None,
    proxy: Tensor | None,
    timestamps: Tensor | None,
    train: bool,
    dim: int,
) -> tuple[Tensor, Tensor]:
    bags = Bags(ids, offsets=offsets, mode=mode, weights=weights)
    rows, found = forward(table_of(key), bags, timestamps, train=train, learns=proxy is not None)
    return rows, ids.new_ones(ids.numel(), dtype=torch.bool) if found is None else found


def _lookup_shapes(
    key: Tensor, ids: Tensor, offsets: Tensor | None, mode: Mode | None, *more: Any
) -> tuple[Tensor, Tensor]:
    # Here, and not in traced code, where older versions of PyTorch answer yes while compiling too.
    if torch.compiler.is_exporting():
        raise ValueError("a table cannot be exported with strict=True; use strict=False, on a model in eval() mode")
    bags = ids.shape[:-1] if mode else ids.shape
    shape = bags if offsets is None else [torch.sym_max(offsets.numel() - 1, 0)]
    return ids.new_empty((*shape, more[-1]), dtype=torch.float32), ids.new_empty(ids.numel(), dtype=torch.bool)


def _backward(
    key: Tensor,
    ids: Tensor,
    offsets: Tensor | None,
    mode: Mode | None,
    weights: Tensor | None,
    found: Tensor,
    grad: Tensor,
    for_table: bool,
    for_weights: bool,
) -> tuple[Tensor, Tensor]:
    """The proxy's gradient is 0, since the handle sets that itself. With none, the compiler would detach the proxy."""
    table, bags = table_of(key), Bags(ids, offsets=offsets, mode=mode, weights=weights)
    # A compiled backward pass runs whole, whichever gradients were asked for.
    if for_table and (handle := handle_of(table)).is_wanted():
        handle.accumulate(table, bags, grad, found)
    return grad.new_zeros(()), weights_gradient(table, bags, grad) if for_weights else grad.new_empty(0)


def _backward_shapes(key: Tensor, ids: Tensor, *more: Any) -> tuple[Tensor, Tensor]:
    return ids.new_empty((), dtype=torch.float32), ids.new_empty(ids.shape if more[-1] else 0, dtype=torch.float32)


# Their calls count ids and meet other ranks, so the order matters.
_LOOKUP = ordered_operator(
    f"table_lookup({_BAGS}, Tensor? proxy, Tensor? timestamps, bool train, int dim) -> (Tensor, Tensor)",
    _lookup,
    _lookup_shapes,
)
_BACKWARD = ordered_operator(
    f"table_lookup_backward({_BAGS}, Tensor found, Tensor grad, bool for_table, bool for_weights) -> (Tensor, Tensor)",
    _backward,
    _backward_shapes,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    key, ids, offsets, ctx.mode, weights = inputs[:5]
    ctx.save_for_backward(key, ids, offsets, weights, output[1])


def _differentiate(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    key, ids, offsets, weights, found = ctx.saved_tensors
    for_weights, for_table = ctx.needs_input_grad[4:6]
    dproxy, dweights = _BACKWARD(key, ids, offsets, ctx.mode, weights, found, grad, for_table, for_weights)
    return *[None] * 4, dweights if for_weights else None, dproxy if for_table else None, *[None] * 3


torch.library.register_autograd(_LOOKUP, _differentiate, setup_context=_save, lib=LIBRARY)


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
    if timestamps is not None and not isinstance(timestamps, Tensor):
        timestamps = torch.tensor(timestamps, device=ids.device)
    rows: Tensor = _LOOKUP(handle_of(table).key, ids, offsets, mode, weights, proxy, timestamps, train, table.dim)[0]
    return rows
