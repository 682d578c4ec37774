"""Matmuls fused with collectives."""

from collections.abc import Callable

from plait import _native
from plait.comm import Communicator
from plait.comm._arrays import Array, is_tensor, threads_for, to_dlpack


def matmul_reduce_scatter(a: Array, b: Array, comm: Communicator, *, bias: Array = None) -> Array:
    """This rank's block of rows of the sum of every rank's `a @ b`, plus `bias`. It has no gradient."""
    return _run(_native.matmul_reduce_scatter, a, b, comm, bias, lambda rows: rows // comm.size)


def all_gather_matmul(a: Array, b: Array, comm: Communicator, *, bias: Array = None) -> Array:
    """Every rank's `a`, one after another, times this rank's `b`, plus `bias`. It has no gradient."""
    return _run(_native.all_gather_matmul, a, b, comm, bias, lambda rows: rows * comm.size)


def _run(
    function: Callable[..., None], a: Array, b: Array, comm: Communicator, bias: Array, out_rows: Callable[[int], int]
) -> Array:
    for name, matrix in (("a", a), ("b", b)):
        if len(shape := getattr(matrix, "shape", ())) != 2:
            raise ValueError(f"{function.__name__}: {name} must be a matrix, got a {type(matrix).__name__} {[*shape]}")
    shape = (out_rows(a.shape[0]), b.shape[1])
    if is_tensor(a):
        out = a.new_empty(shape)
    else:
        import numpy

        out = numpy.empty(shape, a.dtype)
    function(comm._native, {"a": a, "b": b, "out": out, "bias": bias}, to_dlpack, threads_for(a))
    return out
