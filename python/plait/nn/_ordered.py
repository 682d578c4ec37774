"""Operators that `torch.compile` must not drop, merge or reorder."""

from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

LIBRARY = torch.library.Library("plait", "FRAGMENT")


def ordered_operator(schema: str, run: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    name = LIBRARY.define(schema, tags=(torch.Tag.cudagraph_unsafe,))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.plait, name).default
    torch.library.register_fake(operator, shapes, lib=LIBRARY)
    _register_effectful_op(operator, _EffectType.ORDERED)
    return operator
