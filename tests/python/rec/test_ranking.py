from collections import Counter

import numpy as np
import pytest
import torch

from plait import _native
from plait.rec._events import Events
from plait.rec._merging import merged
from plait.rec._popularity import Popularity
from plait.rec._ranking import Ranker


@pytest.mark.parametrize("seed", range(24))
def test_the_fused_top_k_is_a_stable_sort_of_all_scores(seed):
    """Small integers make every product exact, and many of them tie."""
    random = np.random.default_rng(seed)
    users, items = random.choice([1, 2, 7, 241, 2000]), random.choice([1, 15, 65, 300])
    width, top = random.choice([1, 31, 64, 70]), random.choice([1, 10, 70])
    states, vectors = (random.integers(-3, 4, (count, width)).astype(np.float32) for count in (users, items))
    biases = np.where(random.random(items) < 0.2, -np.inf, 0).astype(np.float32)
    seen = random.random((users, items)) < 0.3
    excluded = np.nonzero(seen)[1].copy(), np.concatenate([[0], seen.sum(1).cumsum()])
    found = Ranker.of_vectors(torch.from_numpy(vectors)).top(torch.from_numpy(states), excluded, top, biases)

    scores = np.where(seen | ~vectors.any(1), -np.inf, states @ vectors.T + biases)
    scores = np.pad(scores, [(0, 0), (0, top)], constant_values=-np.inf)
    order = np.argsort(-scores, 1, kind="stable")[:, :top]
    best = np.take_along_axis(scores, order, 1)
    assert np.array_equal(found.scores, best)
    assert np.array_equal(found.items, np.where(best > -np.inf, order, -1))


def test_the_kernel_refuses_offsets_past_its_items():
    matrix, out = _native.ItemMatrix(1, 1), (np.zeros((1, 1), np.float32), np.zeros((1, 1), np.int64))
    with pytest.raises(ValueError, match="offsets must ascend"):
        matrix.top(out[0], out[0][0], 0, np.zeros(1, np.int64), np.array([0, 2]), *out, 1)


def events_of(rows):
    rows = sorted(rows, key=lambda row: (row[0], row[2]))
    users, items = (sorted({row[column] for row in rows}) for column in (0, 1))
    offsets = np.searchsorted([row[0] for row in rows], [*users, "~"])
    return Events(
        users, items, offsets, np.array([items.index(row[1]) for row in rows]), np.array([row[2] for row in rows])
    )


@pytest.mark.parametrize("seed", range(10))
def test_merging_keeps_each_event_as_often_as_either_side_has_it(seed):
    random = np.random.default_rng(seed)
    old, new = ([(f"u{u}", f"i{i}", t) for u, i, t in random.integers(first, 4, (40, 3)).tolist()] for first in (1, 0))
    events, is_new = merged(events_of(old), events_of(new))
    users = np.repeat(events.user_ids, np.diff(events.offsets))
    rows = [
        (user, events.item_ids[item], time)
        for user, item, time in zip(users, events.items, events.seconds, strict=True)
    ]
    assert Counter(rows) == Counter(old) | Counter(new)
    assert Counter(row for row, flag in zip(rows, is_new, strict=True) if flag) == Counter(new) - Counter(old)
    assert rows == sorted(rows, key=lambda row: (row[0], row[2]))


def test_what_is_popular_follows_the_latest_events_but_not_a_wrong_date():
    day = 86_400
    rows = [(f"u{n}", "classic", n % 100 * day) for n in range(1000)] + [
        (f"u{n}", "launch", 100 * day) for n in range(60)
    ]
    events = events_of([*rows, ("u0", "typo", 9000 * day)])
    assert [events.item_ids[item] for item in Popularity(events).top(3, np.zeros(0, int), None).items[0]] == [
        "launch",
        "classic",
        "typo",
    ]
