"""What PyTorch holds of a table, which is neither a tensor nor a parameter."""

import itertools
import math
import warnings
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from plait.nn._unstepped import UnsteppedWatch
from plait.tables import Table
from plait.tables._arrays import Bags

_KEYS = itertools.count()
_TABLES: WeakValueDictionary[int, Table] = WeakValueDictionary()


class Handle:
    """`proxy` is the scalar that stands for the rows in autograd and in `TableOptimizer`.

    Its `grad` is the factor for the table's gradients: 1 after a backward pass, or NaN if they were not finite. So
    `GradScaler`, which checks and unscales an optimizer's `grad`s, does the same for the table, and so does clipping.
    It is on the table's device, since a scaler does not wait for what it copies from a GPU to the CPU.

    `key` names the table in a compiled graph. As a tensor it is an input, so one graph serves many tables.
    """

    def __init__(self, table: Table) -> None:
        _TABLES[key := next(_KEYS)] = table
        device = table.device if table.device != "cpu" and torch.cuda.is_available() else "cpu"
        with torch.inference_mode(False), torch.enable_grad():
            self.key = torch.tensor(key, device="cpu")
            self.proxy = torch.zeros((), dtype=torch.float32, device=device, requires_grad=True)
            self._node = torch.autograd.graph.get_gradient_edge(self.proxy).node
        self.optimizers: WeakSet[torch.optim.Optimizer] = WeakSet()
        # Whether others, such as a scaler, have been given the proxy, and so may change its `grad`.
        self.is_proxy_shared = False
        self._last_factor = 1.0
        self._watch = UnsteppedWatch()
        self._clipped_in_step: int | None = None

    @property
    def factor(self) -> float:
        """Reading it from a GPU waits for the stream."""
        if self.proxy.grad is None:
            return 1
        return self.proxy.grad.item() if self.is_proxy_shared or self.proxy.is_cpu else self._last_factor

    def _set_factor(self, factor: float) -> None:
        self.proxy.grad, self._last_factor = self.proxy.new_full((), factor), factor

    def forget_factor(self) -> None:
        self.proxy.grad = self._clipped_in_step = None

    def clip(self, table: Table, coefficient: float) -> None:
        if coefficient == 0:
            table.zero_grad()
            self.forget_factor()
        else:
            self._set_factor(self.factor * coefficient)
            self._clipped_in_step = table.steps

    def is_wanted(self) -> bool:
        """Whether this backward pass is for the table too, and not just for other `inputs`."""
        return torch._C._current_graph_task_id() == -1 or torch._C._will_engine_execute_node(self._node)

    def accumulate(self, table: Table, bags: Bags, grad: Tensor, found: Tensor | None) -> None:
        if self._clipped_in_step is not None and self._clipped_in_step != table.steps:
            self.forget_factor()
            warnings.warn(
                f"table {table.name!r} took its last step unclipped: only TableOptimizer.step applies clipping",
                stacklevel=1,
            )
        # The step multiplies the whole sum by the factor, but a gradient that comes after clipping is not clipped.
        factor = 1 if self._clipped_in_step is None else self.factor
        self._watch.before_gradient(table, has_optimizer=bool(self.optimizers))
        table._backward(bags, grad if factor == 1 else grad / factor, found)
        self._set_factor(math.nan if table._spoiled else factor)


def handle_of(table: Table) -> Handle:
    """It is an attribute of the table, where `torch.compile` finds it without tying the graph to that table."""
    if not hasattr(table, "_torch_handle"):
        vars(table)["_torch_handle"] = Handle(table)
    return table._torch_handle  # type: ignore[attr-defined, no-any-return]


def table_of(key: Tensor) -> Table:
    if (table := _TABLES.get(int(key))) is None:
        raise ReferenceError("a compiled graph has outlived its table; keep the model until the backward pass is done")
    return table
