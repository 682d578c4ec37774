"""What decides a trained model."""

from dataclasses import dataclass, field, fields
from typing import Any

from plait.tables._options import integer, number


def _setting(default: float, least: float, most: float) -> Any:
    return field(default=default, metadata={"range": (least, most)})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """docs/recommending.md explains each."""

    dim: int = _setting(64, 1, 512)
    layers: int = _setting(2, 1, 64)
    heads: int = _setting(1, 1, 64)
    max_length: int = _setting(200, 4, 2**16)
    dropout: float = _setting(0.5, 0, 0.99)
    lr: float = _setting(0.006, 1e-9, 10)
    batch_size: int = _setting(2048, 1, 2**20)
    negatives: int = _setting(1024, 1, 2**20)
    temperature: float = _setting(0.07, 0.025, 10)
    admit_after: int = _setting(1, 1, 2**31)
    seed: int = _setting(0, 0, 2**63 - 1)
    epochs: int = _setting(200, 1, 10**6)
    patience: int = _setting(10, 1, 10**6)

    def __post_init__(self) -> None:
        for each in fields(self):
            value = (integer if each.type is int else number)(each.name, getattr(self, each.name))
            least, most = each.metadata["range"]
            if not least <= value <= most:
                raise ValueError(f"{each.name} must be from {least} to {most}, got {value}")
            object.__setattr__(self, each.name, value)
        if self.dim % self.heads:
            raise ValueError(f"heads must divide dim, got {self.heads} and {self.dim}")
