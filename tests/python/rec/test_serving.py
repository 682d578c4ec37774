import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from plait import rec
from plait.serve._recommending import visitors
from plait.serve._recommending.visitors import LiveEvent, Visitors
from rec import shop
from serve.servers import serving

ROWS = shop.events(40)
LATER = ROWS[-1][2] + 3600
KEY = {"x-api-key": "key"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    rec.train(shop.write(folder / "1.csv", ROWS), folder / "yesterday", settings=replace(shop.SMALL, epochs=2))
    logged = [("guest", "001", LATER), ("guest", "launch", LATER + 500)]
    rec.train(shop.write(folder / "2.csv", logged), folder / "today", warm_start=folder / "yesterday")
    return folder


def expected(folder, user, events):
    history = rec.Recommender(folder).history(user=user)
    for item, seconds in events:
        history.add(item, time=seconds)
    return pytest.approx(dict(history.suggest()), abs=1e-5)


def test_a_server_follows_visitors_and_reloads_without_dropping_a_request(models, tmp_path):
    def post(path, **body):
        response = server.http.post(f"/v1/{path}", json=body, headers=KEY)
        assert response.status_code == 200, response.text
        return response.json()

    def suggested(**body):
        return {each["item"]: each["score"] for each in post("suggest", **body)["suggestions"]}

    def switch(target, news):
        link.unlink()
        link.symlink_to(target)
        server.process.send_signal(signal.SIGHUP)
        deadline = time.monotonic() + 60
        with ThreadPoolExecutor(4) as threads:
            while news not in server.log():
                assert time.monotonic() < deadline
                assert all(len(each) == 10 for each in threads.map(lambda n: suggested(user=f"u{n}"), range(8)))

    (link := tmp_path / "current").symlink_to(yesterday := models / "yesterday")
    with serving(link, "--api-key", "key", command=("rec", "serve")) as server:
        recommender = rec.Recommender(yesterday)
        assert post("suggest", user="guest") == {
            "suggestions": [each._asdict() for each in recommender.popular()],
            "unknown_items": [],
            "popular": True,
        }
        assert suggested(user="u3", items=[{"item": "002", "time": LATER}]) == expected(
            yesterday, "u3", [("002", LATER)]
        )
        assert suggested(user="u3") == expected(yesterday, "u3", [])
        live = [("001", LATER + 2), ("launch", LATER + 502), ("003", LATER + 900)]
        for item, seconds in live:
            answer = post("events", user="guest", events=[{"item": item, "time": seconds}])
            assert answer == {"unknown_items": [item] * (item == "launch")}
            assert post("suggest", user="guest")["popular"] is False
        assert suggested(user="guest") == expected(yesterday, None, live[::2])
        assert post("suggest", user="guest", deny=["gone"])["unknown_items"] == ["launch", "gone"]
        assert post("similar", item="001", top=2)["suggestions"] == [
            each._asdict() for each in recommender.similar("001", top=2)
        ]

        for path, body, headers, status, message in [
            ("suggest", {}, {}, 401, "API key"),
            ("suggest", {}, KEY | {"host": "shop.example"}, 403, "Host header"),
            ("suggest", {"top": 0}, KEY, 400, "top:"),
            ("suggest", {"model": "x"}, KEY, 400, "model is not supported"),
            ("suggest", {"items": [{"item": "001", "tme": 1}]}, KEY, 400, "items[0].tme"),
            ("events", {"user": "u1", "events": [{"item": "001", "action": "buy"}]}, KEY, 400, "events[0].action"),
            ("similar", {"item": "gone"}, KEY, 404, "does not know 'gone'"),
        ]:
            response = server.http.post(f"/v1/{path}", json=body, headers=headers)
            assert response.status_code == status and message in response.json()["error"]["message"]
        assert "SuggestBody" in server.http.get("/openapi.json", headers=KEY).json()["components"]["schemas"]

        switch(tmp_path / "nowhere", "still serving the earlier model")
        assert suggested(user="u3") == expected(yesterday, "u3", [])
        switch(models / "today", "Loaded")
        assert suggested(user="guest") == expected(models / "today", "guest", live[2:])  # The log has the others.
        assert "plait_held_events 1.0" in server.http.get("/metrics", headers=KEY).text
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_the_cache_and_the_held_events_stay_within_their_limits(models, monkeypatch):
    monkeypatch.setattr(visitors, "MAX_HELD_EVENTS", 12)
    recommender = rec.Recommender(models / "yesterday")
    held = Visitors(recommender, cache_bytes=40_000)
    for turn in range(2):
        for user in range(8 - 2 * turn):
            held.add(f"guest {user}", [LiveEvent(shop.name(user + turn), None, turn)])
            history = held.take(f"guest {user}")
            assert history.suggest()
            held.keep(f"guest {user}", history)
            assert 0 < held.cached_bytes <= 40_000
    assert (held.held_events, held.forgotten_events) == (12, 2)
    assert dict(held.take("guest 0").suggest()) == expected(models / "yesterday", None, [("000", 0), ("001", 1)])
    assert len(held.take("guest 6")) == 0


def test_posted_events_are_ordered_and_give_way_to_a_log_of_dates(models):
    held, day = Visitors(rec.Recommender(models / "yesterday"), cache_bytes=10**6), 86_400
    events = [LiveEvent("001", None, 9 * day + 50_000), LiveEvent("002", None, 9 * day + 60_000)]
    held.add("guest", events[1:])
    held.keep("guest", held.take("guest"))
    held.add("guest", events[:1])
    assert dict(held.take("guest").suggest()) == expected(models / "yesterday", None, [each[::2] for each in events])
    assert visitors._not_yet_logged(events, [("002", 8 * day)], [("002", 8 * day), ("001", 9 * day)]) == events[1:]
