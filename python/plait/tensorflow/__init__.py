"""Keras layers over Plait's tables, for the TensorFlow backend."""

from plait.tensorflow._embedding import Embedding
from plait.tensorflow._ranks import distribute

__all__ = ["Embedding", "distribute"]
