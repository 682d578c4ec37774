"""`plait tune` and the file that it leaves."""

import json
from pathlib import Path

import pytest

import plait
from checkpoints import random_ids, write_model
from processes import error_line, run_plait


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A model with few shapes, a cache folder, and what tuning printed."""
    cache = tmp_path_factory.mktemp("cache")
    model = write_model(tmp_path_factory.mktemp("model"), "gpt2", n_inner=51)
    process = run_plait("tune", model, "--json", env={"XDG_CACHE_HOME": str(cache)})
    assert process.returncode == 0, process.stderr
    return model, cache, json.loads(process.stdout)


def test_the_winners_are_stored_and_their_gain_printed(tuned):
    _, cache, printed = tuned
    file = Path(printed["file"])
    assert list((cache / "plait").iterdir()) == [file]
    winners = json.loads(file.read_text())["winners"]
    assert winners.keys() == {"f32 51 x 153", "f32 51 x 51", "f32 51 x 331"}
    for shape in printed["shapes"]:
        assert winners[shape["shape"]][[1, 64, 512].index(shape["rows"])] == shape["variant"]
    assert printed["gain_by_rows"].keys() == {"1", "64", "512"}


def test_no_file_changes_a_result(tuned, monkeypatch):
    model, cache, printed = tuned

    def results():
        return plait.Generator(model).generate([random_ids(length) for length in (1, 90, 180)], max_new_tokens=5)

    expected, file = results(), Path(printed["file"])
    stored = json.loads(file.read_text())
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    others = [
        stored | {"winners": dict.fromkeys(stored["winners"], variants)}
        for variants in ([3, 4, 5], [99, -1, 0], [1], None)
    ]
    for text in [*map(json.dumps, [stored, *others, stored | {"made_for": "0.0.1"}, []]), "", "{"]:
        file.write_text(text)
        assert results() == expected
    file.write_text(json.dumps(stored))


def test_a_cache_that_cannot_be_written(tuned, tmp_path):
    (tmp_path / "plait").touch()
    assert "cannot write" in error_line(run_plait("tune", tuned[0], env={"XDG_CACHE_HOME": str(tmp_path)}))


def test_a_failed_write_leaves_no_draft(tuned, tmp_path):
    (file := tmp_path / "plait" / Path(tuned[2]["file"]).name).mkdir(parents=True)
    assert "cannot write" in error_line(run_plait("tune", tuned[0], env={"XDG_CACHE_HOME": str(tmp_path)}))
    assert list(file.parent.iterdir()) == [file]
