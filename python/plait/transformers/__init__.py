"""Importing this lets transformers' models take `attn_implementation="plait"` and `experts_implementation="plait"`."""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from plait.transformers._attention import attend, describe_mask
from plait.transformers._experts import run_experts

__all__: list[str] = []

AttentionInterface.register("plait", attend)
AttentionMaskInterface.register("plait", describe_mask)
ExpertsInterface.register("plait", run_experts)
