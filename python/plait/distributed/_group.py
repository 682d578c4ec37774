"""The process group that PyTorch is given, and the backend behind it."""

import os
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend as TorchBackend
from torch._C._distributed_c10d import DebugLevel, Store, get_debug_level

from plait.comm._arrays import share
from plait.comm._starting import over_store
from plait.distributed._calls import Calls
from plait.distributed._uncompiled import uncompiled
from plait.distributed._work import Backlog

_CPU = torch.device("cpu")


def _share_from_cpu(tensor: torch.Tensor | None) -> Any:
    """PyTorch expects calls on a GPU to be ordered with streams in its own way, which its "nccl" backend does."""
    if tensor is not None and tensor.is_cuda:
        raise ValueError(f'the "plait" backend takes CPU tensors, got one on {tensor.device}')
    return share(tensor)


# mypy: disable-error-code="override, assignment, misc"
class Backend(Calls, TorchBackend):
    """For the calls that go through PyTorch's dispatcher, and for its questions about what a backend can do."""

    def __init__(self, calls: Calls) -> None:
        super().__init__(calls._comm.rank, calls._comm.size)
        self._comm, self._backlog = calls._comm, calls._backlog


class _PlainBackend(Calls):
    """Answers those questions in versions of PyTorch whose backends cannot be written in Python."""

    supports_coalescing = supports_splitting = supports_shrinking = _supports_time_estimate = False

    def __init__(self, calls: Calls) -> None:
        self._comm, self._backlog = calls._comm, calls._backlog

    def supports_tensor_alloc(self, device: Any) -> bool:
        return False


@uncompiled
class Group(Calls, dist.ProcessGroup):
    """It makes the calls itself, which is quicker than the dispatcher, and the only way in older versions."""

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._comm = over_store(store, rank, size, timeout.total_seconds())
        self._comm._share = _share_from_cpu
        self._backlog = Backlog()
        self._store = store
        self._name = self._description = ""
        self._backend: Calls
        try:
            self._backend = backend = Backend(self)
        except TypeError:  # It has no constructor.
            self._backend = _PlainBackend(self)
        else:
            self._register_backend(_CPU, self.BackendType.CUSTOM, backend)
            self._set_default_backend(self.BackendType.CUSTOM)

    @property
    def _device_types(self) -> list[torch.device]:
        return [_CPU]

    def _get_backend(self, device: torch.device) -> Any:
        if device.type != "cpu":
            raise RuntimeError(f'the "plait" backend takes CPU tensors, and has nothing for {device.type}')
        return self._backend

    get_backend = _get_backend

    def get_group_store(self) -> Store:
        return self._store

    def register_pre_hook(self, hook_id: int, hook: Any) -> NoReturn:
        raise NotImplementedError(
            'the "plait" backend runs pre and post hooks only with TORCH_DISTRIBUTED_DEBUG=DETAIL'
        )

    register_post_hook = register_pre_hook

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def create(store: Store, rank: int, size: int, timeout: timedelta) -> Calls:
    """Given only a backend, PyTorch sends every call through its dispatcher, where its debugging checks are."""
    group = Group(store, rank, size, timeout)
    debugs = get_debug_level() == DebugLevel.DETAIL or os.environ.get("TORCH_DIST_NAN_CHECK") == "1"
    return Backend(group) if debugs and isinstance(group._backend, Backend) else group
