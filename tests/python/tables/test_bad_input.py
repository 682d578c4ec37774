import copy
import os
import resource
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import plait
from comm.ranks import on_threads
from plait import tables as t
from plait.tables import Storage, Table

IDS = np.arange(6)
ONES = np.ones((6, 4), "f4")


def state_of(table):
    return table.steps, table.stats().unadmitted, [part.tobytes() for part in table.export()]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Table(0), ValueError, "dim must be from 1 to 8192, got 0"),
        (lambda: Table(4.0), TypeError, "dim must be an integer"),
        (lambda: Table(4, name=3), TypeError, "name must be a string"),
        (lambda: Table(4, seed=-1), ValueError, "seed"),
        (lambda: Table(4, optimizer="adam"), TypeError, r"optimizer must be one of.*Adam\(...\)"),
        (lambda: Table(4, optimizer=t.Adam), TypeError, "optimizer must be one of"),
        (lambda: Table(4, optimizer=t.Adam(betas=(0.9, 1))), ValueError, "Adam: beta2 must be 0 or more, and below 1"),
        (lambda: Table(4, optimizer=t.SGD(-1)), ValueError, "SGD: lr must be"),
        (lambda: t.SGD(float("nan")), ValueError, "SGD: lr must be finite"),
        (lambda: Table(4, initializer=t.Uniform(1, 0)), ValueError, "high must be"),
        (lambda: Table(4, evict=t.LRU(0)), ValueError, "LRU: capacity"),
        (lambda: Table(4, admit_after=0), ValueError, "admit_after"),
        (lambda: Table(4, padding_id=2**64), ValueError, "padding_id must fit"),
        (lambda: Table(4, default_row=[1]), ValueError, "default_row must have 4 values"),
        (lambda: Table(4, sharding="columns"), ValueError, "rows, replicated"),
        (lambda: Table(4, storage="2GiB"), TypeError, "storage must be"),
        (lambda: Storage(memory="lots"), ValueError, "memory must be"),
        (lambda: Storage(disk="rows"), ValueError, "needs a memory budget"),
        (lambda: Table(4, storage=Storage(memory=99, disk=os.devnull)), plait.DiskError, "Not a directory"),
        (lambda: Table.load("no such folder"), plait.CheckpointError, "no checkpoint at no such folder"),
        (lambda: copy.deepcopy(Table(4)), TypeError, "use its save and load"),
        (lambda: Table(4).sweep(), ValueError, "no eviction policy"),
        (lambda: Table(4, evict=t.ByTime(5)).lookup([1]), ValueError, "needs timestamps"),
    ],
)
def test_bad_options(make, error, message):
    with pytest.raises(error, match=message):
        make()


BAD_CALLS = [
    (lambda table: table.lookup(IDS + 0.5), TypeError, "ids must be int32 or int64, got f64"),
    (lambda table: table.lookup(IDS.astype("u8")), TypeError, "got uint64"),
    (lambda table: table.lookup(IDS + 9, offsets=[0, 2]), ValueError, "from 0 to the number of ids, 6, got 0 to 2"),
    (lambda table: table.lookup(IDS + 9, offsets=[0, 7, 6]), ValueError, "offsets must not decrease"),
    (lambda table: table.lookup(IDS + 9, offsets=[]), ValueError, "offsets must have one element more"),
    (lambda table: table.lookup(IDS + 9, weights=[1.0]), ValueError, r"weights must have shape \[6\]"),
    (lambda table: table.lookup(IDS + 9, mode="mean", weights=ONES[:, 0]), ValueError, "go with the mode sum"),
    (lambda table: table.lookup(IDS + 9, timestamps=IDS * 0.5), TypeError, "timestamps must be int32 or int64"),
    (lambda table: table.lookup(np.arange(1000).repeat(2)), plait.OutOfMemoryError, r"distinct rows.*need.*budget"),
    (lambda table: table.accumulate(IDS, ONES[:5]), ValueError, r"grads must have shape \[6, 4\], got \[5, 4\]"),
    (lambda table: table.accumulate(IDS, ONES.astype("f8")), TypeError, "grads must be f32, got f64"),
    (lambda table: table.accumulate(IDS, ONES * np.nan), t.NonFiniteGradient, "NaN or infinite"),
    (lambda table: table.accumulate(IDS, ONES[0] * np.inf, mode="sum"), t.NonFiniteGradient, "NaN or infinite"),
    (lambda table: table.accumulate([1, 1, 2], ONES[0] * 3e38, mode="sum"), t.NonFiniteGradient, "NaN or infinite"),
    (lambda table: table.assign(IDS, ONES * np.inf), ValueError, "rows must be finite"),
]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("pending", [False, True])
def test_a_bad_call_on_one_rank_raises_on_all_and_changes_nothing(ranks, pending, tmp_path):
    def run(comm, bad_calls):
        table = Table(4, admit_after=2, storage=Storage(memory=3200, disk=tmp_path), comm=comm)
        table.lookup(IDS.repeat(2))
        if pending:
            table.accumulate(IDS, ONES)
        for call, error, message in bad_calls:
            name = call.__code__.co_names[0]
            with pytest.raises(error, match=message):
                if comm.rank == ranks - 1:
                    call(table)
                else:
                    getattr(table, name)(*([IDS + 20] if name == "lookup" else [IDS, ONES]))
        table.accumulate(IDS[:2], ONES[:2])
        table.step()
        return state_of(table)

    assert on_threads(ranks, lambda comm: run(comm, BAD_CALLS)) == on_threads(ranks, lambda comm: run(comm, []))


def test_what_is_no_array_is_refused():
    for ids in (["a"], None, [2**70], torch.zeros(2, dtype=torch.long, device="meta")):
        with pytest.raises((TypeError, ValueError), match=r"array of|on the CPU"):
            Table(4).lookup(ids)


def test_ranks_that_disagree_are_told():
    def run(comm):
        with pytest.raises(plait.Error, match=r'ranks disagree.*"dim": 4.*rank 1.*"dim": 5'):
            Table(4 + comm.rank, comm=comm)
        table = Table(4, comm=comm)
        with pytest.raises(plait.Error, match=r"rank 0 calls lookup.*rank 1 calls step"):
            table.step() if comm.rank else table.lookup(IDS)
        table.lr = comm.rank + 1
        with pytest.raises(plait.Error, match=r"lr=1.*lr=2"):
            table.step()
        table.lookup(np.arange(10_000) * 2)
        return len(table), table.stats().rows // 500

    assert all(size == 10_000 and share in (9, 10) for size, share in on_threads(2, run))


def test_ranks_must_save_to_one_folder(tmp_path):
    def run(comm):
        with pytest.raises(plait.CheckpointError, match="all ranks must see the same folder"):
            Table(4, comm=comm).save(tmp_path / str(comm.rank))

    on_threads(2, run)
    assert not any((tmp_path / "0").iterdir())


def test_a_disk_folder_has_one_holder(tmp_path):
    first = Table(4, storage=Storage(memory=320, disk=tmp_path))
    rows = [first.lookup(IDS + 6 * part) for part in range(3)]
    with pytest.raises(plait.DiskError, match="in use: a table of another Storage"):
        Table(4, storage=Storage(memory=320, disk=tmp_path))
    assert np.array_equal(first.lookup(IDS), rows[0])
    del first
    Table(4, storage=Storage(memory=320, disk=tmp_path))


@contextmanager
def files_limited_to(size):
    """As a full disk, a write fails halfway."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_loses_nothing(tmp_path):
    table, twin = Table(64, storage=Storage(memory=512_000, disk=tmp_path / "disk")), Table(64)
    batches, grads = np.arange(4000).reshape(4, 1000), np.ones((1000, 64), "f4")
    for each in (table, twin):
        each.lookup(batches[0])
    table.save(tmp_path / "saved")
    files = sorted(os.listdir(tmp_path / "saved"))
    for each in (table, twin):
        each.lookup(batches[1])
        each.accumulate(batches[0], grads)
    with files_limited_to(600_000):
        for call in (
            lambda: table.lookup(batches[2]),
            table.step,
            lambda: table.save(tmp_path / "saved", incremental=True),
        ):
            with pytest.raises(plait.DiskError, match=r"cannot write .*File too large"):
                call()
    assert state_of(table) == state_of(twin)
    assert sorted(os.listdir(tmp_path / "saved")) == files and len(Table.load(tmp_path / "saved")) == 1000
    for each in (table, twin):
        each.step()
        each.lookup(batches[2])
    table.save(tmp_path / "saved", incremental=True)
    assert state_of(Table.load(tmp_path / "saved")) == state_of(twin)


def test_a_changed_row_file_is_noticed(tmp_path):
    table = Table(4, storage=Storage(memory=192, disk=tmp_path))
    table.lookup(IDS)
    table.lookup(IDS + 6)
    [file] = tmp_path.rglob("*.plait-rows")
    file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(plait.DiskError, match="changed by another program"):
        table.lookup(IDS)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_neither_uses_nor_cleans_up_a_table(tmp_path):
    table = Table(4, storage=Storage(memory=192, disk=tmp_path))
    rows = table.lookup(IDS)
    table.lookup(IDS + 6)
    table.prefetch(IDS + 6)
    if (child := os.fork()) == 0:
        try:
            table.lookup(IDS)
        except plait.Error as error:
            refused = "fork" in str(error)
        finally:
            table._native = table._storage = None
            os._exit(0 if locals().get("refused") else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert list(tmp_path.rglob("*.plait-rows")) and np.array_equal(table.lookup(IDS), rows)
