"""A model's tables, dense weights and extras as one checkpoint."""

import json
import os
from collections import OrderedDict
from typing import Any

import torch

from plait import _native
from plait.nn._handle import handle_of
from plait.nn._moe import MoE
from plait.nn._table_module import dense_only, tables_of
from plait.nn._trees import Tensors, flatten, rebuild
from plait.tables._options import integer
from plait.tables._table import Folder


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """So that the weights have the same names with or without DDP."""
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    compiled = getattr(model, "_orig_mod", None)
    return model if compiled is None else _unwrapped(compiled)


def _plain(name: str) -> str:
    """Without what `torch.compile` adds to the names within a module."""
    return name.replace("_orig_mod.", "")


def _dense_state(model: torch.nn.Module) -> dict[str, Any]:
    if any(isinstance(module, MoE) and module.comm for module in model.modules()):
        raise ValueError("a checkpoint holds rank 0's dense weights, but this model's experts differ by rank")
    with dense_only():
        return model.state_dict()


def save(folder: Folder, model: torch.nn.Module, extra: Any = None, *, incremental: bool = False) -> None:
    """Commit the model's tables, its dense weights and `extra` together, atomically. All ranks call it.

    `extra` may nest tensors, arrays, numbers and text, as the `state_dict()` of an optimizer does. Rank 0's is kept.
    """
    tables = tables_of(model)
    tensors: Tensors = {}
    dense = _dense_state(_unwrapped(model))
    note = {
        "model": flatten({_plain(name): dense[name] for name in dense}, tensors, "model"),
        "extra": flatten(extra, tensors, "extra"),
    }
    note["versions"] = getattr(dense, "_metadata", {})
    _native.save_tables(os.fspath(folder), [table._native for table in tables], json.dumps(note), tensors, incremental)


def _note_of(text: str) -> Any:
    """`Table.save` writes none."""
    return json.loads(text) if text else {"model": {"dict": []}, "extra": None, "versions": {}}


def read_extra(folder: Folder) -> Any:
    """What `load` would return, with no model to load into."""
    text, tensors = _native.load_extras(os.fspath(folder))
    return rebuild(_note_of(text)["extra"], tensors)


def _check_fit(saved: dict[str, Any], present: dict[str, Any]) -> None:
    if lacking := sorted(present.keys() - saved.keys()):
        raise _native.CheckpointError(f"load: the checkpoint lacks the weights {lacking}")
    if unknown := sorted(saved.keys() - present.keys()):
        raise _native.CheckpointError(f"load: the checkpoint has weights that the model lacks: {unknown}")
    for name, value in present.items():
        if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
            shape = [*getattr(saved[name], "shape", ())]
            if [*value.shape] != shape:
                raise _native.CheckpointError(f"load: {name} is {[*value.shape]}, but the checkpoint's is {shape}")


def load(folder: Folder, model: torch.nn.Module, *, step: int | None = None, rows_only: bool = False) -> Any:
    """Restore the model in place, as last saved or as saved after `step` steps, and return that save's `extra`.

    With `rows_only`, the tables take no optimizer state, pending gradients or unadmitted ids. Each keeps its own
    optimizer, of any kind, whose state starts afresh. If it raises, the model is as it was.
    """
    tables = tables_of(model)
    model = _unwrapped(model)
    present = _dense_state(model)
    dense: OrderedDict[str, Any] = OrderedDict()
    extra = None

    def take_extras(text: str, tensors: Tensors) -> None:
        nonlocal extra
        note = _note_of(text)
        own_names = {_plain(name): name for name in present}
        dense.update({own_names.get(name, name): value for name, value in rebuild(note["model"], tensors).items()})
        vars(dense)["_metadata"] = note["versions"]
        extra = rebuild(note["extra"], tensors)
        _check_fit(dense, present)

    step = None if step is None else integer("step", step)
    _native.load_tables(os.fspath(folder), [table._native for table in tables], step, take_extras, bool(rows_only))
    for table in tables:
        table._spoiled = None
        handle_of(table).forget_factor()
    with dense_only():
        model.load_state_dict(dense)
    return extra
