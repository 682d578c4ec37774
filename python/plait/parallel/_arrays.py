"""What these operators need to know of a caller's framework."""

import sys
from typing import Any

from plait.comm._arrays import Array, share


def is_tensor(array: Array) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def to_dlpack(array: Array) -> Any:
    return share(array) if is_tensor(array) else array.__dlpack__(max_version=(1, 0))


def threads_for(array: Array) -> int:
    """PyTorch's setting for its tensors. Ranks usually have the cores among them, so otherwise one."""
    return sys.modules["torch"].get_num_threads() if is_tensor(array) else 1
