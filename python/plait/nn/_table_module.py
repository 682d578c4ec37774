"""What the modules that hold tables share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch import Tensor

import plait
from plait.nn import _compiled_lookup, _exported_lookup, _lookup
from plait.nn._handle import handle_of
from plait.tables import Table
from plait.tables._arrays import Mode

_DENSE_ONLY = ContextVar("dense_only", default=False)


@contextmanager
def dense_only() -> Iterator[None]:
    """Within it, state dictionaries leave tables out."""
    token = _DENSE_ONLY.set(True)
    try:
        yield
    finally:
        _DENSE_ONLY.reset(token)


class TableModule(torch.nn.Module):
    """It has no parameters: `TableOptimizer` updates its tables."""

    def __init__(self, tables: dict[str, Table]) -> None:
        """Each table's key is its prefix in a state dictionary."""
        super().__init__()
        for table in tables.values():
            if not isinstance(table, Table):
                raise TypeError(f"{type(self).__name__} takes a plait.tables.Table, got {table!r}")
            handle_of(table)  # A compiled graph cannot make it.
        self._tables = tables
        self._learns = True
        self._dtype = torch.float32

    def extra_repr(self) -> str:
        return "\n".join(map(repr, self._tables.values()))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Whether gradients through this module reach its tables."""
        self._learns = requires_grad
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `half` and the like set the type of the results. The rows stay f32."""
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device="cpu")).dtype
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _look_up(
        self,
        table: Table,
        ids: Tensor,
        timestamps: Tensor | int | None,
        *,
        offsets: Tensor | None = None,
        mode: Mode | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        require_tensor(ids)
        if weights is not None and weights.is_floating_point():
            weights = weights.float()
        train = self.training
        proxy = handle_of(table).proxy if self._learns and (train or torch.is_grad_enabled()) else None
        if torch.compiler.is_dynamo_compiling():
            rows = _compiled_lookup.look_up(table, proxy, ids, offsets, mode, weights, timestamps, train)
        elif torch.compiler.is_exporting() or torch._C._is_tracing():
            rows = _exported_lookup.look_up(table, ids, offsets, mode, weights, train)
        else:
            rows = _lookup.look_up(table, proxy, ids, offsets, mode, weights, timestamps, train)
        return rows if self._dtype is torch.float32 else rows.to(self._dtype)

    def _tables_in_state(self, prefix: str) -> dict[str, Table]:
        if _DENSE_ONLY.get():
            return {}
        for table in self._tables.values():
            if not table._fits_in_framework_files:
                raise plait.Error(
                    f"a state_dict cannot hold table {table.name!r}, which has a disk or several ranks;"
                    " use plait.nn.save and plait.nn.load"
                )
        return {prefix + key: table for key, table in self._tables.items()}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, table in self._tables_in_state(prefix).items():
            destination[f"{key}ids"], destination[f"{key}rows"] = map(torch.from_numpy, table.export())

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *more: Any
    ) -> None:
        others = dict(state_dict)
        for key, table in self._tables_in_state(prefix).items():
            ids, rows = others.pop(f"{key}ids", None), others.pop(f"{key}rows", None)
            if ids is None or rows is None:
                missing += [f"{key}ids", f"{key}rows"]
            else:
                table._replace(ids, rows)
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, *more)


def require_tensor(ids: Tensor) -> None:
    if not isinstance(ids, Tensor):
        raise TypeError(f"ids must be a tensor, got {type(ids).__name__}")
    if ids.is_nested or ids.layout is not torch.strided:
        raise TypeError(
            "ids must be a dense tensor, got a nested or sparse one; give its values(), and offsets for bags"
        )


def tables_of(model: torch.nn.Module) -> list[Table]:
    """Each once, in the order of the modules."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    holders = [module for module in model.modules() if isinstance(module, TableModule)]
    if not holders:
        raise ValueError(f"the {type(model).__name__} has no Embedding, EmbeddingBag or collection of plait.nn's")
    return list(dict.fromkeys(table for module in holders for table in module._tables.values()))
