"""Tables on a GPU, for tests that keep their arrays on the CPU."""

import numpy as np
import pytest
import torch

from devices import on_gpu
from plait import _native
from plait.comm._arrays import stream_on


def _moving(method):
    def call(table, arguments, to_dlpack, threads, stream):
        if table.device() == "cpu" or stream is not None:
            return method(table, arguments, to_dlpack, threads, stream)
        gpu = int(table.device().removeprefix("cuda:"))

        def on_stream(moved, share, threads, stream_of):
            method(table, moved, share, threads, stream_of(gpu))

        tensors = {name: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()}
        return on_gpu(on_stream, lambda name: gpu)(tensors, to_dlpack, threads, stream_on)

    return call


@pytest.fixture
def moved_arrays(monkeypatch):
    """The arrays of a lookup or gradient go to the table's GPU for the call. Other calls take them as they are."""
    for name in ("lookup", "accumulate"):
        monkeypatch.setattr(_native.Table, name, _moving(getattr(_native.Table, name)))
