"""One call of `torch.distributed`: its collectives, and the copies that its tensors need before and after."""

import threading
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from plait import comm
from plait.distributed._uncompiled import uncompiled


def is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_complex())


def _real(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        raise TypeError(
            f'the "plait" backend takes dense tensors, and sparse COO ones in all_reduce; got a {tensor.layout} one'
        )
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


def readable(tensor: Tensor) -> Tensor:
    return _real(tensor.resolve_conj()).resolve_neg().contiguous()


def sizes_of(tensors: Sequence[Tensor]) -> list[int]:
    if len(types := {tensor.dtype for tensor in tensors}) != 1:
        raise TypeError(f"a list must have tensors of one type, got {sorted(map(str, types))}")
    return [tensor.numel() * (1 + tensor.is_complex()) for tensor in tensors]


def joined(tensors: Sequence[Tensor]) -> Tensor:
    sizes_of(tensors)
    return torch.cat([readable(tensor).detach().view(-1) for tensor in tensors])


class Backlog(deque["Work"]):
    """A group's works that have yet to copy their results back. Programs expect a later call's end to imply that."""

    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.Lock()


@uncompiled
class Work(dist.Work):
    def __init__(self, outputs: Sequence[Tensor], backlog: Backlog) -> None:
        super().__init__()
        self._outputs = list(outputs)
        self._backlog = backlog
        self._started: list[comm.Work] = []
        self._copies: list[tuple[Tensor, Tensor]] = []

    def writable(self, tensor: Tensor) -> Tensor:
        """The tensor, or a contiguous copy that goes back into it."""
        tensor = _real(tensor)
        dense = readable(tensor)
        if dense is not tensor:
            self._copies.append((tensor, dense))
        return dense

    def writable_as_one(self, tensors: Sequence[Tensor]) -> Tensor:
        sizes, tensors = sizes_of(tensors), list(map(_real, tensors))
        whole = tensors[0].new_empty(sum(sizes))
        self._copies += [(each, part.view(each.shape)) for each, part in zip(tensors, whole.split(sizes), strict=True)]
        return whole

    def of(self, *started: comm.Work | None) -> "Work":
        self._started = [work for work in started if work is not None]
        if self._copies:
            self._backlog.append(self)
        return self

    def wait(self, timeout: timedelta | None = None) -> bool:
        for work in self._started:
            work.wait(timeout=timeout.total_seconds() if timeout else None)
        if self._copies or self._backlog:
            with self._backlog.lock, torch.inference_mode():
                self._copy_back()
                while self._backlog and self._backlog[0]._is_done():
                    self._backlog.popleft()._copy_back()
        return True

    def is_completed(self) -> bool:
        return self._is_done() and self.wait()

    def is_success(self) -> bool:
        return self.is_completed()

    def result(self) -> list[Tensor]:
        return self._outputs

    def _source_rank(self) -> int | None:  # type: ignore[override]
        return self._started[0].source

    source_rank = _source_rank  # type: ignore[assignment]

    def get_future(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future()

        def complete() -> None:
            try:
                self.wait()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(self._outputs)

        # Only a chained future fails in a way that DDP understands.
        chained = future.then(lambda done: done.wait())
        # Each has a thread, since a callback may wait for a later future.
        threading.Thread(target=complete, name="plait-future").start()
        return chained

    def _is_done(self) -> bool:
        return all(work.done() for work in self._started)

    def _copy_back(self) -> None:
        for tensor, dense in self._copies:
            tensor.copy_(dense)
        self._copies = []
