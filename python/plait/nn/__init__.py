"""PyTorch modules built on Plait's operators."""

from plait.nn._moe import MoE

__all__ = ["MoE"]
