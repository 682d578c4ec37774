"""The stored format, and what saving and loading do with folders that are not as they should be."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xxhash
from safetensors.numpy import load_file

import plait
from comm.ranks import on_threads
from plait.tables import LRU, Adam, Storage, Table
from tables import stored


def train(table, ids):
    table.accumulate(ids, table.lookup(ids) + 1)
    table.step()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def records(folder):
    """The latest first."""
    pointer, chain = json.loads((folder / "manifest.json").read_text())["latest"], []
    while pointer:
        text = (folder / pointer["file"]).read_bytes()
        assert xxhash.xxh64_hexdigest(text) == pointer["checksum"]
        chain.append(json.loads(text))
        pointer = chain[-1]["parent"]
    return chain


@pytest.fixture
def saved(tmp_path):
    """A full save and two increments."""
    table = Table(5, optimizer=Adam(), evict=LRU(100, every=1))
    for first in (0, 90, 95):
        train(table, np.arange(first, 100 + first // 9))
        table.save(tmp_path, incremental=True)
    return table


@pytest.mark.parametrize("folder", sorted(stored.HOME.glob("version-*")), ids=lambda folder: folder.name)
@pytest.mark.parametrize("ranks", [1, 3])
def test_every_released_format_opens_and_trains_on(folder, ranks):
    expected = json.loads((folder / "expected.json").read_text())
    for found in on_threads(ranks, lambda comm: stored.open_and_train(folder, comm)):
        assert found == expected


def test_other_tools_can_read_it(saved, tmp_path):
    tensors = []
    for record in records(tmp_path):
        [entry] = record["tables"][0]["files"]
        tensors.append(load_file(tmp_path / entry["file"]))
        assert {name: xxhash.xxh64_hexdigest(array.tobytes()) for name, array in tensors[-1].items()} == entry[
            "checksums"
        ]
    assert [len(each["ids"]) for each in tensors] == [15, 20, 100]
    assert [sorted(each["erased_ids"]) for each in tensors] == [[], list(range(10)), []]
    assert np.array_equal(tensors[0]["rows"], saved.lookup(tensors[0]["ids"], train=False))


def test_an_increment_finds_the_changed_rows_on_disk(tmp_path):
    table = Table(64, storage=Storage(memory="300kB", disk=tmp_path / "disk"))
    for round, count in enumerate([6000, 3000, 1500]):
        for ids in np.tile(np.arange(count), 3).reshape(-1, 500):
            train(table, ids)
        table.lookup(np.arange(5000, 5500))
        table.save(tmp_path / "saved", incremental=round > 0)
        [entry] = records(tmp_path / "saved")[0]["tables"][0]["files"]
        assert sorted(load_file(tmp_path / "saved" / entry["file"])["ids"]) == list(range(count))
    assert np.array_equal(Table.load(tmp_path / "saved").export()[1], table.export()[1])


def test_any_damage_is_named(saved, tmp_path):
    random = np.random.default_rng(0)
    for name, whole in contents(tmp_path).items():
        flips = [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in random.integers(0, len(whole), 25)]
        for damaged in [*flips, whole[:-9], whole + b"x", b"", None]:
            (tmp_path / name).unlink() if damaged is None else (tmp_path / name).write_bytes(damaged)
            with pytest.raises(plait.CheckpointError, match=None if name == "manifest.json" else name):
                Table.load(tmp_path)
        (tmp_path / name).write_bytes(whole)
    assert np.array_equal(Table.load(tmp_path).export()[1], saved.export()[1])


def test_a_newer_format_is_neither_read_nor_replaced(saved, tmp_path):
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"version": 2}))
    before = contents(tmp_path)
    for call in (Table.load, saved.save):
        with pytest.raises(plait.CheckpointError, match=r"newer release.*version 2"):
            call(tmp_path)
    assert contents(tmp_path) == before


def test_a_missing_increment_stops_later_ones_and_a_full_save_mends_it(saved, tmp_path):
    (tmp_path / records(tmp_path)[1]["tables"][0]["files"][0]["file"]).unlink()
    for call in (lambda: Table.load(tmp_path), lambda: saved.save(tmp_path, incremental=True)):
        with pytest.raises(plait.CheckpointError, match=r"incomplete.*is missing"):
            call()
    assert Table.load(tmp_path, step=1).steps == 1
    with pytest.raises(plait.CheckpointError, match="no save at step 7; it has steps 1, 2, 3"):
        Table.load(tmp_path, step=7)
    saved.save(tmp_path)
    assert len(contents(tmp_path)) == 3 and len(Table.load(tmp_path)) == 100


def test_an_increment_needs_its_parent(saved, tmp_path):
    for stranger in (Table.load(tmp_path, step=2), Table(5)):
        with pytest.raises(plait.CheckpointError, match="Save in full"):
            stranger.save(tmp_path, incremental=True)
    with pytest.raises(plait.CheckpointError, match='holds table "", which would be lost'):
        Table(5, name="other").save(tmp_path)


def test_saving_deletes_only_its_own_files(saved, tmp_path):
    own = next(tmp_path.glob("*.safetensors"))
    for name in ("notes.txt", "model.safetensors", f"{own.name}.bak", own.name.replace("rank-0", "rank-1"), "plait-"):
        shutil.copy(own, tmp_path / name)
    saved.save(tmp_path)
    assert len(contents(tmp_path)) == 5 + 3 and not own.exists()
    (tmp_path / "manifest.json").write_text('{"name": "my web app"}')
    with pytest.raises(plait.CheckpointError, match="Saving would replace it"):
        saved.save(tmp_path)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kills", [40, pytest.param(100, marks=pytest.mark.large)])
def test_a_kill_always_leaves_the_last_finished_checkpoint(ranks, kills, tmp_path):
    program = Path(__file__).with_name("killing.py")
    run = subprocess.run(
        [sys.executable, "-P", program, tmp_path, str(ranks), str(kills)], capture_output=True, text=True, timeout=300
    )
    assert run.returncode == 0, run.stderr
    steps, cut_short = map(int, run.stdout.split())
    assert steps >= kills // 2 and cut_short >= kills // 10
