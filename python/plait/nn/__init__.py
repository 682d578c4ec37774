"""PyTorch modules built on Plait's operators."""

from plait.nn._moe import MoE, keep_experts_local

__all__ = ["MoE", "keep_experts_local"]
