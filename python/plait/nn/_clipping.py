"""Clipping by one norm, over dense weights and tables."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from plait.nn._handle import handle_of
from plait.nn._moe import MoE
from plait.nn._table_module import tables_of


def _squared_norm(parameters: Iterable[Tensor]) -> float:
    norm = get_total_norm([each.grad for each in parameters if each.grad is not None])
    # Under FSDP2 it is a DTensor, of which this rank has a part.
    return float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm) ** 2


def _squared_dense_norm(model: torch.nn.Module) -> float:
    total, experts = 0.0, set[Tensor]()
    for module in model.modules():
        if isinstance(module, MoE) and module.comm:
            experts |= {module.up, module.down}
            own = torch.tensor(_squared_norm([module.up, module.down]), dtype=torch.float64, device="cpu")
            module.comm.all_reduce(own)
            total += own.item()
    return total + _squared_norm(each for each in model.parameters() if each not in experts)


@torch.no_grad()
def clip_grad_norm_(model: torch.nn.Module, max_norm: float, *, error_if_nonfinite: bool = False) -> Tensor:
    """As PyTorch's, by the 2-norm of the gradients of the model's parameters and tables. All ranks call it.

    It returns the norm before clipping. With a `GradScaler`, first `unscale_` every optimizer, the `TableOptimizer`
    too. If the norm is not finite, the tables' step is dropped, and no finite gradient is made NaN by a table's.
    """
    tables = tables_of(model)
    if not max_norm >= 0:
        raise ValueError(f"clip_grad_norm_: max_norm must be 0 or more, got {max_norm}")
    for table in tables:
        if table._has_gradients and not handle_of(table).optimizers:
            raise ValueError(
                f"clip_grad_norm_: a TableOptimizer applies the clipping, but table {table.name!r} has none"
            )
    dense = _squared_dense_norm(model)
    squared = dense + sum(handle_of(table).factor ** 2 * table._squared_gradient_norm() for table in tables)
    total = torch.tensor(math.sqrt(squared), dtype=torch.float32, device="cpu")
    # A table's ranks must step with the very same factor, but PyTorch's sums may round otherwise on other threads.
    for comm in dict.fromkeys(table._comm for table in tables if table._comm):
        comm.all_reduce(total, op="max")
    if math.isfinite(norm := total.item()):
        clip_grads_with_norm_(model.parameters(), max_norm, total)
        if (coefficient := max_norm / (norm + 1e-6)) < 1:
            for table in tables:
                handle_of(table).clip(table, coefficient)
        return total
    cause = f"clip_grad_norm_: the norm of the gradients is {norm}"
    if error_if_nonfinite:
        raise RuntimeError(cause)
    for table in tables:
        table._spoiled = table._spoiled or cause
    if math.isfinite(dense):  # A scaler has found no fault with these, and would let them step unclipped.
        model.zero_grad()
    else:
        clip_grads_with_norm_(model.parameters(), max_norm, total)
    return total
