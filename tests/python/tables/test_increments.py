"""Increments that are small beside their table and their chain."""

import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import plait
from plait.tables import BySteps, Storage, Table
from tables.test_checkpoints import contents, records, train


def file_of(folder, record):
    return folder / record["tables"][0]["files"][0]["file"]


def by_id(folder):
    """All that the latest save holds of each row and count."""
    saved = load_file(file_of(folder, records(folder)[0]))
    columns = {"ids": ("rows", "state", "scores"), "counted_ids": ("counts", "counted_scores")}
    return [saved[name][saved[ids].argsort()].tobytes() for ids in columns for name in (ids, *columns[ids])]


@pytest.mark.parametrize("memory", [None, "40kB"])
def test_an_increment_holds_each_change_once_and_nothing_else(memory, tmp_path):
    random, folder = np.random.default_rng(0), tmp_path / "saved"
    storage = Storage(memory=memory, disk=tmp_path / "disk" if memory else None)
    table = Table(16, admit_after=2, evict=BySteps(3, every=0), storage=storage, threads=2)
    old = np.split(np.arange(12000), 60)
    for ids in old:
        table.lookup(np.tile(ids, 2))
    table.save(folder)
    # On disk, the changes are picked out, then scanned for, and then too many to list.
    for batches, size in ((2, 10), (5, 200), (20, 200), (0, 0), (1, 30)):
        changed = random.integers(0, 13000, (batches, size))
        for ids in [*changed, *changed[:1]]:
            train(table, ids)
        for ids in old[:10]:  # This moves the changed rows to disk.
            table.lookup(ids, train=False)
        table.save(folder, incremental=True)
        saved = load_file(file_of(folder, records(folder)[0]))
        assert sorted([*saved["ids"], *saved["counted_ids"]]) == sorted(set(changed.flat))
    # Some ids come, go and come back between two saves.
    table.lookup([-1, -1, -2, -3, -3])
    for _ in range(4):
        table.step()
    table.sweep()
    table.lookup([-1, -2, -2, 5, 5])
    table.save(folder, incremental=True)
    Table.load(folder).save(tmp_path / "loaded")
    table.save(tmp_path / "full")
    assert by_id(tmp_path / "loaded") == by_id(tmp_path / "full") and len(table) == 2


@pytest.fixture
def chained(tmp_path):
    table = Table(2)
    for step in range(12):
        train(table, np.array([step]))
        table.save(tmp_path / "saved", incremental=True)
    return table


def test_the_next_increment_sees_a_file_go_from_far_back(chained, tmp_path):
    path = file_of(tmp_path / "saved", records(tmp_path / "saved")[-1])
    for _ in range(5):
        chained.save(tmp_path / "saved", incremental=True)
        path.rename(tmp_path / "aside")  # Within the same tick of the file system's clock, most likely.
        with pytest.raises(plait.CheckpointError, match="is missing"):
            chained.save(tmp_path / "saved", incremental=True)
        (tmp_path / "aside").rename(path)


@pytest.mark.parametrize("age", [0, 3, 7, 11])
def test_a_file_cut_short_stops_increments_when_its_turn_comes(chained, age, tmp_path):
    path = file_of(tmp_path / "saved", records(tmp_path / "saved")[age])
    os.truncate(path, 10)
    with pytest.raises(plait.CheckpointError, match=path.name):
        for _ in range(8):
            chained.save(tmp_path / "saved", incremental=True)
    with pytest.raises(plait.CheckpointError, match=path.name):
        chained.save(tmp_path / "saved", incremental=True)


def test_an_increment_removes_what_another_writer_left_unfinished(chained, tmp_path):
    before = contents(tmp_path / "saved").keys()
    Table(2).save(tmp_path / "other")
    leftover = shutil.copy(next((tmp_path / "other").glob("*.safetensors")), tmp_path / "saved")
    chained.save(tmp_path / "saved", incremental=True)
    assert not os.path.exists(leftover) and before < contents(tmp_path / "saved").keys()
