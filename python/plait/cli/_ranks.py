"""Running a command on several ranks."""

import os
import signal
import subprocess
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from plait import _native, comm

_COPY = "PLAIT_STARTED_BY_RANK_0"


@contextmanager
def ranks_of_command(count: int | None, *, default: int) -> Iterator[comm.Communicator]:
    """Join a launcher's ranks, or else be rank 0 and start the others as copies of this command."""
    launched = _native.Launch().size
    if launched > 1 and count not in (None, launched):
        raise ValueError(f"--ranks is {count}, but the launcher started {launched}")
    with ExitStack() as cleanup:
        if os.environ.get(_COPY):
            _depend_on_rank_0()
        elif launched == 1:
            _start_copies(count or default, cleanup)
        comm.bind()
        with comm.init() as world:
            yield world


def _start_copies(count: int, cleanup: ExitStack) -> None:
    os.environ.update(PLAIT_JOB=uuid.uuid4().hex, PLAIT_RANK="0", PLAIT_RANKS=str(count))
    command, pipe, copies = [sys.executable, "-P", "-m", "plait", *sys.argv[1:]], subprocess.PIPE, {}
    for rank in range(1, count):
        variables = os.environ | {"PLAIT_RANK": str(rank), _COPY: "1"}
        copies[rank] = subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        cleanup.enter_context(copies[rank])
        cleanup.callback(copies[rank].kill)
    for rank, copy in copies.items():
        if not (copy.stdout and copy.stdout.read(1)):
            raise comm.CommError(f"rank {rank} has died while starting")


def _depend_on_rank_0() -> None:
    """Leave Ctrl-C and messages to it, and end when it does, however that happens."""

    def end_with_it() -> None:
        os.read(0, 1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_it, daemon=True).start()
    os.write(1, b".")
