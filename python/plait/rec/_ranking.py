"""The best items for each of some states, without ever holding all their scores."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from plait import _native
from plait.rec._events import Flags, Integers
from plait.rec._model import NextItemModel

Floats = NDArray[numpy.float32]
# For each state, the items that it must not get, ascending; and the offsets of the states among them.
Excluded = tuple[Integers, Integers]

_MAX_SCORES_AT_ONCE = 1 << 19


class Ranking(NamedTuple):
    """Both are [states, top], best first. A place with no item has -1."""

    scores: Floats
    items: Integers


class _Part(NamedTuple):
    first_item: int
    matrix: _native.ItemMatrix
    biases: Floats  # -inf for an item whose vector is zeros, which is never suggested.


def nothing_excluded(states: int) -> Excluded:
    return numpy.zeros(0, numpy.int64), numpy.zeros(states + 1, numpy.int64)


def states_at_once(top: int) -> int:
    return max(_MAX_SCORES_AT_ONCE // max(top, 16), 1)


def _packed(pieces: list[Tensor], vectors: Callable[[Tensor], Tensor], width: int) -> _Part:
    first, count = int(pieces[0][0]), sum(map(len, pieces))
    part = _Part(first, _native.ItemMatrix(count, width), numpy.zeros(count, numpy.float32))
    for items in pieces:
        rows, start = vectors(items), int(items[0]) - first
        part.matrix.set_rows(start, rows.numpy(), torch.get_num_threads())
        part.biases[start : start + len(items)][~rows.any(1).numpy()] = -numpy.inf
    return part


class Ranker:
    def __init__(self, parts: Callable[[], Iterator[_Part]]) -> None:
        self._parts = parts

    @classmethod
    def of_model(cls, model: NextItemModel) -> Self:
        """Under a memory budget, each call packs the items anew, a piece at a time. Otherwise they are packed once."""
        pieces, width = [*model.pieces(torch.arange(model.item_count))], model.table.dim
        if model.budget is not None:
            return cls(lambda: (_packed([piece], model.directions, width) for piece in pieces))
        whole = _packed(pieces, model.directions, width)
        return cls(lambda: iter([whole]))

    @classmethod
    def of_vectors(cls, vectors: Tensor) -> Self:
        whole = _packed([torch.arange(len(vectors))], lambda _: vectors, vectors.shape[1])
        return cls(lambda: iter([whole]))

    def has_vector(self) -> Flags:
        return numpy.concatenate([part.biases == 0 for part in self._parts()])

    def top(self, states: Tensor, excluded: Excluded, top: int, biases: Floats | None = None) -> Ranking:
        """`biases` are added to the items' scores. Of equal scores, the item with the lower number comes first."""
        best = None
        for first, matrix, own in self._parts():
            found = Ranking(
                numpy.empty((len(states), top), numpy.float32), numpy.empty((len(states), top), numpy.int64)
            )
            added = own if biases is None else own + biases[first : first + len(own)]
            matrix.top(states.contiguous().numpy(), added, first, *excluded, *found, torch.get_num_threads())
            best = found if best is None else _better_half(best, found)
        assert best is not None
        return best


def _better_half(earlier: Ranking, later: Ranking) -> Ranking:
    scores, items = numpy.hstack([earlier.scores, later.scores]), numpy.hstack([earlier.items, later.items])
    order = numpy.argsort(-scores, 1, kind="stable")[:, : earlier.items.shape[1]]
    return Ranking(numpy.take_along_axis(scores, order, 1), numpy.take_along_axis(items, order, 1))
