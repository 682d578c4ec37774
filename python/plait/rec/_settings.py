"""What decides a trained model."""

from dataclasses import MISSING, dataclass, field, fields, replace
from functools import partial
from typing import Any, Self

from plait.tables._options import integer, number


def _setting(default: float, least: float, most: float) -> Any:
    return field(default=default, metadata={"range": (least, most)})


class _KnowsWhatWasGiven:
    """The names are in a slot, so that `vars` and `asdict` show only the settings."""

    __slots__ = ("_given",)
    _given: frozenset[str]

    def __new__(cls, *_: Any, **given: Any) -> Self:
        self = super().__new__(cls)
        object.__setattr__(self, "_given", frozenset(given))
        return self

    def _is_unset(self, name: str) -> bool:
        return name not in self._given and bool(getattr(self, name) == getattr(type(self), name, MISSING))

    def _given_values(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not self._is_unset(name)}

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._given_values()), ()


@dataclass(frozen=True, kw_only=True)
class Settings(_KnowsWhatWasGiven):
    """docs/recommending.md explains each. Those that are not given may follow the log's shape, or an earlier model."""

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
    averaging: float = _setting(0.0, 0, 0.99)
    repeats: bool = False

    def __post_init__(self) -> None:
        for each in fields(self):
            if each.metadata:
                value = (integer if each.type is int else number)(each.name, getattr(self, each.name))
                least, most = each.metadata["range"]
                if not least <= value <= most:
                    raise ValueError(f"{each.name} must be from {least} to {most}, got {value}")
                object.__setattr__(self, each.name, value)
        if not isinstance(self.repeats, bool):
            raise TypeError(f"repeats must be True or False, got {self.repeats!r}")
        if self.dim % self.heads:
            raise ValueError(f"heads must divide dim, got {self.heads} and {self.dim}")

    def _or_else(self, **values: Any) -> Self:
        """With these values in place of those that were not given."""
        return replace(self, **values | self._given_values())
