"""A table as a Keras layer."""

import warnings
from typing import Any
from weakref import WeakSet

import keras
import numpy
import tensorflow as tf

from plait.tables import Table
from plait.tables._arrays import Bags

# The tables that have had a gradient since their last step. One that several layers share must step once.
_DUE: WeakSet[Table] = WeakSet()


class _StepsTable(keras.constraints.Constraint):
    """Keras' optimizers apply a weight's constraint after each update, which is when the table should step."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def _step(self) -> None:
        if self._table in _DUE:
            _DUE.discard(self._table)
            self._table.step()

    def __call__(self, weight: Any) -> Any:
        tf.numpy_function(self._step, [], [])
        return tf.zeros_like(weight)


class Embedding(keras.layers.Layer):
    """A row for each id: the ids' shape plus the table's `dim`. With `training`, it counts ids and makes rows for them.

    The table steps, with its own optimizer, whenever a Keras optimizer updates this layer's one weight, a placeholder.
    """

    def __init__(self, table: Table, **options: Any) -> None:
        if not isinstance(table, Table):
            raise TypeError(f"Embedding takes a plait.tables.Table, got {table!r}")
        super().__init__(autocast=False, **options)
        if "float16" in (self.compute_dtype, keras.config.dtype_policy().compute_dtype):
            raise ValueError("Keras scales a float16 model's loss, which the table cannot undo; use mixed_bfloat16")
        self.table = table
        self.supports_jit = False
        self._placeholder = self.add_weight(
            name="placeholder", shape=(), dtype="float32", initializer="zeros", constraint=_StepsTable(table)
        )
        self.built = True

    def compute_output_spec(self, ids: Any, timestamps: Any = None, training: bool = False) -> Any:
        return keras.KerasTensor((*ids.shape, self.table.dim), "float32")

    def compute_output_shape(self, ids_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*ids_shape, self.table.dim)

    def _forward(self, ids: Any, train: Any, timestamps: Any = None) -> tuple[Any, Any]:
        rows, found = self.table._forward(Bags(ids), train=bool(train), timestamps=timestamps)
        return rows, numpy.zeros(0, bool) if found is None else found

    def _backward(self, ids: Any, grads: Any, found: Any) -> Any:
        self.table._backward(Bags(ids), grads, found if len(found) else None)
        _DUE.add(self.table)
        return numpy.float32(0)

    def call(self, ids: Any, timestamps: Any = None, training: bool = False) -> Any:
        ids = tf.convert_to_tensor(ids)
        if ids.dtype not in (tf.int32, tf.int64):
            raise TypeError(f"ids must be int32 or int64, got {ids.dtype.name}; give the Input a dtype of int64")
        train = self.trainable and (False if training is None else training)
        arguments = [ids, train, *([] if timestamps is None else [timestamps])]

        @tf.custom_gradient
        def look_up(placeholder: Any) -> tuple[Any, Any]:
            rows, found = tf.numpy_function(self._forward, arguments, [tf.float32, tf.bool])
            rows.set_shape(ids.shape.concatenate([self.table.dim]))

            def backward(grads: Any) -> Any:
                zero = tf.numpy_function(self._backward, [ids, tf.convert_to_tensor(grads), found], tf.float32)
                return tf.reshape(zero, ())

            return rows, backward

        placeholder = tf.convert_to_tensor(self._placeholder)
        return look_up(placeholder if self.trainable else tf.stop_gradient(placeholder))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "table": self.table}

    def save_own_variables(self, store: Any) -> None:
        if self.table._fits_in_framework_files:
            store["ids"], store["rows"] = self.table.export()
        else:  # Keras has replaced the file by now, so raising would lose the dense weights too.
            warnings.warn(
                f"the file lacks the rows of {self.table!r}, which has a disk or several ranks; use its save",
                stacklevel=2,
            )

    def load_own_variables(self, store: Any) -> None:
        if "ids" in store and self.table._fits_in_framework_files:
            self.table._replace(store["ids"][...], store["rows"][...])
        else:
            warnings.warn(f"the rows of {self.table!r} were not loaded; use Table.load", stacklevel=2)
