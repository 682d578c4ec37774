"""Sending tokens to experts and back, within one process."""

import math
import warnings
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from plait.ops._operator import Arguments, Gradients, Operator, Tensors, launch
from plait.ops._quantized import QUANT, Quantized, StaticQuant, quant_arguments, requantized
from plait.ops._trust import is_vouched, new_indices, vouch


class Routed(NamedTuple):
    """Tokens sorted by expert: `rows[row_of[t, k]]` is token `t`, unless that pair was dropped and has -1."""

    rows: Any  # A tensor, or Quantized.
    row_of: Tensor
    counts: Tensor  # Of each expert's rows.
    offered: Tensor  # The same before any were dropped.

    @property
    def ends(self) -> Tensor:
        """The running total of `counts`."""
        return self.counts.cumsum(0)

    @property
    def offered_ends(self) -> Tensor:
        """The running total of `offered`."""
        return self.offered.cumsum(0)


def moe_permute(
    x: Tensor,
    expert_ids: Tensor,
    num_experts: int,
    *,
    max_rows: int | None = None,
    capacity: int | None = None,
    quant: StaticQuant | Literal["dynamic"] | None = None,
    smooth: Tensor | None = None,
) -> Routed:
    """Copy each token of `x [T, H]` to the experts in `expert_ids [T, K]`, sorted by expert. An id of -1 goes nowhere.

    Rows are `[T * K, H]`, or the first `max_rows`, or `[num_experts, capacity, H]`. Spare rows are zero. With
    `quant="dynamic"` each row is multiplied by its expert's row of `smooth`, if given, and gets its own int8 scale.
    """
    sizes = {"num_experts": num_experts, "max_rows": max_rows, "capacity": capacity}
    for name, size in sizes.items():
        if size is not None or name == "num_experts":
            _check_size("moe_permute", name, size)
    if max_rows is not None and capacity is not None:
        raise ValueError("moe_permute: give max_rows or capacity, not both")
    arguments = {"x": x, "expert_ids": expert_ids, "smooth": smooth} | sizes
    arguments |= {"dynamic": True} if quant == "dynamic" else quant_arguments(quant)
    rows, row_of, counts, offered, *scales = _moe_permute(arguments)
    vouch(row_of, math.prod(rows.shape[:-1]))
    return Routed(Quantized(rows, *scales) if scales else requantized(rows, arguments), row_of, counts, offered)


def moe_unpermute(
    rows: Tensor,
    row_of: Tensor,
    *,
    weights: Tensor | None = None,
    bias: Tensor | None = None,
    expert_ids: Tensor | None = None,
    skip1: Tensor | None = None,
    skip2: Tensor | None = None,
) -> Tensor:
    """For each token, `skip1 + skip2` and the sum over its pairs of `weights * (rows[row_of] + bias[expert_ids])`."""
    if isinstance(rows, Tensor) and rows.dim() == 3:
        rows = rows.flatten(0, 1)
    arguments = {"rows": rows, "row_of": row_of, "weights": weights, "bias": bias, "expert_ids": expert_ids}
    trusted = bias is None and is_vouched(row_of, rows)
    return _moe_unpermute(arguments | {"skip1": skip1, "skip2": skip2, "trusted": trusted})[0]


def expert_ends(sorted_ids: Tensor, num_experts: int) -> Tensor:
    """For each expert, how many of the ids are at most its own."""
    _check_size("expert_ends", "num_experts", num_experts)
    return _expert_ends({"sorted_ids": sorted_ids, "num_experts": num_experts})[0]


def sinkhorn(cost: Tensor, *, tol: float = 1e-4, max_iters: int = 1000) -> Tensor:
    """`exp(cost)`, scaled until its R rows each sum to 1/R and its C columns to 1/C. It warns if it gives up."""
    return _sinkhorn({"cost": cost, "tol": tol, "max_iters": max_iters})[0]


def _check_size(operation: str, name: str, size: object) -> None:
    if not isinstance(size, (int, torch.SymInt)):
        raise TypeError(f"{operation}: {name} must be an integer, got {size!r}")
    if size < 0:
        raise ValueError(f"{operation}: {name} must be at least 0, got {size}")


def _allocate_rows(arguments: Arguments) -> Tensors:
    x, ids, experts = arguments["x"], arguments["expert_ids"], arguments["num_experts"]
    pairs = torch.sym_min(ids.numel(), arguments["max_rows"]) if "max_rows" in arguments else ids.numel()
    rows = (experts, arguments["capacity"]) if "capacity" in arguments else (pairs,)
    dynamic = arguments.get("dynamic")
    outputs = {
        "rows": x.new_empty(
            (*rows, *x.shape[-1:]), dtype=torch.int8 if dynamic or "quant_scale" in arguments else None
        ),
        "row_of": new_indices(x, ids.shape),
        "counts": x.new_empty(experts, dtype=torch.int64),
        "offered": x.new_empty(experts, dtype=torch.int64),
    }
    return outputs | {"scales": x.new_empty((*rows, 1), dtype=torch.float32)} if dynamic else outputs


def _permute_backward(_: str, arguments: Arguments) -> None:
    rows, row_of = arguments["drows"].flatten(0, -2), arguments["row_of"]
    launch("moe_unpermute", {"rows": rows, "row_of": row_of, "out": arguments["dx"], "trusted": True})


def _balance(name: str, arguments: Arguments) -> None:
    if not launch(name, arguments):
        warnings.warn(f"sinkhorn did not converge in max_iters={arguments['max_iters']}", RuntimeWarning, stacklevel=5)


_moe_permute = Operator(
    "moe_permute",
    "Tensor x, Tensor expert_ids, SymInt num_experts, SymInt? max_rows=None, SymInt? capacity=None, "
    f"bool dynamic=False, Tensor? smooth=None, {QUANT}, bool trusted=False",
    _allocate_rows,
    gradients=Gradients("x", outputs="rows row_of", saved="row_of", run=_permute_backward),
)
_moe_unpermute = Operator(
    "moe_unpermute",
    "Tensor rows, Tensor row_of, Tensor? weights=None, Tensor? bias=None, Tensor? expert_ids=None, "
    "Tensor? skip1=None, Tensor? skip2=None, bool trusted=False",
    lambda arguments: {
        "out": arguments["rows"].new_empty(arguments["row_of"].shape[:1] + arguments["rows"].shape[-1:])
    },
    gradients=Gradients("rows weights bias", added="skip1 skip2"),
)
_expert_ends = Operator(
    "expert_ends",
    "Tensor sorted_ids, SymInt num_experts",
    lambda arguments: {"ends": arguments["sorted_ids"].new_empty(arguments["num_experts"], dtype=torch.int64)},
)
_sinkhorn = Operator(
    "sinkhorn",
    "Tensor cost, float tol, int max_iters",
    lambda arguments: {"out": torch.empty_like(arguments["cost"])},
    gradients=Gradients("cost"),
    run=_balance,
)
