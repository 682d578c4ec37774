"""Warm starts, repeats, actions and catalogues, and the ways to ask for suggestions."""

import copy
import csv
import json
import pickle
import random
import shutil
from dataclasses import asdict, make_dataclass, replace
from datetime import UTC, datetime

import duckdb
import pytest

from plait import rec
from plait.rec import _folder, _run
from plait.tables import Storage
from processes import call_plait, error_line
from rec import shop
from rec.shop import SMALL

ROWS = shop.events()
LATER = ROWS[-1][2] + 3600
LAUNCH = [(f"u{user}", "launch", LATER + user) for user in range(10, 120)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def items_of(suggestions):
    return [each.item for each in suggestions]


@pytest.fixture(scope="module")
def yesterday(tmp_path_factory):
    folder = tmp_path_factory.mktemp("yesterday")
    rec.train(shop.write(folder / "events.csv", ROWS), folder / "model", settings=SMALL)
    return folder / "model"


@pytest.mark.parametrize("is_warm", [False, True])
def test_an_item_launched_yesterday_is_suggested(yesterday, tmp_path, is_warm):
    file = shop.write(tmp_path / "events.csv", ROWS + LAUNCH)
    report = rec.train(file, tmp_path / "today", settings=SMALL, warm_start=yesterday if is_warm else None)
    recommender = rec.Recommender(tmp_path / "today")
    histories = [recommender.history(user=f"u{user}") for user in range(10)]
    assert sum("launch" in items_of(history.suggest(top=3)) for history in histories) >= 8
    assert recommender.popular(top=1)[0].item == "launch"
    if is_warm:  # The earlier model cannot know the item, and the others' last events are not new.
        assert (report.new_events, report.hit_rate) == (110, 0)
        assert report.tested_users == sum(len(shop.histories(ROWS)[user]) > 1 for user, *_ in LAUNCH)


def test_a_warm_start_counts_old_events_once_and_leaves_its_source_alone(yesterday, tmp_path):
    before = contents(yesterday)
    new = [(f"new {user}", item, time + 10**7) for user, item, time in shop.events(30, seed=1)]
    (tmp_path / "logs/2024").mkdir(parents=True)
    shop.write(tmp_path / "logs/2024/1.csv", ROWS[300:])
    shop.write(tmp_path / "logs/2.csv", [])
    shop.write(tmp_path / "logs/3.csv", new)
    (tmp_path / "logs/_SUCCESS").write_text("done")
    whole = rec.train([tmp_path / "logs", tmp_path / "logs/3.csv"], tmp_path / "whole", warm_start=yesterday)
    assert rec.train(tmp_path / "logs/3.csv", tmp_path / "part", warm_start=yesterday) == whole
    assert rec.train(tmp_path / "logs", tmp_path / "part", warm_start=yesterday) == whole  # A finished run resumes.
    assert (whole.events, whole.new_events) == (len(ROWS) + len(new), len(new))
    assert whole.tested_users == sum(len(own) > 2 for own in shop.histories(new).values())
    assert whole.hit_rate > 0.7 and whole.settings.dim == SMALL.dim
    today = rec.Recommender(tmp_path / "part")
    assert (
        sum(today.suggest(items=[item], top=1)[0].item == shop.follower(item) for item in map(shop.name, range(60)))
        > 50
    )
    assert contents(yesterday) == before


def test_a_night_with_no_new_events_keeps_the_model(yesterday, tmp_path):
    run = call_plait(
        "rec", "train", shop.write(tmp_path / "none.csv", []), "--from", yesterday, "--out", tmp_path / "m", "--json"
    )
    assert json.loads(run.stdout).items() >= {"hr@10": None, "new_events": 0, "tested_users": 0}.items()
    assert rec.Recommender(tmp_path / "m").suggest(user="u3") == rec.Recommender(yesterday).suggest(user="u3")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dim=8"], "with dim 16, so a warm start from it cannot have 8"),
        (["--action=kind"], "was trained without actions"),
        (["--predict=buy"], "--predict needs --action"),
        (["bad.csv"], "bad.csv, line 3: cannot read the time 'soon'"),
        (["--items=bad.csv"], "bad.csv, line 4: the item is missing"),
        (["--items=other.csv"], "lists none of the events' items: it has 'x'"),
        (["--out=earlier/inside"], "leaves earlier alone"),
    ],
)
def test_a_bad_warm_start_is_one_line_and_writes_nothing(yesterday, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(yesterday, "earlier")
    (tmp_path / "good.csv").write_text(f"user,item,time,kind\nu1,001,{LATER},view\n")
    (tmp_path / "bad.csv").write_text(
        f"user,item,time\nu1,001,{LATER}\nu1,002,soon\n" + "u1,,1\n" * ("items" in flags[0])
    )
    (tmp_path / "other.csv").write_text("sku,brand\nx,a\ny,a\n")
    assert message in error_line(call_plait("rec", "train", "good.csv", "--from=earlier", "--out=today", *flags))
    assert contents(tmp_path / "earlier") == contents(yesterday) and not (tmp_path / "today").exists()


def test_repeats_are_hinted_at_and_then_suggested(tmp_path):
    rows = [(user, f"{user % 20}{'ab'[week % 2]}", week) for user in range(60) for week in range(8)]
    train = [
        "rec",
        "train",
        shop.write(tmp_path / "events.csv", rows),
        "--epochs=8",
        "--dim=16",
        "--batch-size=64",
        "--json",
    ]
    without = call_plait(*train, "--out", tmp_path / "without")
    assert json.loads(without.stdout)["hr@10"] == 0 and "100% of the tested events are repeats" in without.stderr
    run = call_plait(*train, "--out", tmp_path / "with", "--repeats")
    assert call_plait(*train, "--out", tmp_path / "with", "--repeats=True").stdout == run.stdout
    assert json.loads(run.stdout)["hr@10"] == 1 and "Hint" not in run.stderr
    recommender = rec.Recommender(tmp_path / "with")
    assert "7a" in items_of(recommender.suggest(user=7, top=2))
    assert {"7a", "7b"}.isdisjoint(items_of(recommender.suggest(user=7, repeats=False)))


def test_actions_tell_events_apart_and_only_some_are_predicted(tmp_path):
    """People buy what they put in the cart, and after a mere view they buy its follower."""
    r, lines = random.Random(0), ["user,item,time,type"]
    for user in range(150):
        for visit, item in enumerate(r.sample(range(30), 4)):
            action = r.choice(["view", "cart"])
            lines += [
                f"{user},{item},{10 * visit},{action}",
                f"{user},{item if action == 'cart' else f'f{item}'},{10 * visit + 1},buy",
            ]
        lines.append(f"{user},banner,99,view")
    (file := tmp_path / "events.csv").write_text("\n".join(lines))
    with pytest.raises(ValueError, match="cannot predict 'purchase': the events' actions are"):
        rec.train(file, tmp_path / "model", action="type", predict="purchase")
    settings = replace(SMALL, dim=32, epochs=12, negatives=64)
    report = rec.train(file, tmp_path / "model", action="type", predict="buy", settings=settings)
    assert report.ndcg > 0.8 and report.repeated_tests == 0
    recommender, right = rec.Recommender(tmp_path / "model"), 0
    for item in range(30):
        for action, wanted in (("cart", f"{item}"), ("view", f"f{item}")):
            history = recommender.history()
            history.add(item, action=action)
            right += history.suggest(top=1)[0].item == wanted
    assert right > 50
    with pytest.raises(ValueError, match="unknown action 'wish'"):
        history.add(1, action="wish")
    file.write_text("user,item,time,type\n1,1,100,vi\n")
    with pytest.warns(UserWarning, match="has no action such as 'vi'"):
        rec.train(file, tmp_path / "next", warm_start=tmp_path / "model")


def test_a_catalogue_lets_an_item_with_no_events_be_suggested(tmp_path):
    r = random.Random(0)
    rows = [
        (user, f"{user % 8}-{item}", time) for user in range(160) for time, item in enumerate(r.sample(range(8), 6))
    ]
    lines = [f"{kind}-{item};Item {kind}{item};kind {kind}" for kind in range(8) for item in [*range(8), "new"]]
    (tmp_path / "items.csv").write_text("Catalogue;;\nSKU;Title;Category\n" + "\n".join(lines))
    with pytest.warns(UserWarning, match="no two items share a value of 'title'"):
        rec.train(
            shop.write(tmp_path / "events.csv", rows), tmp_path / "one", items=tmp_path / "items.csv", settings=SMALL
        )
    duckdb.sql("SELECT '3-newer' AS item, 'KIND 3' AS category").write_parquet(str(tmp_path / "more.parquet"))
    with pytest.warns(UserWarning, match="lists none of the events' items"):
        rec.train(
            tmp_path / "events.csv", tmp_path / "two", items=tmp_path / "more.parquet", warm_start=tmp_path / "one"
        )
    recommender = rec.Recommender(tmp_path / "two")
    assert all(f"{user}-new" in items_of(recommender.suggest(user=user, top=4)) for user in range(8))
    assert "3-newer" in items_of(recommender.suggest(user=3, top=4))
    assert {item[0] for item in items_of(recommender.similar("5-new", top=8))} == {"5"}


def test_a_first_catalogue_is_learned_by_its_ids_with_no_new_events(tmp_path):
    rows = [(user, f"{user % 8}-{(user + step) % 5}", step) for user in range(160) for step in range(4)]
    rec.train(file := shop.write(tmp_path / "events.csv", rows), tmp_path / "one", settings=SMALL)
    lines = [f"{kind}-{item},Thing {kind}{item},{kind}\n" for kind in range(9) for item in [*range(5), "new"]]
    (tmp_path / "items.csv").write_text("id,product,category\n" + "".join(lines))
    with pytest.warns(UserWarning, match="value of 'product'"):
        report = rec.train(file, tmp_path / "two", items=tmp_path / "items.csv", warm_start=tmp_path / "one")
    assert (report.items, report.unlearned_items) == (54, 6)  # No item of kind 8 has an event.
    recommender = rec.Recommender(tmp_path / "two")
    assert all(f"{user}-new" in items_of(recommender.suggest(user=user, top=3)) for user in range(8))
    assert recommender.suggest(items=["8-0"], skip_unknown=True) == recommender.popular()


def test_a_warm_start_reads_files_as_the_earlier_run_did(tmp_path):
    lines = [f"{n},s{n % 9},{n % 7},{1 + n // 9}/01/2024\n" for n in range(150)]
    (file := tmp_path / "events.csv").write_text("user_id,session,item,date\n" + "".join(lines))
    rec.train(file, tmp_path / "one", user="session", settings=replace(SMALL, epochs=1))
    file.write_text("user_id,session,item,date\n" + lines[0] + "0,s1,1,03/02/2024\n0,s1,1,03/02/1024\n")
    with pytest.warns(UserWarning, match="line 4: the time is over ten years before"):
        assert rec.train(file, tmp_path / "two", warm_start=tmp_path / "one").new_events == 2
    assert _folder.peek(tmp_path / "two").log.events.seconds.max() == datetime(2024, 2, 3, tzinfo=UTC).timestamp()


def test_settings_are_plain_numbers_and_copies_know_which_were_given():
    settings = rec.Settings(lr=0.006)
    assert {type(value) for value in asdict(settings).values()} == {int, float, bool}
    assert vars(settings) == asdict(settings)
    for each in (copy.deepcopy(settings), pickle.loads(pickle.dumps(settings))):
        assert each._or_else(lr=1, dim=8) == rec.Settings(dim=8)
    named = make_dataclass("Named", [("name", str)], bases=(rec.Settings,), frozen=True)
    assert copy.deepcopy(named("mine", dim=8))._or_else(lr=1) == named("mine", dim=8, lr=1)


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("002\nmovie\nBag, product\n", "002"),
        ("In stock\n\nsku\n002\n", "002"),
        ("id,product\n002,Mug\n", "002"),
        ("item\n002\n", "002"),
        ("article,qty\n002,4\n", "line 1: there is no item column among 'article', 'qty'"),
        ("gone\n", "lists no item that the model knows"),
        ("", "lists no item that the model knows"),
    ],
)
def test_a_list_is_read_rightly_or_leaves_the_output_whole(yesterday, tmp_path, text, outcome):
    (tmp_path / "list.csv").write_text(text)
    (output := tmp_path / "out.csv").write_text("before")
    run = call_plait("rec", "suggest", yesterday, "--all", "--output", output, "--allow", tmp_path / "list.csv")
    if outcome == "002":
        assert {line.split(",")[2] for line in output.read_text().splitlines()[1:]} == {"002"}
    else:
        assert outcome in error_line(run) and output.read_text() == "before"


def test_unknown_visitors_and_items_raise_unless_skipped(yesterday):
    recommender = rec.Recommender(yesterday)
    for arguments in ({"user": "nobody"}, {"items": ["001", "gone"]}, {}):
        with pytest.raises(ValueError, match=r"unknown|at least one event"):
            recommender.suggest(**arguments)
    assert recommender.suggest(user="nobody", skip_unknown=True) == recommender.popular()
    with pytest.warns(UserWarning, match="skipped 1 item of the history .*'gone'"):
        assert recommender.suggest(items=["001", "gone"], skip_unknown=True) == recommender.suggest(items=["001"])
    run = call_plait("rec", "suggest", yesterday, "--user=nobody", "--item=gone", "--skip-unknown")
    assert [line.split()[0] for line in run.stdout.splitlines()] == items_of(recommender.popular())
    assert "'gone'" in run.stderr and "popular now" in run.stderr


def test_lists_filter_the_whole_ranking(yesterday, tmp_path):
    recommender = rec.Recommender(yesterday)
    for rank in (
        lambda **lists: recommender.suggest(items=["001"], **lists),
        lambda **lists: recommender.similar("001", **lists),
        recommender.popular,
    ):
        everything = rank(top=99)
        assert rank(allow=items_of(everything[-9:]), deny=[everything[-1].item]) == everything[-9:-1]
        assert rank(top=3, deny=items_of(everything[:2])) == everything[2:5]
        assert rank(allow=[]) == []
    (tmp_path / "allow.csv").write_text("\ufeffstock,SKU\r\n1,002\r\n5,003\r\n", newline="")
    (tmp_path / "deny.txt").write_text("003\n\ngone\n")
    run = call_plait(
        "rec", "similar", yesterday, "--item=001", "--allow", tmp_path / "allow.csv", "--deny", tmp_path / "deny.txt"
    )
    assert run.stdout.split()[::2] == ["002"] and "of the deny list that the model does not know: 'gone'" in run.stderr


@pytest.mark.parametrize("memory", [None, "12kB"])
def test_all_users_get_what_each_would(yesterday, monkeypatch, tmp_path, memory):
    monkeypatch.setattr("plait.rec._ranking._MAX_SCORES_AT_ONCE", 16 * 50)
    recommender = rec.Recommender(yesterday)
    found = dict(
        rec.Recommender(yesterday, storage=memory and Storage(memory=memory, disk=tmp_path)).suggest_all(top=3)
    )
    assert [*found] == sorted(shop.histories(ROWS))
    for user, suggestions in found.items():
        assert dict(suggestions) == pytest.approx(dict(recommender.suggest(user=user, top=3)), abs=1e-5)


def test_tables_of_suggestions_keep_ids_as_text(tmp_path):
    ids = ["007", "=1+1", 'a,"b"', "c\td", "12345678901234567890", "é\nf"]
    with (tmp_path / "events.csv").open("w", newline="") as file:
        rows = [(user, ids[(number + step) % 6], step) for number, user in enumerate(ids) for step in range(4)]
        csv.writer(file).writerows([("user", "item", "time"), *rows])
    rec.train(tmp_path / "events.csv", tmp_path / "model", settings=replace(SMALL, epochs=1))
    expected = [
        (user, rank, each.item)
        for user, own in rec.Recommender(tmp_path / "model").suggest_all()
        for rank, each in enumerate(own, 1)
    ]
    assert len(expected) == 12
    for name in ("all.csv", "all.tsv", "a[1].parquet", "all.jsonl"):
        run = call_plait("rec", "suggest", tmp_path / "model", "--all", "--output", path := tmp_path / name)
        assert "6 users got fewer than" in run.stderr
        if name.endswith("sv"):
            with path.open(newline="") as file:
                header, *rows = csv.reader(file, delimiter="," if "csv" in name else "\t")
            assert header == ["user", "rank", "item", "score"]
            assert [row[:3] for row in rows] == [[str(cell).replace("=", "'=") for cell in row] for row in expected]
        elif name.endswith("jsonl"):
            assert [tuple(json.loads(line).values())[:3] for line in path.read_text().splitlines()] == expected
        else:
            assert duckdb.read_parquet(str(path.rename(tmp_path / "p"))).select("#1, #2, #3").fetchall() == expected
    assert not [*tmp_path.glob("*.partial")]
    assert "must end in" in error_line(call_plait("rec", "suggest", tmp_path / "model", "--all", "--output", "a.xlsx"))


def test_a_test_on_a_sample_says_so(yesterday, tmp_path, monkeypatch):
    monkeypatch.setattr(_run, "MAX_TEST_USERS", 20)
    shutil.copytree(yesterday, tmp_path / "model")
    run = call_plait("rec", "train", yesterday.with_name("events.csv"), "--out", tmp_path / "model", *shop.FLAGS)
    testable = sum(len(own) > 2 for own in shop.histories(ROWS).values())
    assert f"a sample of 20 of the {testable} users" in run.stdout
