"""HSTU's layer (Zhai and others, 2024), on jagged sequences."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from plait import ops

TIME_BUCKETS = 129
EPSILON = 1e-6


class HSTULayer(torch.nn.Module):
    """`x + W2(dropout(u * norm(attention(q, k, v))))`, where u, v, q and k are the parts of `silu(W1(norm(x)))`.

    It maps `[tokens, dim]` to the same. Attention is causal, with a learned bias by distance and, given `timestamps`,
    by time, which the heads share.
    """

    def __init__(
        self,
        dim: int,
        *,
        max_seq_len: int,
        heads: int = 1,
        head_dim: int | None = None,
        value_dim: int | None = None,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        head_dim = dim // max(heads, 1) if head_dim is None else head_dim
        value_dim = head_dim if value_dim is None else value_dim
        sizes = {"dim": dim, "max_seq_len": max_seq_len, "heads": heads, "head_dim": head_dim, "value_dim": value_dim}
        if min(sizes.values()) < 1:
            raise ValueError(f"HSTULayer: sizes must be at least 1, got {sizes}")
        self.max_seq_len, self.heads = max_seq_len, heads
        self._widths = [heads * width for width in (value_dim, value_dim, head_dim, head_dim)]
        self.uvqk = torch.nn.Linear(dim, sum(self._widths), bias=False)
        self.dropout = torch.nn.Dropout(dropout)
        self.out = torch.nn.Linear(heads * value_dim, dim)
        self.position_bias = torch.nn.Parameter(torch.empty(2 * max_seq_len - 1))
        self.time_bias = torch.nn.Parameter(torch.empty(TIME_BUCKETS))
        for weight in (self.uvqk.weight, self.position_bias, self.time_bias):
            torch.nn.init.normal_(weight, std=0.02)
        torch.nn.init.xavier_uniform_(self.out.weight)

    def forward(
        self,
        x: Tensor,
        cu_seqlens: Tensor,
        timestamps: Tensor | None = None,
        *,
        query_times: Tensor | None = None,
        **masks: Any,
    ) -> Tensor:
        """`timestamps` are int64 seconds. As in the paper, a token's query has the next token's time, and the last one
        its own, unless `query_times` are given. `masks` are `num_context`, `num_targets` and `target_group_size`; with
        targets, each query has its own time, which keeps them apart.
        """
        u, v, q, k = self._project(x)
        cu_seqlens = torch.as_tensor(cu_seqlens)
        if timestamps is not None and timestamps.shape != x.shape[:1]:
            raise ValueError(f"HSTULayer: timestamps must be [{len(x)}], got shape {[*timestamps.shape]}")
        if query_times is None and masks.get("num_targets") is not None:
            query_times = timestamps
        elif query_times is None and timestamps is not None:
            is_last = torch.isin(torch.arange(1, len(x) + 1, device=x.device), cu_seqlens.to(x.device))
            query_times = torch.where(is_last, timestamps, timestamps.roll(-1))
        return self._attend(x, u, q, k, v, cu_seqlens_q=cu_seqlens, q_times=query_times, k_times=timestamps, **masks)

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if x.ndim != 2 or x.shape[1] != self.uvqk.in_features:
            raise ValueError(f"HSTULayer: x must be [tokens, {self.uvqk.in_features}], got shape {[*x.shape]}")
        u, *parts = functional.silu(self.uvqk(_normalized(x))).split(self._widths, 1)
        v, q, k = (part.unflatten(1, (self.heads, -1)) for part in parts)
        return u, v, q, k

    def _attend(self, x: Tensor, u: Tensor, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        time_bias = None if options["k_times"] is None else self.time_bias
        attended = ops.hstu_attention(
            q, k, v, max_seq_len=self.max_seq_len, position_bias=self.position_bias, time_bias=time_bias, **options
        )
        update: Tensor = self.out(self.dropout(u * _normalized(attended.flatten(1))))
        return x + update


def _normalized(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], eps=EPSILON)
