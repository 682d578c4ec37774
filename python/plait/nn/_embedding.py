"""PyTorch's two embedding modules, over a table."""

from typing import Any, Self

import torch
from torch import Tensor

from plait.nn._pretrained import pretrained_table
from plait.nn._table_module import TableModule, require_tensor
from plait.tables import Table
from plait.tables._arrays import Mode


def check_mode(mode: Mode) -> Mode:
    if mode not in ("sum", "mean"):
        raise ValueError(f"mode must be sum or mean, got {mode!r}")
    return mode


class Embedding(TableModule):
    """A row for each id. In training mode it counts the ids and makes rows for them."""

    def __init__(self, table: Table) -> None:
        super().__init__({"": table})
        self.table = table

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, *, ids: Tensor | None = None, freeze: bool = True, **options: Any
    ) -> Self:
        """Over a new `Table` with these `options`, where row i of `embeddings` belongs to `ids[i]`, or else to i."""
        return cls(pretrained_table(embeddings, ids, options)).requires_grad_(not freeze)

    def forward(self, input: Tensor, *, timestamps: Tensor | int | None = None) -> Tensor:
        return self._look_up(self.table, input, timestamps)


class EmbeddingBag(TableModule):
    """The sum or mean of each bag's rows. Its inputs are those of `torch.nn.EmbeddingBag`.

    By default it sums, as TorchRec does, where PyTorch's takes the mean.
    """

    def __init__(self, table: Table, *, mode: Mode = "sum", include_last_offset: bool = False) -> None:
        super().__init__({"": table})
        self.table = table
        self.mode = check_mode(mode)
        self.include_last_offset = include_last_offset

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        *,
        ids: Tensor | None = None,
        freeze: bool = True,
        mode: Mode = "sum",
        include_last_offset: bool = False,
        **options: Any,
    ) -> Self:
        """As `Embedding.from_pretrained`."""
        table = pretrained_table(embeddings, ids, options)
        return cls(table, mode=mode, include_last_offset=include_last_offset).requires_grad_(not freeze)

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        *,
        timestamps: Tensor | int | None = None,
    ) -> Tensor:
        require_tensor(input)
        if input.ndim != (2 if offsets is None else 1):
            raise ValueError(f"input must be [B, length], or flat with offsets; got shape {[*input.shape]}")
        if offsets is not None and offsets.ndim == 1 and not self.include_last_offset:
            offsets = torch.cat([offsets, offsets.new_full((1,), input.shape[0])])
        return self._look_up(self.table, input, timestamps, offsets=offsets, mode=self.mode, weights=per_sample_weights)
