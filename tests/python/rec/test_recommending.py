import csv
import json
import math
import shutil
import signal
import sys
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import plait
from comm.ranks import output_of, started
from plait import rec
from plait.rec import _folder, _run
from plait.rec._batches import batch_of
from plait.rec._loss import sampled_loss
from plait.tables import Storage, Table
from processes import PLAIT, call_plait, error_line
from rec import shop
from rec.shop import FLAGS, SMALL

ROWS = shop.events()
STORED = Path(__file__).with_name("formats")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return shop.write(tmp_path_factory.mktemp("shop") / "events.csv", ROWS)


@pytest.fixture(scope="module")
def trained(file):
    return file.with_name("model"), rec.train(file, file.with_name("model"), settings=SMALL)


def learned(folder):
    return _folder.peek(folder).weights, Table.load(folder, name="items").export()


def test_the_defaults_find_the_pattern(file, tmp_path):
    report = rec.train(file, tmp_path)
    assert report.hit_rate > 0.7 > 0.35 > report.popular_hit_rate
    assert len(report.curve) == report.best_epoch + rec.Settings().patience
    recommender = rec.Recommender(tmp_path)
    assert (
        sum(
            recommender.suggest(items=[item], top=1)[0].item == shop.follower(item)
            for item in map(shop.name, range(60))
        )
        > 50
    )
    assert len(ElementTree.parse(tmp_path / "curve.svg").findall(".//{*}polyline")) == 3


def test_the_report_is_what_the_model_scored_before_it_learned_the_test(file, trained, tmp_path):
    def stop_in_the_last_passes(done, total):
        if len(epochs) == SMALL.epochs:
            raise KeyboardInterrupt

    epochs, report = [], trained[1]
    with pytest.raises(KeyboardInterrupt):
        rec.train(file, tmp_path, settings=SMALL, on_epoch=epochs.append, on_step=stop_in_the_last_passes)
    recommender, tested = (
        rec.Recommender(tmp_path),
        {user: own for user, own in shop.histories(ROWS).items() if len(own) > 2},
    )
    counts = Counter(
        item for user, own in sorted(shop.histories(ROWS).items()) for item in (own[:-2] if user in tested else own)
    )
    ranks = {"model": [], "popular": []}
    for user, (*earlier, last) in tested.items():
        history = recommender.history()
        for _, item, time in [row for row in ROWS if row[0] == user][:-1]:
            history.add(item, time=time)
        popular = [item for item, _ in counts.most_common() if item not in earlier][:10]
        for kind, items in (("model", [each.item for each in history.suggest()]), ("popular", popular)):
            ranks[kind] += [items.index(last) + 1] if last in items else []
    found = [
        (len(own) / len(tested), sum(1 / math.log2(rank + 1) for rank in own) / len(tested)) for own in ranks.values()
    ]
    assert report.repeated_tests == sum(own[-1] in own[:-1] for own in tested.values()) > 0
    assert (report.hit_rate, report.ndcg) == pytest.approx(found[0])
    assert (report.popular_hit_rate, report.popular_ndcg) == pytest.approx(found[1])
    assert rec.train(file, tmp_path, settings=SMALL) == report
    assert rec.Recommender(tmp_path).suggest(user="u3") == rec.Recommender(trained[0]).suggest(user="u3")


def test_held_out_events_reach_only_the_model_that_suggests(trained, tmp_path):
    left, totals, rows = Counter(row[0] for row in ROWS), Counter(row[0] for row in ROWS), []
    for user, item, time in ROWS:
        left[user] -= 1
        is_held_out = totals[user] > 2 and left[user] < 2
        rows.append((user, f"new {time % 9}", time + 10**7) if is_held_out else (user, item, time))
    rows.sort(key=lambda row: -row[2] if row[1].startswith("new") else 0)
    rec.train(shop.write(tmp_path / "other.csv", rows), tmp_path / "model", settings=SMALL)
    assert_close(learned(tmp_path / "model"), learned(trained[0]), rtol=0, atol=0)
    suggested = rec.Recommender(tmp_path / "model").suggest(items=["000"], top=99)
    assert len(suggested) == 59 + 9  # With the new items.


def test_a_disk_and_stopping_within_an_epoch_change_no_bit(file, trained, tmp_path, monkeypatch):
    def stop(done, total):
        if done == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(_run, "STEPS_BETWEEN_SAVES", 3)
    storage = Storage(memory=60 * 3 * 16 * 4, disk=tmp_path / "rows")
    rec.train(file, tmp_path, settings=replace(SMALL, epochs=2), storage=storage)
    with pytest.raises(KeyboardInterrupt):
        rec.train(file, tmp_path, settings=SMALL, on_step=stop)
    assert len(_folder.peek(tmp_path).progress.losses) == 3
    assert rec.train(file, tmp_path, settings=SMALL, storage=storage) == trained[1]
    assert_close(learned(tmp_path), learned(trained[0]), rtol=0, atol=0)
    assert rec.Recommender(tmp_path).suggest(user="u3") == rec.Recommender(trained[0]).suggest(user="u3")


def test_a_few_long_histories_get_other_defaults_and_an_average_of_the_weights(tmp_path):
    def first_weights(folder, key):
        return getattr(_folder.peek(folder), key)["layers.0.out.weight"]

    rows = [(user, (user + 7 * step) % 60, step) for user in range(10) for step in range(30)]
    file, settings = shop.write(tmp_path / "events.csv", rows), partial(rec.Settings, lr=0.006, dim=8)
    chosen = rec.train(file, tmp_path / "steps", settings=settings(epochs=1)).settings
    assert (chosen.lr, chosen.temperature, chosen.averaging) == (0.006, 0.1, 0.75)
    first = first_weights(tmp_path / "steps", "weights")
    report = rec.train(file, tmp_path / "steps", settings=settings(epochs=2))
    second = first_weights(tmp_path / "steps", "weights")
    assert_close(first_weights(tmp_path / "steps", "averaged"), (first + 2 * second) / 3)
    assert rec.train(file, tmp_path / "once", settings=settings(epochs=2)) == report
    assert_close(
        *(Table.load(tmp_path / name, name="averaged items").export() for name in ("steps", "once")), rtol=0, atol=0
    )


def test_it_resumes_only_the_same_run(file, trained, tmp_path):
    with pytest.raises(ValueError, match="trained with seed 0, not 1"):
        rec.train(file, trained[0], settings=replace(SMALL, seed=1))
    with pytest.raises(ValueError, match="trained on different events"):
        rec.train(shop.write(tmp_path / "fewer.csv", ROWS[:-1]), trained[0], settings=SMALL)
    with pytest.raises(plait.DiskError, match="in use by another run"):
        rec.train(file, tmp_path, settings=SMALL, on_step=lambda *_: rec.train(file, tmp_path))
    Table(4).save(tmp_path)
    with pytest.raises(plait.CheckpointError, match="not one of `plait rec train`"):
        rec.train(file, tmp_path)
    with pytest.raises(ValueError, match="too few events"):
        rec.train(shop.write(tmp_path / "few.csv", ROWS[:3]), tmp_path / "few")


def test_a_history_encodes_each_event_once_and_equals_the_training_path(trained):
    recommender = rec.Recommender(trained[0])
    events, model, encoded = recommender._events, recommender._model, []
    first = events.offsets[np.diff(events.offsets).argmax()]
    history, everything = recommender.history(), list(range(60))
    model.items.register_forward_hook(lambda module, inputs, output: encoded.append(len(output)))
    for place in range(first, first + 16):
        history.add(events.item_ids[events.items[place]], time=events.seconds[place])
        scores = history.score(events.item_ids)
        assert history.score(events.item_ids[:2]) == pytest.approx(scores[:2], abs=1e-6)
        skipped = [0, 3, 3, 3, 6][max(len(history) - 12, 0)]
        state = model(batch_of(events, np.array([first + skipped]), np.array([place + 1])))[-1]
        assert_close(torch.tensor(scores), model.directions(torch.tensor(everything)) @ state)
    assert encoded[::2] == [1] * 12 + [10, 1, 1, 10]
    assert len(history.suggest(top=1000)) == 60 - len(set(events.items[first : first + 16]))


def test_the_loss_is_cross_entropy_without_accidental_hits():
    states, rows = (torch.randn(count, 5, dtype=torch.float64, requires_grad=True) for count in (4, 7))
    targets, negatives, units = torch.tensor([3, 9, 0, 5]), torch.tensor([1, 3, 5]), functional.normalize(rows)
    wrong = (states @ units[4:].T).masked_fill(targets[:, None] == negatives, -math.inf)
    logits = torch.cat([(states * units[:4]).sum(1, keepdim=True), wrong], 1) / 0.5
    losses = (
        sampled_loss(states, rows, targets, negatives, 0.5),
        functional.cross_entropy(logits, 0 * targets, reduction="sum"),
    )
    assert_close(*([loss, *torch.autograd.grad(loss, [states, rows])] for loss in losses))


def test_the_command_survives_a_kill_and_suggests(file, trained, tmp_path):
    command = ["rec", "train", file, "--out", tmp_path, *FLAGS, "--json"]
    with started([([*PLAIT, *command, "--epochs=999", "--patience=999"], {})]) as [process]:
        assert process.stderr.readline().startswith("epoch 1: loss")
        process.kill()
        assert process.wait() == -signal.SIGKILL
    run = call_plait(*command)
    assert "epoch 1:" not in run.stderr
    assert json.loads(run.stdout)["hr@10"] == trained[1].hit_rate
    expected = rec.Recommender(trained[0]).suggest(user="u3", items=["007"], top=3)
    lines = call_plait("rec", "suggest", tmp_path, "--user", "u3", "--item", "007", "--top", 3).stdout.splitlines()
    assert lines == [f"{item}\t{score:.4f}" for item, score in expected]
    assert "unknown user 'U3'" in error_line(call_plait("rec", "suggest", tmp_path, "--user", "U3"))
    with pytest.raises(ValueError, match=r"unknown item '7'.*did you mean '007'"):
        rec.Recommender(tmp_path).suggest(items=[7])


def test_the_command_counts_rows_with_no_user_and_prints_no_formula(tmp_path):
    items = ["=é()", "-5", "@b", '"+c', "d", "e"]
    rows = [(user, items[(user + step) % 6], step) for user in range(6) for step in range(5)] + [("NA", "d", 1)] * 3
    with (tmp_path / "events.csv").open("w", encoding="cp1252", newline="") as file:
        csv.writer(file).writerows([("user", "item", "time"), *rows])
    flags = ["--encoding=cp1252", "--skip-missing-users", "--epochs=1", "--dim=8", "--json"]
    run = call_plait("rec", "train", file.name, "--out", tmp_path / "model", *flags)
    assert "Skipped 3 rows with no user" in run.stderr
    assert json.loads(run.stdout).items() >= {"skipped_rows": 3, "users": 6, "events": 30}.items()

    suggest = ["rec", "suggest", tmp_path / "model", "--item=e"]
    shown = {line.split("\t")[0] for line in call_plait(*suggest).stdout.splitlines()}
    assert shown == {"'=é()", "-5", "'@b", "\"'+c", "d"}
    assert {json.loads(line)["item"] for line in call_plait(*suggest, "--json").stdout.splitlines()} == {*items[:5]}


def test_two_ranks_under_torchrun_learn_what_one_does(file, tmp_path):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    options = [*FLAGS, "--dropout=0", "--epochs=2", "--admit-after=2", "--memory=12kB", "--json"]
    with started([([*torchrun, "-m", "plait", "rec", "train", file, "--out", tmp_path / "two", *options], {})]) as [
        process
    ]:
        alone = rec.train(file, tmp_path / "one", settings=replace(SMALL, dropout=0, epochs=2, admit_after=2))
        together = json.loads(output_of(process))
    assert together["hr@10"] == pytest.approx(alone.hit_rate, abs=0.03)
    assert together["most_popular"]["ndcg@10"] == pytest.approx(alone.popular_ndcg)
    losses = [epoch.loss for epoch in _folder.peek(tmp_path / "two").progress.curve]
    assert losses == pytest.approx([epoch.loss for epoch in alone.curve], rel=1e-3)


def stored_inputs(folder, version):
    """What the stored folder of a version was trained on. Version 2 has actions and attributes."""
    rows = shop.events(12)
    if version == "version-1":
        return {"events": shop.write(folder / "events.csv", rows)}
    lines = [f"{user},{item},{time},{'buy' if time % 7 < 4 else 'view'}\n" for user, item, time in rows]
    (folder / "events.csv").write_text("user,item,time,kind\n" + "".join(lines))
    (folder / "items.csv").write_text("item,brand\n" + "".join(f"{shop.name(item)},{item % 7}\n" for item in range(60)))
    return {"events": folder / "events.csv", "items": folder / "items.csv", "action": "kind", "predict": "buy"}


@pytest.mark.parametrize("folder", sorted(STORED.glob("version-*")), ids=lambda folder: folder.name)
def test_every_released_format_suggests_resumes_and_starts_another(folder, tmp_path):
    """Each holds one epoch on `stored_inputs`, and what that release made of it."""
    expected = json.loads((folder / "expected.json").read_text())
    recommender = rec.Recommender(folder)
    assert dict(recommender.suggest(user="u1", top=3)) == pytest.approx(expected["suggestions"], abs=1e-5)
    shutil.copytree(folder, tmp_path / "model")
    inputs = stored_inputs(tmp_path, folder.name)
    report = rec.train(**inputs, out=tmp_path / "model", settings=replace(recommender.settings, epochs=3))
    assert [epoch.loss for epoch in report.curve] == pytest.approx(expected["losses"], rel=1e-4)
    assert _folder.peek(tmp_path / "model").version == _folder.VERSION

    # Version 1 had not learned its held-out events, so a warm start has something to learn even with no new ones.
    assert rec.train(**inputs, out=tmp_path / "next", warm_start=folder).new_events == 0
    is_same = rec.Recommender(tmp_path / "next").suggest(user="u1") == recommender.suggest(user="u1")
    assert is_same == (folder.name != "version-1")
