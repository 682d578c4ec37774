"""Many features in one call."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from plait.nn._embedding import check_mode
from plait.nn._features import Features, KeyedJagged, offsets_of
from plait.nn._results import Jagged, Pooled
from plait.nn._table_module import TableModule
from plait.tables import Table
from plait.tables._arrays import Mode

FeatureMap = Mapping[str, str] | Mapping[str, Sequence[str]]
Timestamps = Tensor | int | None


def _joined(by_key: dict[str, Tensor], features: list[str]) -> Tensor:
    return by_key[features[0]] if len(features) == 1 else torch.cat([by_key[feature] for feature in features])


def _split(rows: Tensor, features: list[str], sizes: list[int]) -> dict[str, Tensor]:
    return dict(zip(features, rows.split_with_sizes(sizes) if len(features) > 1 else [rows], strict=True))


class _Collection(TableModule):
    def __init__(self, tables: Iterable[Table], features: FeatureMap) -> None:
        tables = list(tables.values() if isinstance(tables, Mapping) else tables)
        super().__init__({f"{getattr(table, 'name', None)}.": table for table in tables})
        self.tables = {table.name: table for table in tables}
        if len(self.tables) < len(tables):
            raise ValueError(f"the tables need different names, got {[table.name for table in tables]}")
        if not isinstance(features, Mapping):
            raise TypeError(f"features must map each feature to a table's name, got {features!r}")
        self._features: dict[str, list[str]] = {name: [] for name in self.tables}
        for key, value in features.items():
            name, own = (value, [key]) if isinstance(value, str) else (key, list(value))
            if name not in self.tables:
                raise ValueError(f"features names a table {name!r}, but the tables are {list(self.tables)}")
            self._features[name] += own
        self._named = [feature for own in self._features.values() for feature in own]
        if len(set(self._named)) < len(self._named) or not all(self._features.values()):
            raise ValueError(f"each table needs a feature, and each feature one table; got {self._features}")

    def prefetch(self, features: KeyedJagged) -> None:
        """Start to read the rows of a coming batch from disk, and to copy them to the tables' GPUs."""
        batch = self._read(features)
        for name, own in self._features.items():
            self.tables[name].prefetch(_joined(batch.ids, own))

    def _read(self, features: KeyedJagged) -> Features:
        batch = Features(features)
        batch.require(self._named)
        return batch

    def _calls(self, batch: Features, timestamps: Timestamps) -> list[tuple[Table, list[str], Tensor, Timestamps]]:
        """Each table, with its features, and their ids and timestamps."""
        times = batch.by_key(timestamps) if isinstance(timestamps, Tensor) and timestamps.ndim else None
        return [
            (self.tables[name], own, _joined(batch.ids, own), timestamps if times is None else _joined(times, own))
            for name, own in self._features.items()
        ]


class EmbeddingBagCollection(_Collection):
    """Pools each feature of a batch with its table.

    `features` maps each feature to a table's name, or each table's name to a list of its features. Features that share
    a table are one lookup. The result is in the order of the tables, and then of their features.
    """

    def __init__(self, tables: Iterable[Table], features: FeatureMap, *, mode: Mode = "sum") -> None:
        super().__init__(tables, features)
        self.mode = check_mode(mode)

    def forward(self, features: KeyedJagged, *, timestamps: Timestamps = None) -> Pooled:
        """`timestamps` has one for each of `features.values()`, or is one for all."""
        batch, given = self._read(features), features.weights_or_none()
        by_key = None if given is None else batch.by_key(given)
        if not (examples := batch.bag_of_each_example(self._named)):
            batch.require_equal_strides(self._named)
        pooled: dict[str, Tensor] = {}
        for table, own, ids, times in self._calls(batch, timestamps):
            offsets = offsets_of(*[batch.lengths[feature] for feature in own])
            weights = None if by_key is None else _joined(by_key, own)
            rows = self._look_up(table, ids, times, offsets=offsets, mode=self.mode, weights=weights)
            pooled.update(_split(rows, own, [batch.strides[feature] for feature in own]))
        for feature, bags in examples.items():
            pooled[feature] = pooled[feature].index_select(0, bags)
        return Pooled(pooled)


class EmbeddingCollection(_Collection):
    """A row for each id of each feature of a batch. Its arguments are those of `EmbeddingBagCollection`.

    A batch's weights are not applied, but come with the rows.
    """

    def __init__(self, tables: Iterable[Table], features: FeatureMap) -> None:
        super().__init__(tables, features)

    def forward(self, features: KeyedJagged, *, timestamps: Timestamps = None) -> dict[str, Jagged]:
        """`timestamps` has one for each of `features.values()`, or is one for all."""
        batch, given = self._read(features), features.weights_or_none()
        weights = {} if given is None else batch.by_key(given)
        examples = batch.bag_of_each_example(self._named)
        sequences: dict[str, Jagged] = {}
        for table, own, ids, times in self._calls(batch, timestamps):
            sizes = [batch.ids[feature].shape[0] for feature in own]
            for feature, rows in _split(self._look_up(table, ids, times), own, sizes).items():
                sequences[feature] = Jagged(rows, batch.lengths[feature], weights.get(feature))
        for feature, bags in examples.items():
            sequences[feature] = sequences[feature]._select(bags)
        return sequences
