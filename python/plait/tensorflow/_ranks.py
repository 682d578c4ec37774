"""Data-parallel training of a Keras model's dense weights."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy
import tensorflow as tf

from plait.comm import Communicator


def distribute(model: keras.Model, comm: Communicator, *, optimizer: keras.Optimizer | None = None) -> None:
    """Give every rank rank 0's weights, and make the optimizer average its gradients over the ranks.

    The model must be built. The optimizer is by default the one that it was compiled with.
    """
    optimizer = optimizer or getattr(model, "optimizer", None)
    if optimizer is None or not model.built:
        raise ValueError("distribute needs a built model, and its optimizer: call it after compile")
    for weight in model.weights:
        values = numpy.array(weight)
        comm.broadcast(values.reshape(-1).view("uint8"))
        weight.assign(values)

    def average(values: Any) -> Any:
        total = values.copy()
        comm.all_reduce(total)
        return total / numpy.float32(comm.size)

    def apply(gradients: Sequence[Any], trainable_variables: Any = None) -> Any:
        gradients = [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in gradients]
        given = [gradient for gradient in gradients if gradient is not None]
        joined = tf.concat([tf.reshape(tf.cast(gradient, tf.float32), [-1]) for gradient in given], 0)
        sizes = tf.stack([tf.size(gradient) for gradient in given])
        means = iter(tf.split(tf.numpy_function(average, [joined], tf.float32), sizes, num=len(given)))
        averaged = [None if g is None else tf.cast(tf.reshape(next(means), tf.shape(g)), g.dtype) for g in gradients]
        return apply_here(averaged, trainable_variables)

    apply_here, optimizer.apply = optimizer.apply, apply
