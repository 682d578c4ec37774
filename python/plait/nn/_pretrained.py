"""A table that starts with the rows of a matrix."""

from typing import Any

import torch
from torch import Tensor

from plait.tables import Table

# One call's rows are converted to f32 together, and must fit in the table's budget.
_CHUNK_BYTES = 16 << 20


def _rows_per_call(table: Table) -> int:
    """With room for the largest optimizer state, and for one rank to own the rows that all ranks give."""
    room = min(_CHUNK_BYTES, (table._storage._budget or _CHUNK_BYTES) // 2)
    return max(room // (3 * 4 * table.dim * (table._comm.size if table._comm else 1)), 1)


def pretrained_table(embeddings: Tensor, ids: Tensor | None, options: dict[str, Any]) -> Table:
    embeddings = torch.as_tensor(embeddings).detach()
    if embeddings.ndim != 2 or not embeddings.is_floating_point():
        raise ValueError(f"embeddings must be floats, [rows, dim]; got {embeddings.dtype}, {[*embeddings.shape]}")
    ids = torch.arange(len(embeddings), device="cpu") if ids is None else torch.as_tensor(ids, device="cpu")
    if ids.shape != embeddings.shape[:1] or len(ids.unique()) < len(ids):
        raise ValueError(
            f"ids must be distinct, one for each of {len(embeddings)} rows; got {len(ids.unique())} in {[*ids.shape]}"
        )
    table = Table(embeddings.shape[1], **options)
    padding_id = options.get("padding_id")
    if padding_id is not None and embeddings[(ids.long() == padding_id).to(embeddings.device)].any():
        raise ValueError(f"padding_id {padding_id} reads as zeros, but its row holds other values; zero it first")
    size = _rows_per_call(table)
    calls = torch.tensor(-(-len(ids) // size), device="cpu")
    if table._comm:
        table._comm.all_reduce(calls, op="max")
    for start in range(0, int(calls) * size, size):
        table.assign(ids[start : start + size], embeddings[start : start + size].to("cpu", torch.float32))
    return table
