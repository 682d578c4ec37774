"""Tables behind PyTorch's optimizer interface."""

import warnings
from collections.abc import Callable
from typing import Any, overload

import torch

from plait.nn._handle import handle_of
from plait.nn._table_module import tables_of
from plait.tables import Table


class _Group(dict[str, Any]):
    """Its "lr" is the table's, whether a scheduler, the user or a checkpoint sets that."""

    def __init__(self, table: Table, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.table = table

    def __getitem__(self, key: str) -> Any:
        if key == "lr":
            super().__setitem__(key, self.table.lr)
        elif key == "params" and handle_of(self.table).optimizers:
            handle_of(self.table).is_proxy_shared = True
        return super().__getitem__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            self.table.lr = value
        super().__setitem__(key, value)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def update(self, *others: Any, **values: Any) -> None:
        for key, value in dict(*others, **values).items():
            self[key] = value


class TableOptimizer(torch.optim.Optimizer):
    """Steps each of a model's tables, with the optimizer that the table has. There is a group for each."""

    # GradScaler then calls `step` even after an overflow, whose gradients have to be dropped.
    _step_supports_amp_scaling = True

    def __init__(self, model: torch.nn.Module) -> None:
        self._tables = tables_of(model)
        self._stepped = 0
        if len({table.name for table in self._tables}) < len(self._tables):
            warnings.warn(
                "give the tables different names: first values depend on them, and saving needs them", stacklevel=2
            )
        groups = [
            _Group(table, {"params": [handle_of(table).proxy], "lr": table.lr, "name": table.name})
            for table in self._tables
        ]
        super().__init__(groups, {"lr": self._tables[0].lr})
        for table in self._tables:
            handle_of(table).optimizers.add(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refused, since nothing would step the group."""
        if not isinstance(param_group, _Group):
            raise TypeError(
                "a TableOptimizer steps only the tables that its model had; give parameters to one of torch.optim's"
                " optimizers, and other tables to another TableOptimizer"
            )
        super().add_param_group(param_group)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        with torch.enable_grad():
            loss = closure() if closure else None
        spoiled = next((table for table in self._tables if table._spoiled), None)
        # Only a GradScaler sets this. Clipping may have found an overflow after the scaler looked.
        found_inf = getattr(self, "found_inf", None)
        if found_inf is not None and any(
            handle_of(each).proxy.device.type != found_inf.device.type for each in self._tables
        ):
            warnings.warn(
                "a GradScaler does not wait for its copies from a GPU, so it may scale a table on another kind of"
                " device wrongly; give the tables the scaler's device",
                stacklevel=1,
            )
        if found_inf is not None and (found_inf or spoiled):
            self.zero_grad()
        elif spoiled:
            try:
                spoiled.step()
            finally:
                self.zero_grad()
        else:
            self._step_tables(float(getattr(self, "grad_scale", None) or 1))
        return loss

    def _step_tables(self, loss_scale: float) -> None:
        while self._stepped < len(self._tables):
            table = self._tables[self._stepped]
            handle = handle_of(table)
            try:
                table._step(1 if handle.proxy.grad is None else handle.factor / loss_scale)
            except Exception as error:
                error.add_note(
                    f"That is table {table.name!r}. Another step goes on from it, unless zero_grad comes first."
                )
                raise
            handle.forget_factor()
            self._stepped += 1
        self._stepped = 0

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._stepped = 0
        for table in self._tables:
            table.zero_grad()
            handle_of(table).forget_factor()

    def state_dict(self) -> dict[str, Any]:
        """Only the groups' settings. `plait.nn.save` stores the state of the rows."""
        for table, group in zip(self._tables, self.param_groups, strict=True):
            group["lr"] = table.lr
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for place, (table, group) in enumerate(zip(self._tables, self.param_groups, strict=True)):
            table.lr = group["lr"]
            self.param_groups[place] = _Group(table, group)
