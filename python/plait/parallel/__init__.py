"""Operators that span ranks. They take any array that DLPack can share, and return tensors for tensors."""

from plait.parallel._exchange import ExpertExchange, Pending, QuantizedRows, Received
from plait.parallel._matmul import all_gather_matmul, matmul_reduce_scatter

__all__ = ["ExpertExchange", "Pending", "QuantizedRows", "Received", "all_gather_matmul", "matmul_reduce_scatter"]
