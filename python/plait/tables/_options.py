"""Optimizers, initializers and eviction policies, and their spelling as JSON. The C++ library checks their ranges."""

import math
import numbers
import operator
from dataclasses import KW_ONLY, asdict, dataclass, fields
from types import UnionType
from typing import Any, get_args


def integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None


def number(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) and getattr(value, "shape", None) != ():
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


@dataclass(frozen=True)
class _Choice:
    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type in (int, float):
                convert = integer if field.type is int else number
                name = f"{type(self).__name__}: {field.name}"
                object.__setattr__(self, field.name, convert(name, getattr(self, field.name)))


@dataclass(frozen=True)
class SGD(_Choice):
    """w -= lr·(g + weight_decay·w), for the rows that have a gradient."""

    lr: float = 0.01
    _: KW_ONLY
    weight_decay: float = 0


@dataclass(frozen=True)
class Adagrad(_Choice):
    """As `torch.optim.Adagrad`."""

    lr: float = 0.01
    _: KW_ONLY
    eps: float = 1e-10
    initial_accumulator_value: float = 0


@dataclass(frozen=True)
class RowwiseAdagrad(_Choice):
    """Adagrad with one sum for a whole row, which halves the memory."""

    lr: float = 0.01
    _: KW_ONLY
    eps: float = 1e-10
    weight_decay: float = 0
    decoupled: bool = False


@dataclass(frozen=True)
class Adam(_Choice):
    """As `torch.optim.SparseAdam`."""

    lr: float = 0.001
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise TypeError(f"Adam: betas must be two numbers, got {self.betas!r}")
        object.__setattr__(self, "betas", tuple(number("Adam: betas", beta) for beta in self.betas))


@dataclass(frozen=True)
class FTRL(_Choice):
    """As Keras' `Ftrl`, with its default power of -0.5."""

    lr: float = 0.001
    _: KW_ONLY
    l1: float = 0
    l2: float = 0
    shrink: float = 0
    initial_accumulator_value: float = 0.1


@dataclass(frozen=True)
class Constant(_Choice):
    value: float = 0


@dataclass(frozen=True)
class Uniform(_Choice):
    low: float = -0.05
    high: float = 0.05


@dataclass(frozen=True)
class Normal(_Choice):
    mean: float = 0
    std: float = 0.05


@dataclass(frozen=True)
class TruncatedNormal(_Choice):
    """Within two `std` of the mean."""

    mean: float = 0
    std: float = 0.05


@dataclass(frozen=True)
class _Policy(_Choice):
    _: KW_ONLY
    every: int = 100


@dataclass(frozen=True)
class ByTime(_Policy):
    """Every so many steps, evict the ids last seen `ttl` or more before the latest timestamp."""

    ttl: int


@dataclass(frozen=True)
class BySteps(_Policy):
    """Every so many steps, evict the ids that the last `ttl` steps have not seen."""

    ttl: int


@dataclass(frozen=True)
class LRU(_Policy):
    """Every so many steps, keep only the `capacity` most recent rows."""

    capacity: int


@dataclass(frozen=True)
class LFU(_Policy):
    """Every so many steps, keep only the `capacity` most frequent rows."""

    capacity: int


Optimizer = SGD | Adagrad | RowwiseAdagrad | Adam | FTRL
Initializer = TruncatedNormal | Normal | Uniform | Constant
Eviction = ByTime | BySteps | LRU | LFU


def to_json(argument: str, choice: _Choice, kinds: UnionType) -> dict[str, Any]:
    if type(choice) not in get_args(kinds):
        names = ", ".join(f"{kind.__name__}(...)" for kind in get_args(kinds))
        raise TypeError(f"{argument} must be one of plait.tables' {names}; got {choice!r}")
    values = asdict(choice)
    if isinstance(choice, Adam):
        values["beta1"], values["beta2"] = values.pop("betas")
    return {"kind": type(choice).__name__} | values


def from_json(values: dict[str, Any], kinds: UnionType) -> Any:
    kind = {kind.__name__: kind for kind in get_args(kinds)}[values.pop("kind")]
    if kind is Adam:
        values["betas"] = values.pop("beta1"), values.pop("beta2")
    return kind(**values)
