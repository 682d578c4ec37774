"""What the collections return, with the methods of TorchRec's types."""

import torch
from torch import Tensor

from plait.nn._features import offsets_of
from plait.ops import jagged_to_padded_dense


class Pooled:
    """As TorchRec's `KeyedTensor`: `[feature]` is [B, dim], and `values()` has all of them side by side."""

    def __init__(self, by_feature: dict[str, Tensor]) -> None:
        self._by_feature = by_feature

    def __getitem__(self, feature: str) -> Tensor:
        return self._by_feature[feature]

    def keys(self) -> list[str]:
        return list(self._by_feature)

    def length_per_key(self) -> list[int]:
        return [rows.shape[1] for rows in self._by_feature.values()]

    def values(self) -> Tensor:
        return torch.cat(list(self._by_feature.values()), dim=1)

    def to_dict(self) -> dict[str, Tensor]:
        return dict(self._by_feature)


class Jagged:
    """As TorchRec's `JaggedTensor`: `values()` has a row for each id, bag after bag."""

    def __init__(self, values: Tensor, lengths: Tensor, weights: Tensor | None) -> None:
        self._values, self._lengths, self._weights = values, lengths, weights

    def values(self) -> Tensor:
        return self._values

    def lengths(self) -> Tensor:
        return self._lengths

    def offsets(self) -> Tensor:
        return offsets_of(self._lengths).to(self._lengths.dtype)

    def weights_or_none(self) -> Tensor | None:
        return self._weights

    def to_dense(self) -> list[Tensor]:
        return list(self._values.split_with_sizes(self._lengths.tolist()))

    def to_padded_dense(self, desired_length: int | None = None, padding_value: float = 0.0) -> Tensor:
        """[B, length, dim]. Bags are cut at `desired_length`, which is by default the longest one's."""
        length = max(self._lengths.tolist(), default=0) if desired_length is None else desired_length
        return jagged_to_padded_dense(self._values, [self.offsets()], [length], padding_value)

    def _select(self, bags: Tensor) -> "Jagged":
        lengths = self._lengths[bags]
        offsets = offsets_of(lengths)
        total: int = offsets[-1].item()  # type: ignore[assignment]
        torch._check(total >= 0)
        shifts = offsets_of(self._lengths)[bags] - offsets[:-1]
        places = torch.arange(total, device=bags.device) + shifts.repeat_interleave(lengths, output_size=total)
        weights = None if self._weights is None else self._weights[places]
        return Jagged(self._values.index_select(0, places), lengths, weights)
