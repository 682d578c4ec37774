"""The warning for a table that gathers gradients while the rest of the model trains."""

import functools
import warnings
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from plait.tables import Table

# A table may be stepped less often than the dense weights, so one step of theirs proves nothing.
_STEPS_WITHOUT_OPTIMIZER = 10
_STEPS_WITH_OPTIMIZER = 100
# For loops that update the dense weights by hand.
_PASSES_WITHOUT_OPTIMIZER = 1000


class _DenseSteps:
    """Counts the steps of PyTorch's optimizers. Those between two backward passes are one."""

    def __init__(self) -> None:
        self._count = 0
        self._has_stepped = False
        register_optimizer_step_post_hook(self._note)

    def _note(self, *_: Any) -> None:
        # If this read a counter, a compiled optimizer would be compiled again for each of its values.
        self._has_stepped = True

    def count(self) -> int:
        self._count += self._has_stepped
        self._has_stepped = False
        return self._count


_dense_steps = functools.cache(_DenseSteps)


class UnsteppedWatch:
    """It watches a table from its first gradient until its first step, and warns at most once."""

    def __init__(self) -> None:
        self._is_over = False
        self._table_steps: int | None = None
        self._first_dense_step = self._passes = 0
        self._last_pass = -1

    def before_gradient(self, table: Table, *, has_optimizer: bool) -> None:
        if self._is_over:
            return
        if self._table_steps not in (None, table.steps):
            self._is_over = True
            return
        dense_steps, this_pass = _dense_steps().count(), torch._C._current_graph_task_id()
        if self._table_steps is None or not table._has_gradients:
            self._table_steps, self._first_dense_step, self._passes = table.steps, dense_steps, 0
        self._passes += this_pass != self._last_pass
        self._last_pass = this_pass
        missed = dense_steps - self._first_dense_step
        if missed >= (_STEPS_WITH_OPTIMIZER if has_optimizer else _STEPS_WITHOUT_OPTIMIZER):
            self._warn(table, f"{missed} steps of other optimizers")
        elif self._passes > _PASSES_WITHOUT_OPTIMIZER and not has_optimizer:
            self._warn(table, f"{_PASSES_WITHOUT_OPTIMIZER} backward passes")

    def _warn(self, table: Table, span: str) -> None:
        self._is_over = True
        warnings.warn(
            f"table {table.name!r} is not being trained: its gradients have piled up over {span}, and nothing has"
            " stepped it. Tables are not in model.parameters(). Step a plait.nn.TableOptimizer(model) as well, or"
            " freeze the table with requires_grad_(False) on its own module",
            stacklevel=1,
        )
