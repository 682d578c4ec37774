"""What a table should do, with a dictionary and float64. It knows nothing of tiers, threads or ranks."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from plait.tables import FTRL, LFU, LRU, SGD, Adagrad, Adam, BySteps, ByTime, RowwiseAdagrad, Table


@dataclass
class Entry:
    count: int = 0
    score: int = -(2**63)
    row: np.ndarray | None = None
    first: np.ndarray | float = 0.0
    second: np.ndarray | float = 0.0


def update(o, lr, t, entry, g):
    w = entry.row
    if isinstance(o, SGD):
        return w - lr * (g + o.weight_decay * w)
    if isinstance(o, Adagrad):
        entry.first = entry.first + g * g
        return w - lr * g / (np.sqrt(entry.first) + o.eps)
    if isinstance(o, RowwiseAdagrad):
        g, w = (g, w * (1 - lr * o.weight_decay)) if o.decoupled else (g + o.weight_decay * w, w)
        entry.first = entry.first + np.mean(g * g)
        return w - lr * g / (np.sqrt(entry.first) + o.eps)
    if isinstance(o, Adam):
        b1, b2 = o.betas
        entry.first, entry.second = b1 * entry.first + (1 - b1) * g, b2 * entry.second + (1 - b2) * g * g
        return w - lr * math.sqrt(1 - b2**t) / (1 - b1**t) * entry.first / (np.sqrt(entry.second) + o.eps)
    assert isinstance(o, FTRL)
    n = entry.first + g * g
    z = entry.second + g + 2 * o.shrink * w - w * (np.sqrt(n) - np.sqrt(entry.first)) / lr
    entry.first, entry.second = n, z
    return np.where(abs(z) <= o.l1, 0, (np.sign(z) * o.l1 - z) / (np.sqrt(n) / lr + 2 * o.l2))


class Dictionary:
    def __init__(self, dim, **options):
        self.dim, self.options = dim, options
        self.optimizer, self.evict = options["optimizer"], options.get("evict")
        self.lr, self.admit_after = self.optimizer.lr, options.get("admit_after")
        self.entries, self.gradients, self.awaiting = {}, None, set()
        self.steps = self.updates = self.lookups = 0
        self.clock = -(2**63)

    def __len__(self):
        return len(self.export()[0])

    def _admit(self, ids):
        """First values have tests of their own."""
        fresh = Table(self.dim, **{key: self.options[key] for key in ("name", "seed", "initializer")})
        for id, row in zip(ids, fresh.lookup(ids), strict=True):
            self.entries[id].row = row.astype(float)
            self.entries[id].first = getattr(self.optimizer, "initial_accumulator_value", 0)

    def _has_row(self, id):
        return id in self.entries and self.entries[id].row is not None

    def _see(self, counts, times, admit_after):
        self.lookups += 1
        counts.pop(self.options["padding_id"], None)
        for id, count in counts.items():
            entry = self.entries.setdefault(id, Entry())
            entry.count += count
            scores = {ByTime: max(entry.score, times[id]), BySteps: self.steps + 1, LRU: self.lookups, LFU: entry.count}
            entry.score = scores.get(type(self.evict), 0)
        self._admit([id for id in counts if not self._has_row(id) and self.entries[id].count >= (admit_after or 0)])

    def _weights(self, bag, mode):
        length = sum(id != self.options["padding_id"] for id, _, _ in bag)
        return [(id, 1 / max(length, 1) if mode == "mean" else weight) for id, weight, _ in bag]

    def _read(self, id):
        if self._has_row(id):
            return self.entries[id].row
        default = self.options["default_row"]
        return np.zeros(self.dim) if default is None or id == self.options["padding_id"] else np.array(default)

    def lookup(self, bags, mode, train):
        """A bag is a list of (id, weight, time)."""
        if train:
            seen = sorted((time, id) for bag in bags for id, _, time in bag)
            self.clock = max([self.clock] + [time for time, _ in seen])
            self._see(Counter(id for _, id in seen), {id: time for time, id in seen}, self.admit_after)
            self.awaiting |= {id for _, id in seen}
        pooled = [sum((w * self._read(id) for id, w in self._weights(bag, mode)), np.zeros(self.dim)) for bag in bags]
        return np.array(pooled).reshape(-1, self.dim)

    def accumulate(self, bags, mode, grads):
        self.gradients = self.gradients or {}
        for bag, grad in zip(bags, grads.astype(float), strict=True):
            for id, weight in self._weights(bag, mode):
                self.awaiting.add(id)
                if self._has_row(id) or not self.admit_after:
                    self.gradients[id] = self.gradients.get(id, 0) + weight * grad

    def zero_grad(self):
        self.gradients = None

    def step(self):
        self.steps += 1
        self.updates += self.gradients is not None
        for id, g in (self.gradients or {}).items():
            if self._has_row(id):
                self.entries[id].row = update(self.optimizer, self.lr, self.updates, self.entries[id], g)
        self.gradients, self.awaiting = None, set()
        if self.evict and self.evict.every and self.steps % self.evict.every == 0:
            self.sweep()

    def sweep(self):
        before = len(self)
        for with_rows in (True, False):
            alike = sorted((entry.score, id) for id, entry in self.entries.items() if self._has_row(id) == with_rows)
            candidates = [(score, id) for score, id in alike if id not in self.awaiting]
            if isinstance(self.evict, LRU | LFU):
                doomed = candidates[: max(len(alike) - self.evict.capacity, 0)]
            else:
                clock = self.clock if isinstance(self.evict, ByTime) else self.steps
                doomed = [(score, id) for score, id in candidates if clock - score >= self.evict.ttl]
            for _, id in doomed:
                del self.entries[id]
        return before - len(self)

    def assign(self, ids, rows):
        self._see(dict.fromkeys(ids, 1), dict.fromkeys(ids, self.clock), None)
        for id, row in zip(ids, rows, strict=True):
            if self._has_row(id):
                self.entries[id].row = row.astype(float)

    def export(self):
        ids = sorted(filter(self._has_row, self.entries))
        return np.array(ids, np.int64), np.array([self.entries[id].row for id in ids]).reshape(-1, self.dim)
