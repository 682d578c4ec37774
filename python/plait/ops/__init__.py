"""Fused operators on PyTorch tensors, with gradients. They run on the CPU, on `torch.get_num_threads()` threads."""

from plait.ops._attention import AttentionOptions, attention, merge_attention, paged_attention
from plait.ops._matmul import ffn, grouped_bias_grad, grouped_matmul
from plait.ops._quantized import Quantized, StaticQuant, quantize
from plait.ops._rope import rope
from plait.ops._routing import Routed, expert_ends, moe_permute, moe_unpermute, sinkhorn

__all__ = [
    "AttentionOptions",
    "Quantized",
    "Routed",
    "StaticQuant",
    "attention",
    "expert_ends",
    "ffn",
    "grouped_bias_grad",
    "grouped_matmul",
    "merge_attention",
    "moe_permute",
    "moe_unpermute",
    "paged_attention",
    "quantize",
    "rope",
    "sinkhorn",
]
