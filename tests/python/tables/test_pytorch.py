from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import plait
from comm.ranks import on_threads
from plait import nn
from plait.tables import FTRL, SGD, Adagrad, Adam, NonFiniteGradient, Storage, Table
from tables.modules import assert_same_rows, deduplicated, jagged, with_dense_copy


def test_a_bag_matches_pytorchs_with_learned_weights_and_a_schedule():
    torch.manual_seed(0)
    table, weight = with_dense_copy(Table(6, optimizer=SGD(0.5)))
    bag = nn.EmbeddingBag(table)
    optimizers = [nn.TableOptimizer(bag), torch.optim.SGD([weight], 0.5)]
    schedules = [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5) for optimizer in optimizers]
    for _ in range(5):
        ids, offsets, weights = torch.randint(30, (12,)), torch.tensor([0, 5, 5, 7]), torch.rand(12, requires_grad=True)
        ours = bag(ids, offsets, weights)
        theirs = torch.nn.functional.embedding_bag(ids, weight, offsets, mode="sum", per_sample_weights=weights)
        gradients = []
        for pooled in (ours, theirs):
            torch.autograd.grad(pooled.sum(), weights, retain_graph=True)
            pooled.square().sum().backward()
            gradients.append(weights.grad)
            weights.grad = None
        assert_close(*gradients)
        assert_same_rows(table, weight)
        for each in optimizers + schedules:
            each.step()
        optimizers[1].zero_grad()
    assert_same_rows(table, weight)
    assert table.lr == 0.125


def test_a_collection_orders_by_table_and_then_by_feature():
    (a, a_weight), (b, b_weight) = (
        with_dense_copy(Table(dim, name=name, optimizer=SGD(1))) for dim, name in [(2, "a"), (3, "b")]
    )
    bags = {"x": [[1, 2], []], "unused": [[9], [9]], "y": [[3], [4, 4, 5]], "z": [[], [1]]}
    weights = torch.arange(9.0)
    for features in ({"y": "b", "z": "a", "x": "a"}, {"b": ["y"], "a": ["z", "x"]}):
        collection = nn.EmbeddingBagCollection([a, b], features)
        pooled = collection(jagged(bags, weights))
        x = torch.stack([a_weight[2], torch.zeros(2)])
        y = torch.stack([4 * b_weight[3], 11 * b_weight[4] + 7 * b_weight[5]])
        z = torch.stack([torch.zeros(2), 8 * a_weight[1]])
        assert pooled.keys() == ["z", "x", "y"]
        assert_close(pooled["x"], x)
        assert_close(pooled.values(), torch.cat([z, x, y], 1))
    pooled.values().sum().backward()
    (x.sum() + y.sum() + z.sum()).backward()
    nn.TableOptimizer(collection).step()
    assert_same_rows(a, a_weight - a_weight.grad)
    assert_same_rows(b, b_weight - b_weight.grad)
    with pytest.raises(ValueError, match=r"lacks the features \['y'\]"):
        collection(jagged({"x": [[100]], "z": [[100]]}))
    assert len(a) == 30


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("z", [[[7], [8, 8]], [[7], [8, 8], [], [2]]], ids=["uneven", "as if even"])
def test_inverse_indices_give_each_example_its_bag(mode, z):
    (a, a_weight), (b, b_weight) = (with_dense_copy(Table(3, name=name, optimizer=SGD(1))) for name in "ab")
    bags = {"x": [[1, 2], [], [3]], "unused": [[9]], "y": [[4, 4, 5], [1], [6], [2, 3]], "z": z}
    inverse = {"z": [1, 1, 0, 1, 1], "y": [3, 0, 0, 2, 1], "x": [2, 0, 1, 0, 0]}
    collection = nn.EmbeddingBagCollection([a, b], {"a": ["z", "x"], "b": ["y"]}, mode=mode)
    collection.prefetch(batch := deduplicated(bags, inverse))
    ours = collection(batch).values()

    def pool(weight, feature):
        own = [torch.tensor(bags[feature][index], dtype=torch.long) for index in inverse[feature]]
        offsets = torch.tensor([0, *map(len, own[:-1])]).cumsum(0)
        return torch.nn.functional.embedding_bag(torch.cat(own), weight, offsets, mode=mode)

    theirs = torch.cat([pool(a_weight, "z"), pool(a_weight, "x"), pool(b_weight, "y")], 1)
    assert_close(ours, theirs)
    for pooled in (ours, theirs):
        (pooled * torch.arange(45.0).view(5, 9)).sum().backward()
    nn.TableOptimizer(collection).step()
    assert_same_rows(a, a_weight - a_weight.grad)
    assert_same_rows(b, b_weight - b_weight.grad)


def test_inverse_indices_apply_to_features_with_equal_numbers_of_bags_too():
    table, weight = with_dense_copy(Table(2, name="a"))
    batch = deduplicated({"x": [[1], [2]]}, {"x": [1, 1, 0]}, weights=torch.tensor([3.0, 5.0]))
    pooled = nn.EmbeddingBagCollection([table], {"x": "a"})(batch)["x"]
    assert_close(pooled, torch.stack([5 * weight[2], 5 * weight[2], 3 * weight[1]]))


@pytest.mark.parametrize(
    ("inverse", "changes", "message"),
    [
        (None, {}, "different numbers of bags need inverse indices"),
        ({"x": [0, 0]}, {}, "lack the feature 'y'"),
        ({"x": [0, 1], "y": [0, 1]}, {}, "'x' has 1 bags, but an inverse index of 1"),
        ({"x": [0, 0], "y": [0, -1]}, {}, "an inverse index of -1"),
        ({"x": [0.0], "y": [0.0]}, {}, "must be int32 or int64"),
        ({"x": 0, "y": 0}, {}, "a row for each"),
        (None, {"stride_per_key": [1, 1]}, "must share the 4 lengths"),
        (None, {"stride_per_key": None, "variable_stride_per_key": True}, "needs stride_per_key"),
        (None, {"lengths": torch.tensor([5, -1, 0, 0])}, "0 or more"),
    ],
)
def test_a_batch_that_is_at_odds_with_itself_is_refused_and_makes_no_row(inverse, changes, message):
    batch, table = deduplicated({"x": [[1]], "y": [[2], [3], [4]]}, inverse), Table(2, name="a")
    vars(batch).update({name: lambda value=value: value for name, value in changes.items()})
    with pytest.raises((ValueError, TypeError), match=message):
        nn.EmbeddingBagCollection([table], {"a": ["x", "y"]})(batch)
    assert len(table) == 0


@pytest.mark.parametrize("inverse", [None, {"x": [2, 0, 1, 0], "y": [1, 1, 0, 1], "z": [0, 0, 0, 0]}])
def test_a_collection_of_sequences_gives_each_id_its_row(inverse):
    (a, a_weight), (b, b_weight) = (with_dense_copy(Table(3, name=name, optimizer=SGD(1))) for name in "ab")
    bags = {"x": [[1, 2], [], [3]], "unused": [[99]], "y": [[4, 4, 5], [1]], "z": [[]]}
    collection = nn.EmbeddingCollection([a, b], {"a": ["z", "x"], "b": ["y"]})
    sequences = collection(deduplicated(bags, inverse, weights=jagged(bags).values() / 2))
    assert list(sequences) == ["z", "x", "y"] and len(a) == len(b) == 30
    for feature, weight in {"x": a_weight, "y": b_weight, "z": a_weight}.items():
        own = [bags[feature][index] for index in inverse[feature]] if inverse else bags[feature]
        ours, theirs = sequences[feature], [weight[bag] for bag in own]
        assert_close(ours.to_dense(), theirs)
        assert_close(ours.to_padded_dense(), torch.nn.utils.rnn.pad_sequence(theirs, batch_first=True))
        assert ours.lengths().tolist() == ours.offsets().diff().tolist() == list(map(len, own))
        assert ours.weights_or_none().tolist() == [id / 2 for bag in own for id in bag]
        (ours.values().square().sum() + torch.cat(theirs).square().sum()).backward(retain_graph=True)
    nn.TableOptimizer(collection).step()
    assert_same_rows(a, a_weight - a_weight.grad)
    assert_same_rows(b, b_weight - b_weight.grad)


def test_a_models_type_is_that_of_its_results_while_rows_stay_f32():
    table, weight = with_dense_copy(Table(4, optimizer=SGD(1e-4)))
    model = torch.nn.Sequential(nn.EmbeddingBag(table), torch.nn.Linear(4, 1)).to(torch.bfloat16).to("cpu")
    ids = torch.tensor([[1, 2], [3, 3]])
    ours, theirs = model(ids), model[1](weight[ids].sum(1).bfloat16())
    assert_close(ours, theirs, rtol=0, atol=0)
    (ours + theirs).sum().backward()
    table.step()
    assert_close(table.lookup(torch.arange(30)), weight.detach() - 1e-4 * weight.grad, rtol=0, atol=1e-8)
    assert [convert()[0](ids).dtype for convert in (model.double, model.float)] == [torch.float64, torch.float32]


def test_pretrained_rows_give_what_pytorchs_give(tmp_path):
    weight, ids = torch.randn(500, 8).index_fill(0, torch.tensor(3), 0), torch.tensor([[0, 3, 499], [7, 7, 3]])
    storage = Storage(memory=4000, disk=tmp_path)
    ours = nn.EmbeddingBag.from_pretrained(weight, mode="mean", padding_id=3, storage=storage, optimizer=Adam())
    assert_close(ours(ids), torch.nn.EmbeddingBag.from_pretrained(weight, padding_idx=3)(ids))
    assert not ours(ids).requires_grad
    named = nn.Embedding.from_pretrained(weight.half(), ids=-(10**12) * torch.arange(500), freeze=False)
    assert_close(rows := named(-(10**12) * ids), weight.half()[ids].float())
    assert rows.requires_grad and len(named.table) == 500
    for arguments, message in [
        ({"embeddings": weight[0]}, r"\[rows, dim\]"),
        ({"embeddings": weight[:2], "ids": [5, 5]}, "must be distinct"),
        ({"embeddings": weight, "ids": [5]}, "one for each of 500 rows"),
        ({"embeddings": weight, "padding_id": 0}, "holds other values"),
    ]:
        with pytest.raises(ValueError, match=message):
            nn.Embedding.from_pretrained(**arguments)


def test_ranks_may_bring_different_numbers_of_pretrained_rows(tmp_path):
    weight = torch.randn(100, 4)

    def run(comm):
        own, storage = torch.arange(100).split([1, 99])[comm.rank], Storage(memory=1000, disk=tmp_path)
        module = nn.Embedding.from_pretrained(weight[own], ids=own, comm=comm, storage=storage)
        assert_close(module.table.export(), (np.arange(100), weight.numpy()), rtol=0, atol=0)

    on_threads(2, run)


@pytest.mark.parametrize("module", [nn.Embedding, nn.EmbeddingBag])
def test_nested_and_sparse_ids_are_refused(module):
    nested = torch.nested.nested_tensor([torch.arange(2), torch.arange(3)], layout=torch.jagged)
    for ids in (nested, torch.eye(2).long().to_sparse()):
        with pytest.raises(TypeError, match="nested or sparse"):
            module(Table(2))(ids)


def test_eval_makes_no_rows_and_a_frozen_module_learns_nothing():
    module = nn.Embedding(Table(3))
    assert not module.eval()(torch.tensor([1])).any() and len(module.table) == 0
    assert not module.train().requires_grad_(False)(torch.tensor([1])).requires_grad


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_counts_once(reentrant):
    module = nn.Embedding(Table(3, admit_after=2, optimizer=SGD(1)))
    scale = torch.ones(3, requires_grad=True)
    checkpoint(lambda scale: module(torch.tensor([1, 2, 2])) * scale, scale, use_reentrant=reentrant).sum().backward()
    module.table.step()
    assert module.table.export()[0].tolist() == [2]
    assert_close(module.table.export()[1], Table(3).lookup([2]) - 2)


def test_a_lookup_before_admission_gives_no_gradient():
    def run(comm):
        module = nn.Embedding(Table(3, admit_after=2 * comm.size, optimizer=SGD(1), comm=comm))
        ids = torch.arange(8)
        (100 * module(ids) + module(ids)).sum().backward()
        module.table.step()
        assert_close(module.table.export()[1], Table(3).lookup(np.arange(8)) - 1)

    on_threads(1, run)
    on_threads(2, run)


@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_loss_scaler_unscales_and_skips(unscales_first):
    table, weight = with_dense_copy(Table(4, optimizer=SGD(1)))
    module = nn.Embedding(table)
    optimizer, scaler = nn.TableOptimizer(module), torch.amp.GradScaler("cpu", init_scale=1024)
    for factor in (1, float("inf"), 1):
        scaler.scale(factor * module(torch.arange(30)).sum()).backward()
        if unscales_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512 and table.steps == 2
    assert_same_rows(table, weight - 2)


def test_without_a_scaler_a_bad_gradient_stops_every_table():
    model = torch.nn.ModuleList(nn.Embedding(Table(2, name=name)) for name in "ab")
    optimizer, ids = nn.TableOptimizer(model), torch.tensor([1])
    before = [module(ids).detach() for module in model]
    (model[0](ids) + model[1](ids) * float("nan")).sum().backward()
    with pytest.raises(NonFiniteGradient, match='table "b"'):
        optimizer.step()
    optimizer.step()
    assert_close([module(ids) for module in model], before, rtol=0, atol=0)


def test_a_failed_step_goes_on_from_its_table():
    model = torch.nn.ModuleList(
        nn.Embedding(Table(2, name=name, optimizer=rule)) for name, rule in [("a", SGD(1)), ("b", FTRL(0))]
    )
    optimizer = nn.TableOptimizer(model)
    sum(module(torch.tensor(1)).sum() for module in model).backward()
    with pytest.raises(ValueError, match="FTRL divides by lr"):
        optimizer.step()
    optimizer.param_groups[1].update(lr=0.5)
    optimizer.step()
    assert [module.table.steps for module in model] == [1, 1] and model[1].table.lr == 0.5


def test_inside_ddp_a_table_needs_a_communicator(monkeypatch):
    ddp = SimpleNamespace(process_group=SimpleNamespace(size=lambda: 2))
    monkeypatch.setattr(torch.nn.parallel.DistributedDataParallel, "_active_ddp_module", ddp)
    with pytest.raises(ValueError, match="has no comm"):
        nn.Embedding(Table(2))(torch.tensor(1))


def test_ids_changed_before_the_backward_pass_are_noticed():
    ids = torch.tensor([1, 2])
    rows = nn.Embedding(Table(2))(ids)
    ids += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        rows.sum().backward()


def small_model(width=1, **options):
    return torch.nn.Sequential(
        nn.EmbeddingBag(Table(4, optimizer=Adam(0.1), **options), mode="mean"), torch.nn.Linear(4, width)
    )


def test_resuming_equals_never_stopping(tmp_path):
    def run(steps, resume):
        torch.manual_seed(resume)
        model = small_model(storage=Storage(memory=2000, disk=tmp_path / f"disk{resume}{len(steps)}"))
        optimizers = [torch.optim.AdamW(model.parameters()), nn.TableOptimizer(model)]
        stateful = optimizers + [torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5]) for optimizer in optimizers]
        if resume:
            for each, state in zip(stateful, nn.load(tmp_path / "saved", model), strict=True):
                each.load_state_dict(state)
        for step in steps:
            model(torch.arange(20).view(5, 4) * step).square().sum().backward()
            for each in stateful:
                each.step()
            model.zero_grad()
            nn.save(tmp_path / "saved", model, [each.state_dict() for each in stateful], incremental=step > 0)
        return model[0].table.export(), list(model.parameters())

    whole = run(range(7), False)
    run(range(3), False)
    assert_close(run(range(3, 7), True), whole, rtol=0, atol=0)


def test_a_checkpoint_that_does_not_fit_leaves_the_model_alone(tmp_path):
    nn.save(tmp_path, small_model(), {"array": np.arange(3, dtype="f2"), "number": np.float32(2)})
    assert_close(nn.load(tmp_path, small_model()), {"array": np.arange(3, dtype="f2"), "number": 2.0})
    other_optimizer = torch.nn.Sequential(nn.EmbeddingBag(Table(4, optimizer=Adagrad())), torch.nn.Linear(4, 1))
    for model, message in [
        (small_model(width=2), r"1.weight is \[2, 4\], but the checkpoint's is \[1, 4\]"),
        (small_model(name="other"), 'no table "other"'),
        (other_optimizer, "has dim 4, Adagrad and no eviction, but the checkpoint's has dim 4, Adam"),
    ]:
        before = model(torch.tensor([[1, 2]]))
        with pytest.raises(plait.CheckpointError, match=message):
            nn.load(tmp_path, model)
        assert_close(model.eval()(torch.tensor([[1, 2]])), before)
    with pytest.raises(plait.CheckpointError, match="weights or other extras, which would be lost"):
        small_model()[0].table.save(tmp_path)
    with pytest.raises(TypeError, match=r"extra\.0\.when is a range"):
        nn.save(tmp_path, small_model(), [{"when": range(3)}])


def test_rows_alone_load_where_their_optimizer_state_would_not_fit(tmp_path):
    source, ids = small_model(), torch.arange(100).view(50, 2)
    for _ in range(2):
        source[0].table.step()
        source(ids).sum().backward()
    nn.save(tmp_path, source, "extra")
    table = Table(4, optimizer=SGD(1), storage=Storage(memory=100 * 4 * 4))
    target = torch.nn.Sequential(nn.EmbeddingBag(table, mode="mean"), torch.nn.Linear(4, 1))
    assert nn.load(tmp_path, target, rows_only=True) == "extra"
    table.step()
    assert_close(target.eval()(ids), source.eval()(ids), rtol=0, atol=0)
    assert table.optimizer == SGD(1)


def test_a_state_dict_holds_the_rows_or_says_that_it_cannot(tmp_path):
    source, target = small_model(seed=1), small_model(storage=Storage(memory=2 * 48))
    expected = source(torch.tensor([[1, 2]]))
    target(torch.tensor([[2, 3]]))
    target.load_state_dict(source.state_dict())
    assert target[0].table.export()[0].tolist() == [1, 2]
    assert_close(target(torch.tensor([[1, 2]])), expected)
    with pytest.raises(RuntimeError, match=r"Missing key.*0.ids"):
        target.load_state_dict(source[1].state_dict(prefix="1."))
    with pytest.raises(plait.Error, match=r"use plait\.nn\.save"):
        small_model(storage=Storage(memory=999, disk=tmp_path)).state_dict()
