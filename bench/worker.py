"""An object in a process of its own, so that its libraries, threads and memory are its alone."""

import importlib
import os
import pickle
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from bench.paths import HOME

LOG = HOME / "workers.log"


class BenchError(Exception):
    """The benchmark cannot go on, for the reason given."""


class Worker:
    """Runs `target(*args)`, named as "module:attribute", under `python`, and calls methods of the result."""

    def __init__(self, python: Path, target: str, *args: object) -> None:
        self._target = target
        self.launched_at = time.perf_counter()
        with LOG.open("ab") as log:
            self._process = subprocess.Popen(
                [python, "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )
        self.call(target, *args)

    def call(self, method: str, *args: object) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump((method, args), self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise BenchError(f"{self._target} ended with status {self._process.wait()}; see {LOG}") from None

    def wait_until_idle(self) -> None:
        """Thread pools spin for a while after their work, which would slow the next side."""
        for _ in range(40):
            before = self._cpu_ticks()
            time.sleep(0.05)
            if self._cpu_ticks() - before <= 1:
                return
        raise BenchError(f"{self._target} keeps a core busy while it has no work")

    def peak_memory(self) -> int:
        """The most bytes that were resident at once, mapped files included."""
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", self._read_proc("status"))[0])

    def stop(self) -> None:
        if self._process.returncode is None:
            self._process.kill()
            self._process.communicate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _cpu_ticks(self) -> int:
        user, system = self._read_proc("stat").rpartition(")")[2].split()[11:13]
        return int(user) + int(system)

    def _read_proc(self, name: str) -> str:
        return Path(f"/proc/{self._process.pid}/{name}").read_text()


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What libraries print belongs in the log.

    def reply(value: object) -> None:
        pickle.dump(value, replies)
        replies.flush()

    target, args = pickle.load(sys.stdin.buffer)
    module, attribute = target.split(":")
    served = getattr(importlib.import_module(module), attribute)(*args)
    reply(None)
    with suppress(EOFError):
        while True:
            method, args = pickle.load(sys.stdin.buffer)
            reply(getattr(served, method)(*args))


if __name__ == "__main__":
    _serve()
