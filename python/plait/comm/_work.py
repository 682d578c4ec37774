"""Calls that are under way, and plans for later ones."""

import math
from collections import deque
from typing import TYPE_CHECKING

from plait import _native

if TYPE_CHECKING:
    from plait.comm._communicator import Communicator


class Work:
    """A call under way. Leave its arrays alone until it is done; they stay alive even if this is dropped."""

    def __init__(self, native: _native.Work, communicator: "Communicator") -> None:
        self._native = native
        self._communicator = communicator  # Dropping it would abandon the call.

    def wait(self, *, timeout: float | None = None) -> None:
        """Raise what made the call fail. After `TimeoutError` or Ctrl-C, the call goes on."""
        self._native.wait(math.inf if timeout is None else timeout)

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._native.done()

    @property
    def source(self) -> int | None:
        """The rank that a finished receive heard from."""
        source = self._native.source()
        return source if source >= 0 else None


class InFlight:
    """Holds the arrays of calls under way, until some later call finds them done."""

    def __init__(self) -> None:
        self._calls: deque[tuple[_native.Work, object]] = deque()

    def add(self, work: _native.Work, arrays: object) -> None:
        # Two checks for each new call keep the queue within twice what is under way, in constant time.
        self._calls.append((work, arrays))
        for _ in range(2):
            try:
                oldest = self._calls.popleft()
            except IndexError:
                return
            if not oldest[0].done():
                self._calls.append(oldest)


class Plan:
    """A collective on fixed arrays, which was checked and scheduled once and runs without allocating."""

    def __init__(self, native: _native.Plan, call: _native.Call, communicator: "Communicator") -> None:
        self._native = native
        self._call = call
        self._communicator = communicator

    def run(self, *, async_op: bool = False) -> Work | None:
        """Once it is done, peers have finished with the arrays too."""
        if async_op:
            return self._communicator._track(self._native.start(), self._call)
        self._native.run()
        return None
