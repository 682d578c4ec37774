"""Checking indices on a GPU waits for its stream. So the `row_of` that `moe_permute` made is not checked again.

Its `counts` are, since programs do overwrite them with collectives, whose writes PyTorch does not count.
"""

import torch
from torch import Tensor

from plait.ops._operator import is_recording


def vouch(indices: Tensor, rows: int) -> None:
    """Note that these name rows of a matrix that has so many, until PyTorch changes them."""
    if not is_recording():
        indices._plait_vouched = (rows, indices._version, indices.data_ptr())  # type: ignore[attr-defined]


def is_vouched(indices: object, matrix: object) -> bool:
    """Whether `vouch` holds for these indices and this matrix."""
    if is_recording() or not isinstance(indices, Tensor) or not isinstance(matrix, Tensor):
        return False
    noted = getattr(indices, "_plait_vouched", None)
    return noted is not None and noted == (*matrix.shape[:1], indices._version, indices.data_ptr())


def new_indices(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Room for indices whose changes PyTorch counts, as it does not those of a tensor made in inference mode."""
    if not torch.is_inference_mode_enabled():
        return like.new_empty(shape, dtype=torch.int64)
    with torch.inference_mode(False):
        return like.new_empty(shape, dtype=torch.int64)
