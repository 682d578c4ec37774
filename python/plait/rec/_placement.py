"""Where a model is trained."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

import plait
from plait.comm import Communicator
from plait.tables import Storage, Table


class Placement(NamedTuple):
    """`storage` holds the items' rows."""

    storage: Storage | None
    comm: Communicator
    device: torch.device

    @contextmanager
    def own_random_state(self) -> Iterator[None]:
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            yield

    def seed(self, seed: int) -> None:
        """Unlike `torch.manual_seed`, it leaves other GPUs alone."""
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)


def usable_device(name: str | torch.device, comm: Communicator) -> torch.device:
    """The device that a table of this rank's gets by that name. Raises unless PyTorch can use it too."""
    device = torch.device(Table(1, device=name, comm=comm).device)
    if device.type == "cpu":
        return device
    if not torch.cuda.is_available():
        raise plait.Error(f"training on {device} needs a PyTorch that can use it, which {torch.__version__} cannot")
    torch.cuda.init()
    return device
