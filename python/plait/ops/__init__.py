"""Fused operators on PyTorch tensors, with gradients.

They run on `torch.get_num_threads()` threads. The forward passes that docs/gpu.md lists also take CUDA tensors.
"""

from plait.ops._attention import AttentionOptions, attention, merge_attention, paged_attention
from plait.ops._hstu import hstu_attention
from plait.ops._jagged import (
    asynchronous_complete_cumsum,
    dense_to_jagged,
    jagged_to_padded_dense,
    permute_2D_sparse_data,
)
from plait.ops._matmul import ffn, grouped_bias_grad, grouped_matmul
from plait.ops._quantized import Quantized, StaticQuant, quantize
from plait.ops._rope import rope
from plait.ops._routing import Routed, expert_ends, moe_permute, moe_unpermute, sinkhorn

__all__ = [
    "AttentionOptions",
    "Quantized",
    "Routed",
    "StaticQuant",
    "asynchronous_complete_cumsum",
    "attention",
    "dense_to_jagged",
    "expert_ends",
    "ffn",
    "grouped_bias_grad",
    "grouped_matmul",
    "hstu_attention",
    "jagged_to_padded_dense",
    "merge_attention",
    "moe_permute",
    "moe_unpermute",
    "paged_attention",
    "permute_2D_sparse_data",
    "quantize",
    "rope",
    "sinkhorn",
]
