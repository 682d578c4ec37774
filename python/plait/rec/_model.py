"""The next-item model."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy
import torch
from torch import Tensor
from torch.nn.functional import embedding, normalize

from plait import nn
from plait.comm import Communicator
from plait.nn._table_module import dense_only
from plait.rec._batches import Batch, batch_of, cut_by_tokens, skipped_events
from plait.rec._events import MAX_ACTIONS, Events, Integers
from plait.rec._log import Log
from plait.rec._settings import Settings
from plait.tables import SGD, Adam, Storage, Table, TruncatedNormal
from plait.tables._table import Device

BETAS = (0.9, 0.98)
# How often training hides the row of an item that has attributes, so that those learn to stand for an item alone.
ROW_DROPOUT = 0.2
TOKENS_AT_ONCE = 4096

# The model that training changes; its running average; the one that suggests; and the one that is tested.
Role = Literal["learning", "averaged", "best", "measured"]


class NextItemModel(torch.nn.Module):
    """After each event it has a state, whose cosine with an item's vector is that item's score.

    A query has its own event's time, not the next one's, which is unknown when suggesting.
    """

    def __init__(
        self,
        settings: Settings,
        log: Log,
        role: Role,
        storage: Storage | None,
        comm: Communicator | None,
        device: Device = "cpu",
    ) -> None:
        super().__init__()
        self.settings, self.catalogue, self.item_count = settings, log.catalogue, len(log.events.item_ids)
        self.rank, self.ranks = (comm.rank, comm.size) if comm else (0, 1)
        self.budget = storage._budget if storage else None
        admit_after = settings.admit_after if role == "learning" and settings.admit_after > 1 else None
        self.table = _table("items", role, settings, storage=storage, comm=comm, device=device, admit_after=admit_after)
        self.device = torch.device(self.table.device)
        self.items = nn.Embedding(self.table)
        self.attributes = None
        if log.catalogue is not None:
            attributes = _table("attributes", role, settings, comm=comm, device=device)
            self.attributes = nn.EmbeddingBag(attributes, include_last_offset=True)
        self.positions = torch.nn.Embedding(settings.max_length, settings.dim)
        torch.nn.init.normal_(self.positions.weight, std=1 / math.sqrt(settings.dim))
        self.dropout = torch.nn.Dropout(settings.dropout)
        options = {"max_seq_len": settings.max_length, "heads": settings.heads}
        self.layers: Any = torch.nn.ModuleList(
            nn.HSTULayer(settings.dim, dropout=settings.dropout, **options) for _ in range(settings.layers)
        )
        has_actions = log.events.actions is not None
        self.actions = torch.nn.Parameter(torch.zeros(MAX_ACTIONS, settings.dim)) if has_actions else None
        self.to(self.device)  # Only now, so that the first weights are the same on any device.

    @property
    def table_modules(self) -> list[nn.Embedding | nn.EmbeddingBag]:
        return [self.items] if self.attributes is None else [self.items, self.attributes]

    def with_attributes(self, items: Tensor, rows: Tensor) -> Tensor:
        """An item's vector is its own row plus those of its attributes."""
        if self.catalogue is None or self.attributes is None:
            return rows
        numbers, offsets = (torch.from_numpy(part).to(self.device) for part in self.catalogue.bags(items.cpu().numpy()))
        if self.training:
            rows = rows * ((torch.rand(len(items), device=self.device) >= ROW_DROPOUT) | (offsets.diff() == 0))[:, None]
        vectors: Tensor = rows + self.attributes(numbers, offsets)
        return vectors

    def embed(self, items: Tensor, actions: Tensor | None, positions: Tensor) -> Tensor:
        x = self.with_attributes(items, self.items(items)) * math.sqrt(self.table.dim) + self.positions(positions)
        if actions is not None and self.actions is not None:
            x = x + embedding(actions, self.actions) * math.sqrt(self.table.dim)
        dropped: Tensor = self.dropout(x)
        return dropped

    def forward(self, batch: Batch) -> Tensor:
        batch = batch.to(self.device)
        x = self.embed(batch.items, batch.actions, batch.positions)
        for layer in self.layers:
            x = layer(x, batch.offsets, batch.seconds, query_times=batch.seconds)
        return normalize(x)

    @torch.no_grad()
    def last_states(self, events: Events, starts: Integers, ends: Integers) -> Tensor:
        """Of this rank's share of some histories: every `ranks`th one, from its own number on. On the CPU."""
        starts = starts + skipped_events(ends - starts, self.settings.max_length)
        states = []
        # A budget need hold no more items than a batch of training has.
        for run in cut_by_tokens(ends - starts, self.settings.batch_size if self.budget else TOKENS_AT_ONCE):
            own = numpy.arange(run.start + (self.rank - run.start) % self.ranks, run.stop, self.ranks)
            batch = batch_of(events, starts[own], ends[own])
            states.append(self(batch)[batch.offsets[1:] - 1])
        return torch.cat(states).cpu()

    @torch.no_grad()
    def directions(self, items: Tensor) -> Tensor:
        """Their unit vectors, on the CPU, for scoring. An item of which the model knows nothing has zeros."""
        return normalize(self.with_attributes(items, _rows_of(self.table, items))).cpu()

    def pieces(self, numbers: Tensor) -> Sequence[Tensor]:
        """As many as one lookup should take: enough for speed, if the budget holds them."""
        return torch.split(numbers, max(min(4096, (self.budget or 2**63) // (3 * 4 * self.table.dim)), 1))

    def dense_state(self) -> dict[str, Tensor]:
        with dense_only():
            return self.state_dict()

    def set_dense_state(self, state: dict[str, Tensor]) -> None:
        with dense_only():
            self.load_state_dict(state)

    def copy_from(self, source: "NextItemModel", keeping: float = 0) -> None:
        """Its weights and rows, without any optimizer's state, mixed with a share of the present ones if that is above
        0. It may know fewer items and attributes."""
        present = self.dense_state()
        given = source.dense_state().items()
        self.set_dense_state({name: new.to(self.device).lerp(present[name], keeping) for name, new in given})
        counts = [self.item_count, len(self.catalogue.attributes) if self.catalogue else 0]
        for own, theirs, count in zip(self.table_modules, source.table_modules, counts, strict=False):
            for piece in self.pieces(torch.arange(count)):
                ids = piece[self.rank :: self.ranks]
                new, old = (_rows_of(module.table, ids).cpu() for module in (theirs, own))
                # An id with no row on either side must go on having none, so that training gives it its first values.
                has_row = new.any(1) | old.any(1)
                own.table.assign(ids[has_row], new.lerp(old, keeping)[has_row])


def _rows_of(table: Table, ids: Tensor) -> Tensor:
    rows: Tensor = table.lookup(ids.to(table.device), train=False)
    return rows


def _table(name: str, role: Role, settings: Settings, **options: Any) -> Table:
    if role != "learning":
        return Table(settings.dim, name=f"{role} {name}", optimizer=SGD(), **options)
    optimizer, initializer = Adam(settings.lr, betas=BETAS), TruncatedNormal(std=0.02)
    return Table(settings.dim, name=name, optimizer=optimizer, initializer=initializer, seed=settings.seed, **options)
