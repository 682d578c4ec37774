"""Operators on jagged tensors, with FBGEMM's names. On a small batch the general way to call a kernel would take as
long as the kernel does, so the usual calls launch theirs directly."""

from collections.abc import Sequence

import torch
from torch import Tensor

from plait.ops._operator import Arguments, Gradients, Operator, Tensors, is_unwatched, launch

MAX_LEVELS = 4


def asynchronous_complete_cumsum(x: Tensor) -> Tensor:
    """Offsets from lengths: n integers give n + 1, from 0. A matrix gives them for each row."""
    if x is None or not is_unwatched(x) or x.ndim != 1:
        return _cumsum({"x": x})[0]
    out = x.new_empty(x.numel() + 1)
    launch("asynchronous_complete_cumsum", {"x": x, "out": out})
    return out


def jagged_to_padded_dense(
    values: Tensor, offsets: Sequence[Tensor], max_lengths: Sequence[int], padding_value: float = 0
) -> Tensor:
    """`[total, D]` as `[B, *max_lengths, D]`, padded or cut. Both lists have an entry for each jagged level."""
    name = "jagged_to_padded_dense"
    arguments = _levels(name, offsets) | {"values": _contiguous(name, "values", values)}
    if not isinstance(max_lengths, (list, Sequence)) or len(max_lengths) != len(offsets) or min(max_lengths) < 0:
        raise ValueError(f"{name}: max_lengths must list {len(offsets)} lengths of 0 or more, got {max_lengths}")
    padding = values.new_full((1,), padding_value, device="cpu") if str(padding_value) not in ("0", "0.0") else None
    arguments["max_lengths"], arguments["padding"] = max_lengths, padding
    if not is_unwatched(values, *offsets):
        return _to_dense(arguments)[0]
    launch(name, arguments := arguments | _allocate_dense(arguments))
    return arguments["dense"]


def dense_to_jagged(
    dense: Tensor, offsets: Sequence[Tensor], total_L: int | None = None
) -> tuple[Tensor, list[Tensor]]:
    """The reverse: the values, with zeros for what `dense` is too short to hold, and the offsets."""
    name = "dense_to_jagged"
    arguments = _levels(name, offsets) | {"dense": _contiguous(name, "dense", dense)}
    total = int(offsets[-1][-1]) if total_L is None else total_L
    return _to_jagged(arguments | {"total": max(total, 0)})[0], list(offsets)


def permute_2D_sparse_data(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    permuted_lengths_sum: int | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The lengths `[T, B]`, values and weights of the features `permute`, which may repeat or leave out some."""
    name = "permute_2D_sparse_data"
    given = {"permute": permute, "lengths": lengths, "values": values} | (
        {} if weights is None else {"weights": weights}
    )
    arguments: Arguments = {key: _contiguous(name, key, tensor) for key, tensor in given.items()}
    if permuted_lengths_sum is None:
        try:  # On the CPU, since an index out of range would leave a GPU unusable.
            permuted_lengths_sum = int(lengths.sum(1).cpu().index_select(0, permute.cpu()).sum())
        except (IndexError, RuntimeError):  # The kernel says what is wrong.
            permuted_lengths_sum = 0
    arguments["total"] = max(permuted_lengths_sum, 0)
    if is_unwatched(permute, lengths, values, weights):
        launch(name, arguments := arguments | _allocate_permuted(arguments))
        return arguments["out_lengths"], arguments["out_values"], arguments.get("out_weights")
    tracked = [key for key, tensor in given.items() if tensor.requires_grad]
    permuted = _permute(arguments | {key: arguments[key].detach() for key in tracked})
    if torch.is_grad_enabled() and tracked:
        _, places = _permute(arguments | {"values": torch.arange(len(values), device=values.device), "weights": None})
        return permuted[0], values[places], None if weights is None else weights[places]
    return permuted[0], permuted[1], None if weights is None else permuted[2]


def _contiguous(operation: str, name: str, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{operation}: {name} must be a tensor, got {type(tensor).__name__}")
    return tensor.contiguous()


def _levels(operation: str, offsets: Sequence[Tensor]) -> Arguments:
    levels: Arguments = {}
    for depth, level in enumerate(offsets if isinstance(offsets, (list, tuple)) else [None]):
        if not isinstance(level, Tensor):
            raise TypeError(f"{operation}: offsets must be a list of tensors, one for each jagged level")
        if level.ndim == 1 and level.numel() > 0:
            levels[f"offsets{depth}"] = level
    if not 1 <= len(levels) == len(offsets) <= MAX_LEVELS:
        shapes = [[*level.shape] for level in offsets]
        raise ValueError(
            f"{operation}: offsets must be 1 to {MAX_LEVELS} vectors that start with 0, got shapes {shapes}"
        )
    return levels


def _allocate_dense(arguments: Arguments) -> Tensors:
    values = arguments["values"]
    return {"dense": values.new_empty(arguments["offsets0"].numel() - 1, *arguments["max_lengths"], *values.shape[1:])}


def _allocate_values(arguments: Arguments) -> Tensors:
    dense, levels = arguments["dense"], sum(name.startswith("offsets") for name in arguments)
    return {"values": dense.new_empty(arguments["total"], *dense.shape[1 + levels :])}


def _allocate_permuted(arguments: Arguments) -> Tensors:
    def room(like: Tensor, rows: int) -> Tensor:
        return like.new_empty(rows) if like.ndim == 1 else like.new_empty(rows, *like.shape[1:])

    outputs = {
        "out_lengths": room(arguments["lengths"], arguments["permute"].numel()),
        "out_values": room(arguments["values"], arguments["total"]),
    }
    if "weights" in arguments:
        outputs["out_weights"] = room(arguments["weights"], arguments["total"])
    return outputs


def _reversed_by(kernel: str, source: str, result: str) -> Gradients:
    def run(_: str, arguments: Arguments) -> None:
        tensors = {source: arguments[f"d{source}"], result: arguments[f"d{result}"].contiguous(), "padding": None}
        launch(kernel, arguments | tensors)

    return Gradients(source, outputs=result, run=run)


_OFFSETS = "Tensor offsets0, " + ", ".join(f"Tensor? offsets{depth}=None" for depth in range(1, MAX_LEVELS))
_cumsum = Operator(
    "asynchronous_complete_cumsum",
    "Tensor x",
    lambda arguments: {"out": (x := arguments["x"]).new_empty((*x.shape[:-1], x.shape[-1] + 1 if x.ndim else 2))},
)
_to_dense = Operator(
    "jagged_to_padded_dense",
    f"Tensor values, SymInt[] max_lengths, {_OFFSETS}, Tensor? padding=None",
    _allocate_dense,
    gradients=_reversed_by("dense_to_jagged", "values", "dense"),
)
_to_jagged = Operator(
    "dense_to_jagged",
    f"Tensor dense, SymInt total, {_OFFSETS}",
    _allocate_values,
    gradients=_reversed_by("jagged_to_padded_dense", "dense", "values"),
)
_permute = Operator(
    "permute_2D_sparse_data",
    "Tensor permute, Tensor lengths, Tensor values, SymInt total, Tensor? weights=None",
    _allocate_permuted,
)
