"""The norm of a table's pending gradients, by which frameworks clip them."""

import math

import numpy as np
import pytest

from comm.ranks import on_threads
from plait.tables import SGD, Storage, Table
from plait.tables._arrays import Bags

PADDING, UNKNOWN = 3, -1


def bags_of(rank):
    """The gradients are whole numbers, so their sums are exact in any order."""
    random = np.random.default_rng(rank)
    return random.integers(UNKNOWN, 700, (200, 6)), random.integers(-9, 10, (200, 11)).astype(np.float32)


@pytest.mark.parametrize(("ranks", "sharding"), [(1, "rows"), (3, "rows"), (2, "replicated")])
@pytest.mark.parametrize("calls", [1, 2])
def test_it_counts_each_row_that_the_step_will_change_once(ranks, sharding, calls):
    sums = np.zeros((701, 11))
    for ids, grads in map(bags_of, range(ranks)):
        np.add.at(sums, ids, calls * grads[:, None])
    sums[[PADDING, UNKNOWN]] = 0

    def run(comm):
        table = Table(11, optimizer=SGD(lr=1), padding_id=PADDING, comm=comm, sharding=sharding)
        table.assign(np.arange(700), np.zeros((700, 11), np.float32))
        assert not table._has_gradients and table._squared_gradient_norm() == 0
        for _ in range(calls):
            table.accumulate(*bags_of(comm.rank), mode="sum")
        assert table._has_gradients and table._squared_gradient_norm() == (sums**2).sum()
        table.step()
        assert np.array_equal(table.lookup(np.arange(700), train=False), -sums[:700])
        assert not table._has_gradients and table._squared_gradient_norm() == 0

    on_threads(ranks, run)


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_its_bits_follow_neither_threads_nor_budget(size, tmp_path):
    ids = np.arange(5000)
    grads = np.random.default_rng(0).standard_normal((5000, 8), np.float32) * np.float32(size)
    norms = set()
    for options in ({"threads": 1}, {"threads": 2}, {"storage": Storage(memory="64kB", disk=tmp_path)}):
        table = Table(8, **options)
        for part in np.split(ids, 10):
            table.accumulate(part, table.lookup(part) * 0 + grads[part])
        norms.add(table._squared_gradient_norm())
    assert [*norms] == [pytest.approx(math.fsum(grads.astype(float).ravel() ** 2), rel=1e-15, abs=0)]


def test_a_backward_pass_that_overflowed_makes_it_infinite():
    table = Table(2)
    table._backward(Bags([1]), table.lookup([1]) + np.inf, None)
    assert table._has_gradients and table._squared_gradient_norm() == math.inf
    table.zero_grad()
    assert not table._has_gradients
