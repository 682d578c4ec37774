"""First values, pooling and optimizers against independent answers."""

from statistics import NormalDist

import numpy as np
import pytest
import torch
import xxhash

from plait import tables as t
from plait.tables import Table


def mix(x):
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def documented_draw(seed, name, id, column):
    row_seed = mix(mix(id) + mix(mix(seed) + xxhash.xxh64_intdigest(name.encode())))
    x = (column * 0x9E3779B9 + row_seed) % 2**32
    x = ((x ^ x >> 16) * 0x7FEB352D + (row_seed >> 32)) % 2**32
    x = (x ^ x >> 15) * 0x846CA68B % 2**32
    return (int(np.uint32(x ^ x >> 16).view(np.int32)) >> 7 | 1) / 2**24


def quantile(u):
    return NormalDist().inv_cdf((1 + u) / 2)


@pytest.mark.parametrize(
    ("initializer", "of_draw"),
    [
        (t.Uniform(-1, 3), lambda u: 1 + 2 * u),
        (t.Normal(1, 2), lambda u: 1 + 2 * quantile(u)),
        (t.TruncatedNormal(), lambda u: 0.05 * quantile(u * (2 * NormalDist().cdf(2) - 1))),
        (t.Constant(-2), lambda u: -2),
    ],
)
def test_first_values_are_as_documented(initializer, of_draw):
    ids = [0, -1, 2**63 - 1, -(2**63), *range(1, 60)]
    rows = Table(77, name="größe", seed=5, initializer=initializer).lookup(ids)
    expected = [[of_draw(documented_draw(5, "größe", id, column)) for column in range(77)] for id in ids]
    np.testing.assert_allclose(rows, expected, rtol=2e-6, atol=1e-6)


def test_first_values_look_independent():
    rows = Table(64, initializer=t.Normal(0, 1)).lookup(np.arange(20_000)).astype(float)
    assert abs(rows.mean()) < 0.004 and abs(rows.var() - 1) < 0.006 and abs((rows**4).mean() - 3) < 0.04
    assert abs(np.corrcoef(rows.T) - np.eye(64)).max() < 0.035
    assert abs((rows[1:] * rows[:-1]).mean()) < 0.004


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("mode", [None, "sum", "mean"])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (t.SGD(0.1), lambda w: torch.optim.SGD(w, 0.1)),
        (t.Adagrad(0.1), lambda w: torch.optim.Adagrad(w, 0.1)),
        (t.Adam(0.01), lambda w: torch.optim.SparseAdam(w, 0.01)),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_rows_match_pytorch(ours, theirs, mode, micro_batches):
    torch.manual_seed(0)
    table = Table(37, optimizer=ours, padding_id=3)
    weight = table.lookup(torch.arange(300)).double().requires_grad_()
    optimizer = theirs([weight])
    for _ in range(6):
        for _ in range(micro_batches):
            ids = torch.randint(300, (20, 7))
            if mode:
                expected = torch.nn.functional.embedding_bag(ids, weight, mode=mode, sparse=True, padding_idx=3)
            else:
                expected = torch.nn.functional.embedding(ids, weight, sparse=True, padding_idx=3)
            torch.testing.assert_close(table.lookup(ids.int(), mode=mode), expected.float())
            grads = torch.rand(expected.shape)
            expected.backward(grads.double())
            table.accumulate(ids, grads, mode=mode)
        table.step()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(table.lookup(torch.arange(300), train=False), weight.float())


def test_a_gradient_has_the_same_bits_whether_or_not_it_waits_in_memory():
    ids, grads = np.random.default_rng(0).integers(0, 900, (50, 30)), np.random.default_rng(1).random((50, 19), "f4")
    fused, summed = Table(19), Table(19)
    for table in (fused, summed):
        table.lookup(ids)
        table.accumulate(ids, grads, mode="mean")
    summed.accumulate([], np.zeros((0, 19), "f4"))
    fused.step()
    summed.step()
    assert fused.export()[1].tobytes() == summed.export()[1].tobytes()


def test_results_are_of_the_kind_given():
    table = Table(4)
    assert isinstance(table.lookup(torch.tensor([[1, 2]])), torch.Tensor)
    assert table.lookup(7).shape == (4,) and table.lookup([]).shape == (0, 4)
    column = np.array([(1, 2), (3, 4)], dtype=[("flag", "u1"), ("id", "i8")])["id"]
    assert np.array_equal(table.lookup(column), table.lookup(torch.arange(6)[2::2]).numpy())
    assert np.array_equal(table.lookup([1], offsets=[0, 0, 1, 1])[[0, 2]], np.zeros((2, 4)))


def test_a_timestamp_may_hold_for_several_ids():
    table = Table(1, evict=t.ByTime(10, every=1))
    table.lookup(torch.arange(6).view(3, 2), timestamps=torch.tensor([1, 5, 0]), mode="sum")
    table.lookup([7, 8], timestamps=11)
    table.step()
    assert table.export()[0].tolist() == [2, 3, 7, 8]
