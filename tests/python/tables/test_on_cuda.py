"""Tables on a GPU, beside those on the CPU. test_random_use.py mixes all their features."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import plait
from comm.ranks import on_threads
from cuda_tensors import cuda_tensors
from devices import EVERYTHING, Tally, needs_real_gpu, needs_stand_in
from plait import nn
from plait import tables as t

DIM = 8
ROW_BYTES = 2 * 4 * DIM  # With Adagrad's state.


def pair(dim=DIM, storage=None, **options):
    return t.Table(dim, **options), t.Table(dim, **options, storage=storage, device="cuda")


def train(table, batches, *, prefetch=False):
    for batch, coming in zip(batches, [*batches[1:], None], strict=True):
        if prefetch and coming is not None:
            table.prefetch(coming)
        table.accumulate(batch, table.lookup(batch, mode="mean") + 1, mode="mean")
        table.step()
    return table


def assert_same_rows(first, second, **tolerance):
    (ids, rows), (other_ids, other_rows) = first.export(), second.export()
    np.testing.assert_array_equal(ids, other_ids)
    np.testing.assert_allclose(rows, other_rows, **({"rtol": 0} | tolerance))


def test_budget_and_prefetching_change_no_bit(moved_arrays, tmp_path):
    batches = list(np.random.default_rng(0).zipf(1.1, (12, 8, 6)) % 400 * 2**50)
    on_cpu, whole = (train(table, batches) for table in pair())
    assert_same_rows(whole, on_cpu, atol=1e-6)
    assert whole.device_stats().fetched == whole.device_stats().rows == len(whole)
    for rows, prefetch, host in ((48, False, {}), (110, True, {}), (60, True, {"memory": 4000, "disk": tmp_path})):
        storage = t.Storage(device_memory=rows * ROW_BYTES, **host)
        table = train(t.Table(DIM, storage=storage, device="cuda"), batches, prefetch=prefetch)
        assert table.device_stats().memory_bytes == rows * ROW_BYTES
        assert_same_rows(table, whole)


def test_prefetched_rows_are_not_fetched_again(moved_arrays):
    table = t.Table(DIM, device="cuda")
    table.assign(np.arange(100), rows := np.arange(800, dtype="f4").reshape(100, DIM))
    table.prefetch(np.arange(40, 140))
    np.testing.assert_array_equal(table.lookup(np.arange(30, 100)), rows[30:])
    stats = table.device_stats()
    assert (stats.rows, stats.prefetched, stats.fetched, len(table)) == (70, 60, 10, 100)


@pytest.mark.parametrize("count", [2500, *([300_000] if EVERYTHING else [])])
def test_the_gradients_of_frequent_ids_are_summed_in_a_fixed_order(count, moved_arrays):
    random = np.random.default_rng(1)
    ids, grads = random.zipf(1.5, count) % 1000, random.uniform(-1, 1, (count, 3)).astype("f4")
    expected = np.zeros((1000, 3))
    np.add.at(expected, ids, grads)
    results = []
    for _ in range(2):
        table = t.Table(3, optimizer=t.SGD(1), initializer=t.Constant(0), device="cuda")
        table.lookup(random.permutation(np.unique(ids)))
        table.accumulate(ids, grads)
        table.step()
        results.append(table.export()[1])
    np.testing.assert_allclose(results[0], -expected[np.unique(ids)], atol=1e-6 * count**0.5)
    np.testing.assert_array_equal(*results)


def test_tables_share_a_budget(moved_arrays):
    storage = t.Storage(device_memory=100 * ROW_BYTES)
    pairs = [pair(storage=storage, name=name) for name in "ab"]
    for first, turn in enumerate((0, 0, 1, 1, 0, 1)):
        for table in pairs[turn]:
            train(table, [np.arange(60).reshape(6, 10) + 30 * first])
        assert sum(table.device_stats().memory_bytes for _, table in pairs) <= 100 * ROW_BYTES
    for tables in pairs:
        assert_same_rows(*tables, atol=1e-6)


def test_checkpoints_go_between_devices_with_pending_gradients(moved_arrays, tmp_path):
    batches = list(np.random.default_rng(2).integers(0, 50, (4, 5, 3)))
    table = train(t.Table(DIM, optimizer=t.Adam(0.1), device="cuda"), batches[:1])
    table.save(tmp_path)
    train(table, batches[1:3]).accumulate(batches[2], np.ones((5, 3, DIM), "f4"))
    table.save(tmp_path, incremental=True)
    on_cpu, on_gpu = (t.Table.load(tmp_path, device=device) for device in ("cpu", "cuda"))
    assert_same_rows(on_cpu, table)
    assert (on_cpu.device, on_gpu.device) == ("cpu", "cuda:0")
    for each in (table, on_cpu, on_gpu):
        train(each, batches[3:])
    assert_same_rows(on_gpu, table)
    assert_same_rows(on_cpu, table, atol=1e-6)


def fit(device, place="cpu", wrap=lambda model: model):
    """A model with admission, padding, learned weights and clipping. Its tensors are on `place`."""
    torch.manual_seed(0)
    table = t.Table(DIM, optimizer=t.Adam(0.1), admit_after=2, padding_id=0, evict=t.ByTime(3, every=2), device=device)
    model = torch.nn.ModuleList([nn.EmbeddingBag(table), torch.nn.Linear(DIM, 1)]).to(place)
    optimizers, norms = [nn.TableOptimizer(model), torch.optim.SGD(model.parameters(), 0.1)], []
    bag = wrap(model[0])
    for time in range(6):
        ids, weights = torch.randint(0, 60, (8, 4)).to(place), torch.rand(8, 4).to(place).requires_grad_()
        (model[1](bag(ids, per_sample_weights=weights, timestamps=time)) + 1).square().sum().backward()
        norms += [nn.clip_grad_norm_(model, 0.5).item(), weights.grad.norm().item()]
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model, norms


def assert_same_fit(fitted):
    (expected, expected_norms), (model, norms) = fit("cpu"), fitted
    assert norms == pytest.approx(expected_norms, rel=1e-4)
    assert_same_rows(model[0].table, expected[0].table, atol=1e-5)
    assert model[0].table.stats().evictions > 0


def test_modules_train_and_clip_as_on_the_cpu(moved_arrays):
    assert_same_fit(fit("cuda"))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=needs_real_gpu)])
@cuda_tensors()
def test_modules_take_cuda_tensors_on_any_stream(compiled):
    with torch.cuda.stream(torch.cuda.Stream()):
        wrap = (lambda model: torch.compile(model, backend="aot_eager", fullgraph=True)) if compiled else lambda x: x
        assert_same_fit(fit("cuda", "cuda", wrap))


@pytest.mark.parametrize("unscales", [False, True])
@cuda_tensors()
def test_a_scaler_on_a_busy_stream_scales_the_step_and_skips_an_overflow(unscales):
    module = nn.Embedding(t.Table(DIM, optimizer=t.SGD(1), initializer=t.Constant(0), device="cuda"))
    optimizer, scaler = nn.TableOptimizer(module), torch.amp.GradScaler("cuda", init_scale=1024)
    for factor in (1, float("inf"), 2):
        scaler.scale(module(torch.tensor([5], device="cuda")).sum() * factor).backward()
        torch.cuda._sleep(10**7)
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert (module.table.export()[1].tolist(), scaler.get_scale()) == ([[-3] * DIM], 512)


@needs_real_gpu
def test_pretrained_rows_state_and_export_with_cuda_tensors():
    rows, ids = torch.randn(20, DIM, device="cuda"), torch.tensor([[3, 7, 7], [19, 0, 2]], device="cuda")
    bag = nn.EmbeddingBag.from_pretrained(rows, mode="mean", device=rows.device).eval()
    other = nn.EmbeddingBag(t.Table(DIM, device="cuda"), mode="mean").eval()
    other.load_state_dict({name: value.cuda() for name, value in bag.state_dict().items()})
    other.table.prefetch(ids)
    for module in (bag, other, torch.export.export(bag, (ids,)).module()):
        torch.testing.assert_close(module(ids), rows[ids].mean(1))
    torch.testing.assert_close(bag.table.lookup(ids[0].int(), offsets=[0, 0, 3])[1], rows[ids[0]].sum(0))
    with pytest.raises(ValueError, match="offsets must be on the GPU"):
        bag(ids[0], torch.tensor([0, 1]))
    with pytest.raises(ValueError, match="ids must be on the CPU"):
        t.Table(DIM).lookup(ids)


def test_bad_calls_change_nothing(moved_arrays):
    on_cpu, table = pair(storage=t.Storage(device_memory=10 * ROW_BYTES))
    ids, ones = np.arange(4), np.ones((4, DIM), "f4")
    for each in (on_cpu, table):
        each.lookup(ids)
        each.accumulate(ids, ones)
    with pytest.raises(plait.OutOfMemoryError, match=r"11 distinct rows .* \(704 bytes\), but the device_memory"):
        table.lookup(np.arange(22) // 2)
    for offsets, cause in (([0, 9, 2, 4], "not decrease, got 2 after 9"), ([-5, 4], "run from 0"), ([0], "run from 0")):
        with pytest.raises(ValueError, match=f"lookup: offsets must {cause}"):
            table.lookup(ids + 9, offsets=offsets)
        with pytest.raises(ValueError, match=f"accumulate: offsets must {cause}"):
            table.accumulate(ids, ones[: len(offsets) - 1], offsets=offsets)
    for value in (np.nan, 3e38):
        with pytest.raises(t.NonFiniteGradient):
            table.accumulate(ids // 2, ones * np.float32(value))
    for each in (on_cpu, table):
        each.step()
    assert_same_rows(table, on_cpu, atol=1e-6)


def test_arrays_on_the_host_are_refused():
    table = t.Table(DIM, name="items", device="cuda")
    with pytest.raises(ValueError, match='lookup: tensors must be on cuda:0 like table "items", got one on cpu'):
        table.lookup([1])
    with pytest.raises(ValueError, match="device must be"):
        t.Table(DIM, device="tpu")
    with pytest.raises(ValueError, match="device_memory must be above 0"):
        t.Storage(device_memory=0)


@needs_stand_in
def test_a_full_gpu_loses_nothing(moved_arrays, monkeypatch):
    on_cpu, table = (train(each, [np.arange(8).reshape(2, 4)]) for each in pair(2048))
    with monkeypatch.context() as patch:
        patch.setenv("STAND_IN_MEMORY", str(2**20))
        with pytest.raises(plait.OutOfMemoryError, match=r"could not allocate .* on the GPU.*device_memory"):
            table.lookup(np.arange(8, 16))
    assert_same_rows(table, on_cpu, atol=1e-6)


def test_gradients_beyond_the_budget_are_kept_for_a_larger_one(moved_arrays, tmp_path):
    on_cpu, table = pair(storage=t.Storage(device_memory=10 * ROW_BYTES))
    for each in (on_cpu, table):
        for ids in np.arange(16).reshape(2, 8):
            each.accumulate(ids, each.lookup(ids))
    with pytest.raises(plait.OutOfMemoryError, match=r"more rows than a step can hold.* 16 distinct rows"):
        table.step()
    table.save(tmp_path)
    for each in (on_cpu, larger := t.Table.load(tmp_path, device="cuda")):
        each.step()
    assert_same_rows(larger, on_cpu, atol=1e-6)


@needs_stand_in
def test_with_no_budget_a_table_fills_most_of_the_gpu():
    code = """
import numpy, plait.tables
table = plait.tables.Table(2048, device="cuda")
table.assign(numpy.arange(1024), numpy.zeros((1024, 2048), "f4"))
try:
    for _ in range(8):
        for ids in numpy.arange(1024).reshape(-1, 16):
            table.prefetch(ids)
except plait.OutOfMemoryError:
    print(table.device_stats().rows)
"""
    memory = {"STAND_IN_MEMORY": str(1024 * 2 * 4 * 2048)}
    assert int(subprocess.check_output([sys.executable, "-c", code], env=os.environ | memory)) > 800


@needs_stand_in
def test_steps_with_resident_rows_copy_nothing_to_the_host(moved_arrays):
    batches = [np.arange(24).reshape(4, 6)] * 2
    table = train(t.Table(DIM, padding_id=3, device="cuda"), batches)
    before = Tally.live().bytes_to_host
    train(table, batches)
    assert Tally.live().bytes_to_host == before


@needs_stand_in
def test_each_rank_needs_a_gpu_of_its_own():
    assert on_threads(2, lambda comm: t.Table(DIM, device="cuda", comm=comm).device) == ["cuda:0", "cuda:1"]
    with pytest.raises(plait.Error, match="each rank needs a GPU of its own"):
        on_threads(2, lambda comm: t.Table(DIM, device="cuda:1", comm=comm))
    with pytest.raises(plait.Error, match=r"rank 0 calls Table on a CPU.* rank 1 calls Table on a GPU"):
        on_threads(2, lambda comm: t.Table(DIM, device=["cpu", "cuda"][comm.rank], comm=comm))


@needs_stand_in
def test_no_driver_is_an_error(monkeypatch):
    monkeypatch.setenv("STAND_IN_DRIVER", "0")
    code = "from plait import tables; tables.Table(4, device='cuda')"
    last = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False).stderr
    assert "driver" in last.splitlines()[-1]
