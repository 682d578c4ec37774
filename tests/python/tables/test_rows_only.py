"""Loading a checkpoint's rows without the rest of its training state."""

import json
import struct

import numpy as np
import pytest

import plait
from comm.ranks import on_threads
from plait import _native
from plait.tables import FTRL, LRU, SGD, Adagrad, Adam, Storage, Table
from tables.test_checkpoints import contents, records, train

EVICT = LRU(100, every=1)


@pytest.fixture
def saved(tmp_path):
    """A chain with pending gradients, unadmitted ids, and ids that lost their rows and have come back as counts."""
    table = Table(5, optimizer=Adam(lr=0.25), evict=EVICT, admit_after=2)
    for first in (0, 50):
        train(table, np.tile(np.arange(first, first + 100), 2))
        table.save(tmp_path / "saved", incremental=True)
    ids = np.arange(40, 60)
    table.accumulate(ids, table.lookup(ids))
    table.save(tmp_path / "saved", incremental=True)
    assert table.stats().unadmitted == 10
    return table


def same_rows(table, other):
    return all(map(np.array_equal, table.export(), other.export()))


def test_the_table_holds_rows_alone(saved, tmp_path):
    table = Table.load(tmp_path / "saved", rows_only=True, storage=Storage(memory=100 * 5 * 4))
    assert same_rows(table, saved) and table.optimizer == SGD(lr=0.25) and table.steps == 2
    assert table.stats().unadmitted == 0 and not table._has_gradients
    assert all(on_threads(2, lambda comm: same_rows(Table.load(tmp_path / "saved", rows_only=True, comm=comm), saved)))


@pytest.mark.parametrize("optimizer", [Adam(), Adagrad(initial_accumulator_value=0.5), FTRL(), SGD()], ids=repr)
def test_an_existing_table_keeps_its_optimizer_and_starts_it_afresh(saved, optimizer, tmp_path):
    table, fresh = (Table(5, optimizer=optimizer, evict=EVICT) for _ in range(2))
    train(table, np.arange(70))
    _native.load_tables(tmp_path / "saved", [table._native], None, lambda *_: None, True)
    fresh.assign(*saved.export())
    for each in (table, fresh):
        train(each, np.arange(60, 90))
    assert table.optimizer == optimizer and same_rows(table, fresh)


def test_no_increment_can_follow(saved, tmp_path):
    before = contents(tmp_path / "saved")
    _native.load_tables(tmp_path / "saved", [saved._native], None, lambda *_: None, True)
    for table in (saved, Table.load(tmp_path / "saved", rows_only=True)):
        with pytest.raises(plait.CheckpointError, match="Save in full"):
            table.save(tmp_path / "saved", incremental=True)
    assert contents(tmp_path / "saved") == before


def test_it_checks_what_it_reads_and_reads_no_more(saved, tmp_path):
    path = tmp_path / "saved" / records(tmp_path / "saved")[0]["tables"][0]["files"][0]["file"]

    def damage(tensor):
        whole = bytearray(path.read_bytes())
        start = 8 + struct.unpack_from("<q", whole)[0]
        whole[start + json.loads(whole[8:start])[tensor]["data_offsets"][0]] ^= 1
        path.write_bytes(whole)

    for tensor in ("state", "counted_ids", "counts", "gradient_ids", "gradients"):
        damage(tensor)
    assert same_rows(Table.load(tmp_path / "saved", rows_only=True), saved)
    damage("rows")
    with pytest.raises(plait.CheckpointError, match="tensor rows is wrong"):
        Table.load(tmp_path / "saved", rows_only=True)
