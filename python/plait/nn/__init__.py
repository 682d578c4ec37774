"""PyTorch modules built on Plait's operators and tables."""

from plait.nn._checkpoint import load, save
from plait.nn._collection import EmbeddingBagCollection
from plait.nn._embedding import Embedding, EmbeddingBag
from plait.nn._hstu import HSTULayer
from plait.nn._moe import MoE, keep_experts_local
from plait.nn._table_optimizer import TableOptimizer

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "HSTULayer",
    "MoE",
    "TableOptimizer",
    "keep_experts_local",
    "load",
    "save",
]
