"""A table's lookup under `torch.export` and `torch.jit.trace`: PyTorch's own operators, over a copy of the rows."""

from weakref import WeakKeyDictionary

import numpy
import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes

from plait.tables import Table
from plait.tables._arrays import Mode

# By each export's own fake mode, so that it holds one copy of a table that it reads several times.
_COPIES: WeakKeyDictionary[object, dict[int, tuple[Tensor, Tensor]]] = WeakKeyDictionary()


def _copy(table: Table) -> tuple[Tensor, Tensor]:
    """The ids and then the largest integer, so that a search ends at one. Their rows, the default row, and zeros."""
    ids, rows = table.export()
    zeros = [0] * table.dim
    more_rows = numpy.array([table._option("default_row") or zeros, zeros], "float32")
    # Tensors that the exporter sees being made, its program copies on every call.
    with _disable_current_modes():
        known, all_rows = map(torch.from_numpy, (numpy.append(ids, 2**63 - 1), numpy.vstack([rows, more_rows])))
        return known.to(table.device), all_rows.to(table.device)


def look_up(
    table: Table, ids: Tensor, offsets: Tensor | None, mode: Mode | None, weights: Tensor | None, train: bool
) -> Tensor:
    if train:
        raise ValueError(
            f"an exported program holds a frozen copy of table {table.name!r}, and can neither make rows nor train"
            " them; call eval() on the model first"
        )
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ids must be int32 or int64, got {ids.dtype}")
    copies = {} if (export := detect_fake_mode([ids])) is None else _COPIES.setdefault(export, {})
    if id(table) not in copies:
        copies[id(table)] = _copy(table)
    known, rows = copies[id(table)]
    padding = len(table) + 1
    ids = ids.long().contiguous()
    places = torch.searchsorted(known, ids)
    places = torch.where(known[places] == ids, places, padding - 1)
    if (padding_id := table._option("padding_id")) is not None:
        places = torch.where(ids == padding_id, padding, places)
    if mode is None:
        return functional.embedding(places, rows)
    return functional.embedding_bag(
        places,
        rows,
        None if offsets is None else offsets.long(),
        mode=mode,
        per_sample_weights=weights,
        include_last_offset=offsets is not None,
        padding_idx=None if padding_id is None else padding,
    )
