"""Many features' bags in one call."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from plait.nn._embedding import check_mode
from plait.nn._table_module import TableModule
from plait.tables import Table
from plait.tables._arrays import Mode


class KeyedJagged(Protocol):
    """As TorchRec's `KeyedJaggedTensor`: bag b of key f has `lengths()[f * B + b]` ids."""

    def keys(self) -> Sequence[str]: ...
    def values(self) -> Tensor: ...
    def lengths(self) -> Tensor: ...
    def weights_or_none(self) -> Tensor | None: ...


class Pooled:
    """As TorchRec's `KeyedTensor`: `[feature]` is [B, dim], and `values()` has all of them side by side."""

    def __init__(self, by_feature: dict[str, Tensor]) -> None:
        self._by_feature = by_feature

    def __getitem__(self, feature: str) -> Tensor:
        return self._by_feature[feature]

    def keys(self) -> list[str]:
        return list(self._by_feature)

    def length_per_key(self) -> list[int]:
        return [rows.shape[1] for rows in self._by_feature.values()]

    def values(self) -> Tensor:
        return torch.cat(list(self._by_feature.values()), dim=1)

    def to_dict(self) -> dict[str, Tensor]:
        return dict(self._by_feature)


class _Features:
    """A batch, checked and cut by key."""

    def __init__(self, batch: KeyedJagged) -> None:
        keys, lengths, self.ids = list(batch.keys()), batch.lengths(), batch.values()
        self.places = {key: place for place, key in enumerate(keys)}
        if not keys or len(self.places) < len(keys) or lengths.numel() % len(keys):
            raise ValueError(f"a batch needs distinct keys and B lengths for each, got {lengths.numel()} for {keys}")
        self.lengths = lengths.reshape(len(keys), lengths.numel() // len(keys))
        self._starts = [0, *self.lengths.sum(1).cumsum(0).tolist()]
        if self.ids.shape != (self._starts[-1],):
            raise ValueError(f"the lengths add up to {self._starts[-1]}, but the values are {[*self.ids.shape]}")

    def _places_of(self, features: list[str]) -> list[int]:
        if missing := [feature for feature in features if feature not in self.places]:
            raise ValueError(f"the batch lacks the features {missing}; it has {list(self.places)}")
        return [self.places[feature] for feature in features]

    def take(self, values: Tensor, features: list[str]) -> Tensor:
        """`values` has an element for each id."""
        if values.shape != self.ids.shape:
            raise ValueError(f"weights and timestamps must be [{len(self.ids)}] like the ids, got {[*values.shape]}")
        parts = [values[self._starts[place] : self._starts[place + 1]] for place in self._places_of(features)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def offsets(self, features: list[str]) -> Tensor:
        rows = [self.lengths[place] for place in self._places_of(features)]
        return torch.cat([self.lengths.new_zeros(1), *rows]).cumsum(0)


class EmbeddingBagCollection(TableModule):
    """Pools each feature of a batch with its table.

    `features` maps each feature to a table's name, or each table's name to a list of its features. Features that share
    a table are one lookup. The result is in the order of the tables, and then of their features.
    """

    def __init__(
        self, tables: Iterable[Table], features: Mapping[str, str] | Mapping[str, Sequence[str]], *, mode: Mode = "sum"
    ) -> None:
        tables = list(tables.values() if isinstance(tables, Mapping) else tables)
        super().__init__({f"{getattr(table, 'name', None)}.": table for table in tables})
        self.tables = {table.name: table for table in tables}
        if len(self.tables) < len(tables):
            raise ValueError(f"the tables need different names, got {[table.name for table in tables]}")
        if not isinstance(features, Mapping):
            raise TypeError(f"features must map each feature to a table's name, got {features!r}")
        self.mode = check_mode(mode)
        self._features: dict[str, list[str]] = {name: [] for name in self.tables}
        for key, value in features.items():
            name, own = (value, [key]) if isinstance(value, str) else (key, list(value))
            if name not in self.tables:
                raise ValueError(f"features names a table {name!r}, but the tables are {list(self.tables)}")
            self._features[name] += own
        named = [feature for own in self._features.values() for feature in own]
        if len(set(named)) < len(named) or not all(self._features.values()):
            raise ValueError(f"each table needs a feature, and each feature one table; got {self._features}")

    def forward(self, features: KeyedJagged, *, timestamps: Tensor | int | None = None) -> Pooled:
        """`timestamps` has one for each of `features.values()`, or is one for all."""
        batch, weights = _Features(features), features.weights_or_none()
        calls = [(self.tables[name], own, batch.take(batch.ids, own)) for name, own in self._features.items()]
        pooled: dict[str, Tensor] = {}
        for table, own, ids in calls:
            times = batch.take(timestamps, own) if isinstance(timestamps, Tensor) and timestamps.ndim else timestamps
            own_weights = None if weights is None else batch.take(weights, own)
            rows = self._look_up(table, ids, times, offsets=batch.offsets(own), mode=self.mode, weights=own_weights)
            pooled |= zip(own, rows.tensor_split(len(own)) if len(own) > 1 else [rows], strict=True)
        return Pooled(pooled)

    def prefetch(self, features: KeyedJagged) -> None:
        """Start to read the rows of a coming batch from disk."""
        batch = _Features(features)
        for name, own in self._features.items():
            self.tables[name].prefetch(batch.take(batch.ids, own))
