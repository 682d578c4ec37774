"""A batch in TorchRec's layout, checked and cut by key."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor

from plait.nn._ordered import ordered_operator
from plait.ops._operator import is_recording


class KeyedJagged(Protocol):
    """As TorchRec's `KeyedJaggedTensor`: `lengths()` has the number of ids in each bag, key after key.

    Each key has B bags, unless there is a `stride_per_key()`. With `inverse_indices_or_none()`, which gives keys and
    [keys, B] indices, example b has the bag of that index.
    """

    def keys(self) -> Sequence[str]: ...
    def values(self) -> Tensor: ...
    def lengths(self) -> Tensor: ...
    def weights_or_none(self) -> Tensor | None: ...


def offsets_of(*lengths: Tensor) -> Tensor:
    return torch.cat([lengths[0].new_zeros(1), *lengths]).cumsum(0)


def _ask(batch: KeyedJagged, *methods: str) -> Any:
    """The answer of the first of these optional methods that the batch has."""
    for name in methods:
        if hasattr(batch, name):
            return getattr(batch, name)()
    return None


def _bags_per_key(batch: KeyedJagged, keys: list[str], bags: int) -> list[int]:
    strides = _ask(batch, "stride_per_key")
    if strides is None:
        if _ask(batch, "variable_stride_per_key"):
            raise ValueError("a batch with a variable stride per key needs stride_per_key()")
        if bags % len(keys):
            raise ValueError(f"a batch needs B lengths for each key, got {bags} for {keys}")
        return [bags // len(keys)] * len(keys)
    strides = [stride if isinstance(stride, torch.SymInt) else int(stride) for stride in strides]
    if len(strides) != len(keys):
        raise ValueError(f"stride_per_key() must share the {bags} lengths among {keys}, got {strides}")
    return strides


def _check_of_values(parameters: str) -> Callable[[Callable[..., None]], Callable[..., Tensor]]:
    """Makes a check return its first argument, a tensor of indices or lengths, which a graph may then rely on.

    A compiled graph runs the check as an operator, before any lookup. That also keeps apart two collections that read
    one batch: Inductor would merge their sizes, and then fail to find some. An exported program has only PyTorch's
    operators, which refuse what is too large.
    """

    def wrap(check: Callable[..., None]) -> Callable[..., Tensor]:
        def run(values: Tensor, *more: Any) -> Tensor:
            check(values, *more)
            return values.clone()

        schema = f"{check.__name__.lstrip('_')}({parameters}) -> Tensor"
        operator = ordered_operator(schema, run, lambda values, *more: values.clone())

        def checked(values: Tensor, *more: Any) -> Tensor:
            if torch.compiler.is_dynamo_compiling():
                return operator(values, *more)  # type: ignore[no-any-return]
            if torch.compiler.is_exporting():
                torch._assert_async((values >= 0).all(), "a batch's lengths and inverse indices must be 0 or more")
            elif torch._C._is_tracing():
                raise ValueError("torch.jit.trace would fix the number of each feature's ids; use torch.export")
            else:
                check(values, *more)
            return values

        return checked

    return wrap


@_check_of_values("Tensor lengths, SymInt[] strides, Tensor ids")
def _checked_lengths(lengths: Tensor, strides: list[int], ids: Tensor) -> None:
    if lengths.is_floating_point() or (len(lengths) and lengths.min() < 0):
        raise ValueError(f"lengths must be integers of 0 or more, got {lengths}")
    if min(strides) < 0 or sum(strides) != len(lengths):
        raise ValueError(f"stride_per_key() must share the {len(lengths)} lengths among the keys, got {strides}")
    if ids.shape != (total := int(lengths.sum()),):
        raise ValueError(f"the lengths add up to {total}, but the values are {[*ids.shape]}")


@_check_of_values("Tensor indices, SymInt bags, str feature")
def _checked_inverse_indices(indices: Tensor, bags: int, feature: str) -> None:
    if len(wrong := indices[(indices < 0) | (indices >= bags)]):
        raise ValueError(f"feature {feature!r} has {bags} bags, but an inverse index of {int(wrong[0])}")


class Features:
    def __init__(self, batch: KeyedJagged) -> None:
        keys, lengths, self._all_ids = list(batch.keys()), batch.lengths().reshape(-1), batch.values()
        self._keys = keys
        if not keys or len(set(keys)) < len(keys):
            raise ValueError(f"a batch needs distinct keys, got {keys}")
        strides = _bags_per_key(batch, keys, lengths.shape[0])
        lengths = _checked_lengths(lengths, strides, self._all_ids)
        self.strides = dict(zip(keys, strides, strict=True))
        self.lengths = dict(zip(keys, lengths.split_with_sizes(strides), strict=True))
        first_bags = torch.tensor([0, *accumulate(strides)], device="cpu")
        self._sizes: list[int] = offsets_of(lengths)[first_bags].diff().tolist()
        for size in self._sizes if is_recording() else ():
            torch._check(size >= 0)
        self.ids = self.by_key(self._all_ids)
        self._inverse = _ask(batch, "inverse_indices_or_none", "inverse_indices")

    def require(self, features: list[str]) -> None:
        if missing := [feature for feature in features if feature not in self.ids]:
            raise ValueError(f"the batch lacks the features {missing}; it has {self._keys}")

    def by_key(self, values: Tensor) -> dict[str, Tensor]:
        """`values` has an element for each id."""
        if values.shape != self._all_ids.shape:
            raise ValueError(
                f"weights and timestamps must be [{len(self._all_ids)}] like the ids, got {[*values.shape]}"
            )
        return dict(zip(self._keys, values.split_with_sizes(self._sizes), strict=True))

    def require_equal_strides(self, features: list[str]) -> None:
        strides = {feature: self.strides[feature] for feature in features}
        if is_recording():
            for stride in strides.values():
                torch._check(stride == strides[features[0]])  # Otherwise the batch needs inverse indices.
        elif len(set(strides.values())) > 1:
            raise ValueError(f"features with different numbers of bags need inverse indices, got {strides}")

    def bag_of_each_example(self, features: list[str]) -> dict[str, Tensor]:
        """Empty if the batch has no inverse indices."""
        if self._inverse is None:
            return {}
        keys, indices = list(self._inverse[0]), self._inverse[1]
        if indices.ndim != 2 or not len(indices) == len(keys) == len(set(keys)):
            raise ValueError(
                f"inverse indices need distinct keys and a row for each, got {[*indices.shape]} for {keys}"
            )
        if indices.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"inverse indices must be int32 or int64, got {indices.dtype}")
        by_key, chosen = dict(zip(keys, indices.unbind(), strict=True)), {}
        for feature in features:
            # TorchRec spells a feature that several tables read as "feature@table".
            own = by_key.get(feature, by_key.get(feature.partition("@")[0]))
            if own is None:
                raise ValueError(f"the inverse indices lack the feature {feature!r}; they have {keys}")
            chosen[feature] = _checked_inverse_indices(own, self.strides[feature], feature)
        return chosen
