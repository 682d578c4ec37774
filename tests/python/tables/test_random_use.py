"""Random calls with all features mixed, against the dictionary, while the tiers, threads and ranks keep changing."""

import copy
import random

import numpy as np
import pytest

from comm.ranks import on_threads
from devices import EVERYTHING, REAL_GPU
from plait import tables as t
from tables.dictionary import Dictionary

MOST_IDS = 120


def random_options(r):
    dim = r.choice([1, 3, 16, 21, 70, 150])
    every = r.choice([0, 1, 3])
    return dim, {
        "name": "t",
        "seed": r.getrandbits(64),
        "initializer": r.choice([t.TruncatedNormal(), t.Uniform(-1, 2), t.Constant(0.5)]),
        "optimizer": r.choice(
            [
                t.SGD(0.1, weight_decay=0.1),
                t.Adagrad(0.1, initial_accumulator_value=0.2),
                t.RowwiseAdagrad(0.1, weight_decay=0.1, decoupled=r.random() < 0.5),
                t.Adam(0.1, betas=(0.8, 0.9)),
                t.FTRL(0.5, l1=0.3, l2=0.1, shrink=0.05),
            ]
        ),
        "admit_after": r.choice([None, None, 2, 3]),
        "evict": r.choice(
            [
                None,
                t.ByTime(40, every=every),
                t.BySteps(4, every=every),
                t.LRU(150, every=every),
                t.LFU(90, every=every),
            ]
        ),
        "padding_id": r.choice([None, 0]),
        "default_row": r.choice([None, [0.25] * dim]),
    }


class Script:
    """Lives of a table, each of which starts from a save. A call is (name, arguments, the dictionary's answer)."""

    def __init__(self, seed):
        self.r = r = random.Random(seed)
        self.dim, self.options = random_options(r)
        self.model = Dictionary(self.dim, **self.options)
        self.ids = [
            0,
            -1,
            -(2**63),
            2**63 - 1,
            *(r.getrandbits(64) - 2**63 for _ in range(200)),
            *range(1 << 40, 300 << 40, 1 << 40),
        ]
        self.time = 10**18
        self.saves = []
        self.lives = []
        for _ in range(4):
            step = None
            if self.saves:
                step = r.choice([None, r.choice(self.saves).steps])
                chosen = [save for save in self.saves if step in (None, save.steps)][-1]
                self.model, self.follows_latest = copy.deepcopy(chosen), chosen is self.saves[-1]
            self.lives.append((step, [call for _ in range(14) for call in self.some_calls()] + self.save()))

    def bags(self):
        r = self.r
        mode = r.choice([None, "sum", "mean"])
        self.time += r.randrange(10)

        def member():
            return (
                self.ids[int(len(self.ids) * r.random() ** 2)],
                r.uniform(0.5, 2) if mode == "sum" else 1,
                self.time - r.randrange(30),
            )

        return [[member() for _ in range(r.randrange(5) if mode else 1)] for _ in range(r.choice([0, 2, 14, 14]))], mode

    def gradient(self, bags, mode):
        # Each column keeps its sign, since Adagrad would turn a sum that cancels to nearly zero into a whole step.
        grads = np.random.default_rng(self.r.getrandbits(32)).uniform(0.5, 1, (len(bags), self.dim)).astype("f4")
        grads[:, ::2] *= -1
        return [("accumulate", (bags, mode, grads), self.model.accumulate(bags, mode, grads))]

    def lookup(self, bags, mode, train):
        return [("lookup", (bags, mode, train), self.model.lookup(bags, mode, train))]

    def plain(self, name):
        return [(name, (), getattr(self.model, name)())]

    def save(self):
        incremental = not self.saves or (self.follows_latest and self.r.random() < 0.7)
        self.saves = [*(self.saves if incremental else []), copy.deepcopy(self.model)]
        self.follows_latest = True
        return [("save", (incremental,), None), *self.plain("export")]

    def some_calls(self):
        r, model, calls = self.r, self.model, []
        if len(model.gradients or ()) > MOST_IDS // 2:
            calls += self.plain("step")
        kind = r.choices(
            ["train", "read", "step", "sweep", "save", "set", "assign", "zero_grad"], [12, 2, 1, 1, 2, 1, 1, 1]
        )[0]
        if kind in ("train", "read"):
            bags, mode = self.bags()
            calls += self.lookup(bags, mode, kind == "train")
            calls += self.gradient(bags, mode) if r.random() < 0.85 else []
            calls += self.plain("step") if r.random() < 0.6 else []
        elif kind == "save":
            calls += self.save()
        elif kind == "set":
            model.lr, model.admit_after = r.uniform(0.05, 0.2), model.admit_after and r.choice([1, 2, 4])
            calls += [("set", (model.lr, model.admit_after), None)]
        elif kind == "assign":
            ids = r.choices(self.ids, k=30)
            rows = np.random.default_rng(r.getrandbits(32)).uniform(-1, 1, (30, self.dim)).astype("f4")
            calls += [("assign", (ids, rows), model.assign(ids, rows))]
        elif kind != "sweep" or model.evict:
            calls += self.plain(kind)
        return calls + self.plain("__len__")


def as_arrays(bags, mode):
    ids, weights, times = ([member[part] for bag in bags for member in bag] for part in range(3))
    pooling = {"offsets": np.cumsum([0, *map(len, bags)]), "mode": mode} if mode else {}
    return ids, times, pooling | ({"weights": weights} if mode == "sum" else {})


def play(table, calls, comm, folder, prefetches):
    """This rank's share of each call. With three ranks, the middle one has nothing."""

    def share(count):
        cuts = {1: [0, count], 2: [0, count // 3, count], 3: [0, count // 2, count // 2, count]}[comm.size]
        return slice(cuts[comm.rank], cuts[comm.rank + 1])

    bits = []
    for place, (name, arguments, expected) in enumerate(calls):
        for coming, later, _ in calls[place + 1 : place + 1 + prefetches]:
            if coming == "lookup":
                table.prefetch(as_arrays(later[0][share(len(later[0]))], later[1])[0])
        own = share(len(arguments[0])) if name in ("lookup", "accumulate", "assign") else None
        if name == "lookup":
            ids, times, pooling = as_arrays(arguments[0][own], arguments[1])
            bits.append(table.lookup(ids, train=arguments[2], timestamps=times, **pooling))
            np.testing.assert_allclose(bits[-1], expected[own], rtol=1e-4, atol=1e-5)
        elif name == "accumulate":
            ids, _, pooling = as_arrays(arguments[0][own], arguments[1])
            table.accumulate(ids, arguments[2][own], **pooling)
        elif name == "assign":
            table.assign(arguments[0][own], arguments[1][own])
        elif name == "export":
            ids, rows = table.export()
            np.testing.assert_array_equal(ids, expected[0])
            np.testing.assert_allclose(rows, expected[1], rtol=1e-4, atol=1e-5)
            bits.append(rows)
        elif name == "save":
            table.save(folder, incremental=arguments[0])
        elif name == "set":
            table.lr, table.admit_after = arguments
        else:
            assert getattr(table, name)() == expected, name
    return b"".join(part.tobytes() for part in bits)


def perform(script, folder, layouts, tiered, device="cpu"):
    bits = []
    for life, ((step, calls), (ranks, sharding)) in enumerate(zip(script.lives, layouts, strict=True)):

        def live(comm, life=life, step=step, calls=calls, sharding=sharding):
            budget = MOST_IDS * 4 * script.dim * (1 if isinstance(script.options["optimizer"], t.SGD) else 3)
            storage = t.Storage(memory=budget, disk=folder / "disk", device_memory=budget) if tiered else None
            place = {"storage": storage, "device": device, "comm": comm, "sharding": sharding}
            neighbour = t.Table(2, optimizer=t.SGD(), storage=storage, device=device, comm=comm)
            rows = neighbour.lookup(np.arange(50))
            table = (
                t.Table.load(folder / "saved", step=step, **place)
                if life
                else t.Table(script.dim, **script.options, **place)
            )
            bits = play(table, calls, comm, folder / "saved", prefetches=4 * tiered * (life % 2))
            assert np.array_equal(neighbour.lookup(np.arange(50), train=False), rows)
            return bits

        bits += on_threads(ranks, live)
    return bits


@pytest.mark.parametrize("seed", range(40))
def test_a_table_is_a_dictionary_and_its_tiers_change_no_bit(seed, tmp_path):
    script = Script(seed)
    layouts = [(script.r.choice([1, 1, 2, 3]), script.r.choice(["rows", "rows", "replicated"])) for _ in script.lives]
    assert perform(script, tmp_path / "a", layouts, tiered=False) == perform(
        script, tmp_path / "b", layouts, tiered=True
    )


@pytest.mark.parametrize("seed", range(40 if EVERYTHING else 3))
def test_the_same_holds_on_cuda(seed, tmp_path, moved_arrays):
    script = Script(seed)
    counts = [1] if REAL_GPU else [1, 2]
    layouts = [(script.r.choice(counts), script.r.choice(["rows", "rows", "replicated"])) for _ in script.lives]
    whole, tiered = (perform(script, tmp_path / str(each), layouts, each, "cuda") for each in (False, True))
    assert whole == tiered
