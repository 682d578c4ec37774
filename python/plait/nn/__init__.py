"""PyTorch modules built on Plait's operators and tables."""

from plait.nn._checkpoint import load, save
from plait.nn._clipping import clip_grad_norm_
from plait.nn._collection import EmbeddingBagCollection, EmbeddingCollection
from plait.nn._embedding import Embedding, EmbeddingBag
from plait.nn._hstu import HSTULayer
from plait.nn._moe import MoE, keep_experts_local
from plait.nn._table_optimizer import TableOptimizer

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "HSTULayer",
    "MoE",
    "TableOptimizer",
    "clip_grad_norm_",
    "keep_experts_local",
    "load",
    "save",
]
