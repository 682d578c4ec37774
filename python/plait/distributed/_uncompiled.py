"""Keeps `torch.compile` out of the backend, which PyTorch's C++ calls while compiled code runs, as DDP does."""

import inspect
from typing import TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

Class = TypeVar("Class", bound=type)


def uncompiled(kind: Class) -> Class:
    """As `torch.compiler.disable` on each method, without its slow import and its cost for each call."""
    for member in vars(kind).values():
        if inspect.isfunction(function := getattr(member, "fget", member)):
            set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return kind
