"""The jagged operators against loops over lists."""

import random
from itertools import accumulate, pairwise

import pytest
import torch
from torch.autograd import gradcheck

from devices import on_both
from plait import ops


@on_both()
def test_cumsum():
    for dtype in (torch.int32, torch.int64):
        x = torch.tensor([[3, 9, 0, 9, 2], [1, 9, 1, 9, 1]], dtype=dtype)[:, ::2]
        assert torch.equal(ops.asynchronous_complete_cumsum(x), torch.tensor([[0, 3, 3, 5], [0, 1, 2, 3]], dtype=dtype))
        assert ops.asynchronous_complete_cumsum(x[0]).tolist() == [0, 3, 3, 5]
        assert ops.asynchronous_complete_cumsum(x[0, :0]).tolist() == [0]


@on_both("dtype", [torch.int32, torch.int64])
def test_cumsum_is_exact_up_to_the_largest_sum(dtype):
    most, draw = torch.iinfo(dtype).max, random.Random(0)
    for count in (1, 7, 8, 9, 16, 33, 2100):
        for low, high in ((0, 20), (-20, 20), (0, most // count)):
            terms = [draw.randint(low, high) for _ in range(count)]
            sums = ops.asynchronous_complete_cumsum(torch.tensor(terms, dtype=dtype))
            assert sums.tolist() == [*accumulate(terms, initial=0)]
        full = [most // count] * count + [most % count]
        assert ops.asynchronous_complete_cumsum(torch.tensor(full, dtype=dtype))[-1] == most
        for beyond in ([*full, 1], [*full, 1, -1], [-term for term in (*full, 2)]):
            with pytest.raises(ValueError, match="does not fit"):
                ops.asynchronous_complete_cumsum(torch.tensor(beyond, dtype=dtype))


def places(offsets, part):
    """Each row under a part, and its indices."""
    for index, inner in enumerate(range(*offsets[0][part : part + 2])):
        yield from (
            (((index, *rest), row) for rest, row in places(offsets[1:], inner)) if offsets[1:] else [((index,), inner)]
        )


@on_both("seed", range(24), sample=12)
def test_padding_and_back(seed):
    r = random.Random(seed)
    count = batch = r.choice([0, 1, 6])
    offsets = []
    for _ in range(1 + seed % 4):
        offsets.append([0, *accumulate(r.randrange(5) for _ in range(count))])
        count = offsets[-1][-1]
    extents, width = [r.choice([0, 2, 3, 6]) for _ in offsets], r.choice([(), (1,), (700,), (16,)])
    values = torch.randint(1, 99, (count, *width)).to(
        r.choice([torch.float32, torch.bfloat16, torch.int64, torch.uint8])
    )
    padding = r.choice([0, 7])
    expected, kept = values.new_full((batch, *extents, *width), padding), torch.zeros_like(values)
    for b in range(batch):
        for indices, row in places(offsets, b):
            if all(index < extent for index, extent in zip(indices, extents, strict=True)):
                expected[(b, *indices)] = kept[row] = values[row]
    tensors = [torch.tensor(level, dtype=r.choice([torch.int32, torch.int64])) for level in offsets]
    assert torch.equal(ops.jagged_to_padded_dense(values, tensors, extents, padding), expected)
    back, same_offsets = ops.dense_to_jagged(expected, tensors, r.choice([None, count]))
    assert torch.equal(back, kept) and same_offsets == tensors


@on_both("permute", [[2, 0, 1], [1, 1, 2, 1], []])
def test_permuting_features(permute):
    lengths = torch.tensor([[2, 0], [1, 3], [0, 0]], dtype=torch.int32)
    values, weights = torch.arange(6) * 10**12, torch.rand(6)
    runs = list(pairwise([0, 2, 6, 6]))
    taken = [place for feature in permute for place in range(*runs[feature])]
    found = ops.permute_2D_sparse_data(torch.tensor(permute, dtype=torch.int32), lengths, values, weights)
    assert all(map(torch.equal, found, [lengths[permute], values[taken], weights[taken]]))
    assert ops.permute_2D_sparse_data(torch.tensor(permute).long(), lengths, values, None, len(taken))[2] is None


@on_both("dtype", [torch.uint8, torch.float32, torch.int64])
def test_permuting_long_features(dtype):
    lengths, values = torch.tensor([[9000, 1], [0, 4], [4096, 4096]]), torch.arange(17197).to(dtype)
    first, _, last = values.split([9001, 4, 8192])
    assert torch.equal(ops.permute_2D_sparse_data(torch.tensor([2, 0]), lengths, values)[1], torch.cat([last, first]))


@on_both()
def test_gradients():
    offsets, lengths = [torch.tensor([0, 4, 4, 5])], torch.tensor([[2, 0], [1, 2]])
    values, dense, flat = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(5, 2), (3, 2, 2), (5,)]
    )
    assert gradcheck(lambda x: ops.jagged_to_padded_dense(x, offsets, [3], 1.5), values)
    assert gradcheck(lambda x: ops.dense_to_jagged(x.mT, offsets)[0], dense)
    assert gradcheck(lambda x: ops.permute_2D_sparse_data(torch.tensor([1, 1]), lengths, torch.arange(5), x)[2], flat)


def test_they_compile():
    def attend(x, lengths):
        offsets = ops.asynchronous_complete_cumsum(lengths)
        values = ops.dense_to_jagged(x, [offsets], 5)[0][:, None]
        out = ops.hstu_attention(values, values, values, cu_seqlens_q=offsets, max_seq_len=4)
        return ops.jagged_to_padded_dense(out[:, 0], [offsets], [4])

    x, lengths = torch.randn(2, 4, 3, requires_grad=True), torch.tensor([4, 1])
    results = [
        function(x, lengths) for function in (attend, torch.compile(attend, backend="aot_eager", fullgraph=True))
    ]
    assert torch.equal(*results) and torch.equal(*(torch.autograd.grad(out.sum(), x)[0] for out in results))


X, OFFSETS, LENGTHS = torch.ones(3, 2), torch.tensor([0, 1, 3]), torch.tensor([[1, 2]])


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.asynchronous_complete_cumsum(X), "must be int32 or int64"),
        (lambda: ops.asynchronous_complete_cumsum(torch.full((3,), 2**30, dtype=torch.int32)), "does not fit in int32"),
        (lambda: ops.jagged_to_padded_dense(X, OFFSETS, [2]), "a list of tensors"),
        (lambda: ops.jagged_to_padded_dense(X, [OFFSETS], [2, 2]), "max_lengths must list 1"),
        (lambda: ops.jagged_to_padded_dense(X, [OFFSETS + 1], [2]), "start with 0"),
        (lambda: ops.jagged_to_padded_dense(X, [OFFSETS * 2], [2]), "beyond the 3 rows"),
        (lambda: ops.jagged_to_padded_dense(X, [torch.tensor([0, 3, 2])], [2]), "not decrease"),
        (lambda: ops.dense_to_jagged(X, [OFFSETS]), r"offsets must have shape \[4\]"),
        (lambda: ops.permute_2D_sparse_data(torch.tensor([1]), LENGTHS, X[:, 0]), "permute must be from 0 to 0"),
        (lambda: ops.permute_2D_sparse_data(torch.tensor([0]), LENGTHS, X[0]), "at most the 2 values"),
        (lambda: ops.permute_2D_sparse_data(torch.tensor([0]), torch.tensor([[-1, 4]]), X[:, 0]), "must be 0 or more"),
        (lambda: ops.permute_2D_sparse_data(torch.tensor([0]), LENGTHS, X[:, 0], None, 9), "add up to 3, not 9"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
