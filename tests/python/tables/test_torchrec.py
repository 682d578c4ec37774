"""The collections against TorchRec's, on its own batches. It needs FBGEMM, and so an older PyTorch than the newest.
These run where PLAIT_TEST_TORCHREC is set, and then fail if it does not load."""

import os

import pytest
import torch
from torch.testing import assert_close

from plait import nn
from plait.tables import SGD, Table
from tables.modules import assert_same_rows

pytestmark = pytest.mark.skipif("PLAIT_TEST_TORCHREC" not in os.environ, reason="PLAIT_TEST_TORCHREC is not set")

KEYS, FEATURES, ROWS = ["x", "unused", "y", "z"], {"a": ["z", "x"], "b": ["y"]}, 20
STRIDES = {
    "variable": [[3], [1], [6], [2]],
    "as if even": [[3], [1], [6], [6]],
    "of two ranks": [[1, 2], [1, 0], [4, 2], [0, 2]],
    "even, with indices": [[4]] * 4,
}


def random_batch(kind, weighted=False):
    from torchrec import KeyedJaggedTensor

    strides = STRIDES.get(kind)
    lengths = torch.randint(4, (sum(map(sum, strides)) if strides else 5 * len(KEYS),), dtype=torch.int32)
    total = int(lengths.sum())
    parts = {"values": torch.randint(ROWS, (total,)), "weights": torch.rand(total) if weighted else None}
    if kind == "offsets":
        return KeyedJaggedTensor(KEYS, offsets=torch.cat([lengths.new_zeros(1), lengths]).cumsum(0), **parts)
    if strides:
        indices = torch.stack([torch.randint(sum(own), (7,)) for own in strides])
        parts |= {"stride_per_key_per_rank": strides, "inverse_indices": (KEYS[::-1], indices.flip(0))}
    batch = KeyedJaggedTensor(KEYS, lengths=lengths, **parts)
    return batch.permute([3, 0, 2]) if kind == "permuted" else batch


def configs(kind, **options):
    return [
        kind(name=name, embedding_dim=4, num_embeddings=ROWS, feature_names=own, **options)
        for name, own in FEATURES.items()
    ]


def tables_like(modules):
    tables = [Table(4, name=name, optimizer=SGD(1)) for name in modules]
    for table in tables:
        table.assign(torch.arange(ROWS), modules[table.name].weight.detach())
    return tables


def assert_same_step(ours, modules, results):
    assert_close(*results)
    sum(result.sin().sum() for result in results).backward()
    nn.TableOptimizer(ours).step()
    for name, module in modules.items():
        assert_same_rows(ours.tables[name], module.weight - module.weight.grad)


@pytest.mark.parametrize("kind", ["lengths", "offsets", "permuted", *STRIDES])
@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_bags_equal_torchrecs(kind, mode, weighted):
    import torchrec

    torch.manual_seed(0)
    pooling = torchrec.PoolingType[mode.upper()]
    theirs = torchrec.EmbeddingBagCollection(configs(torchrec.EmbeddingBagConfig, pooling=pooling), weighted)
    ours = nn.EmbeddingBagCollection(tables_like(theirs.embedding_bags), FEATURES, mode=mode)
    pooled, expected = ours(batch := random_batch(kind, weighted)), theirs(batch)
    assert (pooled.keys(), pooled.length_per_key()) == (expected.keys(), expected.length_per_key())
    assert_close(pooled.to_dict(), expected.to_dict())
    assert_same_step(ours, theirs.embedding_bags, [pooled.values(), expected.values()])


def with_a_bag_for_each_example(batch):
    """As TorchRec's sharded collection reads a batch. Its local one ignores inverse indices."""
    from torchrec import KeyedJaggedTensor

    if batch.inverse_indices_or_none() is None:
        return batch
    keys, indices = batch.inverse_indices()
    bags = [batch[key].to_dense()[index] for key, own in zip(keys, indices, strict=True) for index in own]
    return KeyedJaggedTensor(keys, torch.cat(bags), lengths=torch.tensor(list(map(len, bags)), dtype=torch.int32))


@pytest.mark.parametrize("kind", ["lengths", "permuted", *STRIDES])
def test_sequences_equal_torchrecs(kind):
    import torchrec

    torch.manual_seed(0)
    theirs = torchrec.EmbeddingCollection(configs(torchrec.EmbeddingConfig))
    ours = nn.EmbeddingCollection(tables_like(theirs.embeddings), FEATURES)
    results = ours(batch := random_batch(kind)), theirs(with_a_bag_for_each_example(batch))
    assert list(results[0]) == list(results[1])
    for method, *arguments in [["lengths"], ["offsets"], ["to_dense"], ["to_padded_dense"], ["to_padded_dense", 2, 9]]:
        assert_close(*([getattr(each, method)(*arguments) for each in result.values()] for result in results))
    assert_same_step(ours, theirs.embeddings, [torch.cat([each.values() for each in by.values()]) for by in results])


@pytest.mark.parametrize("kind", ["lengths", "variable"])
def test_a_compiled_collection_takes_torchrecs_batches(kind):
    import torchrec

    torch.manual_seed(0)
    torch._dynamo.reset()
    theirs = torchrec.EmbeddingBagCollection(configs(torchrec.EmbeddingBagConfig), is_weighted=True)
    ours = nn.EmbeddingBagCollection(tables_like(theirs.embedding_bags), FEATURES)
    pooled = torch.compile(ours, fullgraph=True, backend="aot_eager")(batch := random_batch(kind, weighted=True))
    assert_same_step(ours, theirs.embedding_bags, [pooled.values(), theirs(batch).values()])
