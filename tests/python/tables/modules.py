"""Batches and tables for the tests of `plait.nn`."""

import torch
from torch.testing import assert_close


def with_dense_copy(table, rows=30):
    return table, table.lookup(torch.arange(rows)).requires_grad_()


def assert_same_rows(table, weight):
    assert_close(table.lookup(torch.arange(len(weight)), train=False), weight.detach())


class Batch:
    """The least that a collection takes."""

    def __init__(self, keys, values, lengths, weights=None):
        self._keys, self._values, self._lengths, self._weights = keys, values, lengths, weights

    def keys(self):
        return self._keys

    def values(self):
        return self._values

    def lengths(self):
        return self._lengths

    def weights_or_none(self):
        return self._weights


def jagged(bags, weights=None):
    lengths = torch.tensor([len(bag) for own in bags.values() for bag in own], dtype=torch.int32)
    values = torch.tensor([id for own in bags.values() for bag in own for id in bag], dtype=torch.long)
    return Batch(list(bags), values, lengths, weights)


def deduplicated(bags, inverse, weights=None):
    batch, strides = jagged(bags, weights), [len(own) for own in bags.values()]
    indices = inverse and (list(inverse), torch.tensor([*inverse.values()]))
    batch.stride_per_key = lambda: strides
    batch.inverse_indices_or_none = lambda: indices
    return batch
