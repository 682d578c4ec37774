"""Ranks as threads that have a GPU each. Real ones are used if there are any, even if that leaves one rank."""

import os
import threading
from unittest import mock

import pytest
import torch

from comm.ranks import on_threads
from devices import REAL_GPU, _InCapsule, _relabel
from plait.comm import _arrays

RANKS = min(torch.cuda.device_count(), 3) if REAL_GPU else int(os.environ.get("STAND_IN_GPUS", "2"))
needs_two_gpus = pytest.mark.skipif(RANKS < 2, reason="there is only one GPU")

_this_thread = threading.local()


class _OnStandIn(_InCapsule):
    """A tensor that DLPack says is on this thread's GPU, as are its views."""

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def use_gpu(gpu):
    _this_thread.gpu = gpu


def to_gpu(tensor):
    """A copy on this thread's GPU."""
    return tensor.cuda(_this_thread.gpu) if REAL_GPU else tensor.clone().as_subclass(_OnStandIn)


def _share(array):
    return _relabel(_arrays.share(array), _this_thread.gpu if isinstance(array, _OnStandIn) else None)


def on_gpus(body, ranks=RANKS, **options):
    """What `body(comm)` gave on each rank, whose GPU has its number."""

    def run(comm):
        use_gpu(comm.rank)
        return body(comm)

    with mock.patch("plait.comm._communicator.share", _share), mock.patch("plait.parallel._exchange.to_dlpack", _share):
        return on_threads(ranks, run, **options)
