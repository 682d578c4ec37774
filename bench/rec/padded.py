"""HSTU in plain PyTorch, on padded batches."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def attend(q: Tensor, k: Tensor, v: Tensor, max_seq_len: int, bias: Tensor | None = None) -> Tensor:
    """Of [B, H, S, D]. Padding comes last, so the causal mask keeps it from real tokens."""
    scores = q @ k.mT
    weights = functional.silu(scores if bias is None else scores + bias)
    return weights.tril() @ v / max_seq_len


def time_buckets(times: Tensor) -> Tensor:
    gaps = (times[:, :, None] - times[:, None]).abs().clamp(min=1)
    return (gaps.double().log() / 0.301).long().clamp(max=128)


def relative_bias(position_bias: Tensor, time_bias: Tensor, buckets: Tensor) -> Tensor:
    places = torch.arange(buckets.shape[1])
    by_place = position_bias.index_select(0, (len(position_bias) // 2 + places - places[:, None]).flatten())
    return (by_place.view(buckets.shape[1:]) + time_bias.index_select(0, buckets.flatten()).view_as(buckets))[:, None]


def run_layer(layer: Any, x: Tensor, buckets: Tensor) -> Tensor:
    """With the weights of an `HSTULayer`."""
    u, *parts = functional.silu(layer.uvqk(functional.layer_norm(x, x.shape[2:], eps=1e-6))).chunk(4, 2)
    v, q, k = (part.unflatten(2, (layer.heads, -1)).transpose(1, 2) for part in parts)
    bias = relative_bias(layer.position_bias, layer.time_bias, buckets)
    attended = attend(q, k, v, layer.max_seq_len, bias).transpose(1, 2).flatten(2)
    update: Tensor = layer.out(layer.dropout(u * functional.layer_norm(attended, attended.shape[2:], eps=1e-6)))
    return x + update
