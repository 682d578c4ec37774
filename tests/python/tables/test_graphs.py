"""Tables under `torch.compile` and `torch.export`, against the same models run eagerly."""

import io

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from plait import nn
from plait.tables import SGD, ByTime, Storage, Table
from tables.modules import Batch, deduplicated

BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.large)]


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch._dynamo.reset()


class Mixed(torch.nn.Module):
    """Its rows depend on how often, and in which order, each id is looked up."""

    def __init__(self):
        super().__init__()
        self.table = Table(3, optimizer=SGD(0.1), admit_after=9, evict=ByTime(2, every=1), padding_id=0)
        self.rows, self.sums = nn.Embedding(self.table), nn.EmbeddingBag(self.table)
        self.means = nn.EmbeddingBag(self.table, mode="mean")
        self.scale = torch.nn.Parameter(torch.ones(3))

    def forward(self, ids, time):
        self.rows(ids[:1], timestamps=time)
        twice = self.rows(ids, timestamps=time) + 2 * self.rows(ids, timestamps=time)
        offsets, weights = torch.arange(ids.shape[0]) * 2, self.scale.repeat(ids.shape[0])
        sums = self.sums(ids.flatten(), offsets, weights, timestamps=time)
        means = checkpoint(lambda: self.means(ids, timestamps=time).sin() * self.scale, use_reentrant=False)
        return twice.sum(1) + sums + means


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_compiled_model_trains_as_an_eager_one_with_one_graph_for_all_tables_and_sizes(backend):
    def train(model, run):
        torch.manual_seed(0)
        optimizers = [nn.TableOptimizer(model), torch.optim.SGD(model.parameters(), 0.1)]
        for time in range(2, 8):
            out = run(torch.randint(30, (3 + time, 3)), time)
            out.sin().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            yield out, model.table.export(), model.table.stats().unadmitted, model.scale.clone()

    def compiled():
        return train(model := Mixed(), torch.compile(model, fullgraph=True, backend=backend, dynamic=True))

    expected = list(train(model := Mixed(), model))
    assert model.table.stats().evictions and 0 < len(model.table) < 29
    with torch._dynamo.config.patch(recompile_limit=1):
        assert_close([list(compiled()), list(compiled())], [expected] * 2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_compiled_table_learns_only_from_the_backward_passes_that_are_for_it(backend):
    module, ids = nn.EmbeddingBag(Table(2, optimizer=SGD(1))).bfloat16(), torch.tensor([[1, 2]])
    compiled, weights = torch.compile(module, fullgraph=True, backend=backend), torch.ones(1, 2, requires_grad=True)
    first = module.table.lookup(ids)
    assert_close(torch.autograd.grad(compiled(ids, None, weights).sum(), weights)[0], first.sum(2))
    optimizer, scaler = nn.TableOptimizer(module), torch.amp.GradScaler("cpu")
    for factor in (1, torch.inf):
        out = compiled(ids)
        assert out.dtype == torch.bfloat16
        scaler.scale(factor * out.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_close(module.table.lookup(ids), first - 1)
    assert scaler.get_scale() == 2**15


class Collections(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = [Table(2, name=name, optimizer=SGD(0.1), admit_after=2) for name in "ab"]
        self.bags = nn.EmbeddingBagCollection(self.tables, {"a": ["z", "x"], "b": ["y"]})
        self.sequences = nn.EmbeddingCollection(self.tables[:1], {"a": ["x", "y"]})

    def forward(self, batch):
        return self.bags(batch).values(), self.sequences(batch)["y"].values()


def random_batch(size):
    lengths = torch.randint(4, (3 * size,))
    return Batch([*"xyz"], torch.randint(30, (total := int(lengths.sum()),)), lengths, torch.rand(total))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("is_variable", [False, True])
def test_compiled_collections_train_as_eager_ones(backend, is_variable):
    def train(model, run):
        torch.manual_seed(0)
        bags = {"x": [[1, 2], [], [3]], "y": [[4, 4, 5], [1]], "z": [[]]}
        for size in (4, 5, 7):
            inverse = {key: torch.randint(len(own), (size,)).tolist() for key, own in bags.items()}
            outs = run(deduplicated(bags, inverse) if is_variable else random_batch(size))
            sum(out.sin().sum() for out in outs).backward()
            nn.TableOptimizer(model).step()
            yield outs, [table.export() for table in model.tables]

    eager, model = Collections(), Collections()
    compiled = torch.compile(model, fullgraph=True, backend=backend, dynamic=True)
    with torch._dynamo.config.patch(recompile_limit=1, capture_scalar_outputs=torch.__version__ < "2.14"):
        assert_close(list(train(model, compiled)), list(train(eager, eager)))
        if is_variable:
            wrong = {"x": [0] * 7, "y": [-1] * 7, "z": [0] * 7}
            with pytest.raises(ValueError, match="'y' has 2 bags, but an inverse index of -1"):
                compiled(deduplicated({"x": [[1, 2], [], [3]], "y": [[4, 4, 5], [1]], "z": [[]]}, wrong))
        else:
            (batch := random_batch(6)).lengths().add_(1)
            with pytest.raises(ValueError, match="the lengths add up to"):
                compiled(batch)


class Served(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        table = Table(2, name="a", padding_id=0, default_row=[1, 2], storage=Storage(memory=999, disk=folder))
        table.lookup([-(2**63), 1, 2, 5, 10**15])
        self.rows, self.means = nn.Embedding(table), nn.EmbeddingBag(table, mode="mean")
        self.bags = nn.EmbeddingBagCollection([table, Table(3, name="empty")], {"x": "a", "y": "empty"})

    def forward(self, ids, lengths):
        flat, offsets = ids.flatten(), torch.arange(ids.shape[0])
        batch = Batch(["x", "y"], flat, lengths.flatten(), flat.float().cos())
        return self.rows(ids), self.means(ids), self.means(flat, offsets), self.bags(batch).values()


def test_an_exported_program_holds_one_copy_of_the_rows_and_needs_only_pytorch(tmp_path):
    model, free = Served(tmp_path), torch.export.Dim.DYNAMIC
    example = torch.ones(4, 2, dtype=torch.long), torch.ones(2, 4, dtype=torch.long)
    with pytest.raises(ValueError, match=r"call eval\(\) on the model first"):
        torch.export.export(model, example)
    with pytest.raises(Exception, match="use strict=False"):
        torch.export.export(model.eval(), example, strict=True)
    program = torch.export.export(model, example, dynamic_shapes=[{0: free}, {1: free}])
    assert "plait" not in {getattr(node.target, "namespace", None) for node in program.graph.nodes}
    assert [value.shape for value in program.constants.values()].count((7, 2)) == 1
    torch.export.save(program, file := io.BytesIO())
    ids = torch.tensor([[0, 0], [5, 0], [2**63 - 1, 3], [-(2**63), 10**15], [1, 2]])
    lengths = torch.tensor([[3, 0, 4, 1, 0], [0, 0, 0, 2, 0]])
    assert_close(torch.export.load(file).module()(ids, lengths), model(ids, lengths))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
def test_a_trace_reads_its_ids():
    module = nn.EmbeddingBag.from_pretrained(weight := torch.randn(9, 2)).eval()
    assert_close(torch.jit.trace(module, torch.tensor([[1, 2]]))(torch.tensor([[3], [8]])), weight[[3, 8]])
