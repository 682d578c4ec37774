"""Experts that are spread over ranks: exchanges with gradients, and keeping DDP away from them."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from plait.comm import Communicator
from plait.parallel import ExpertExchange, Received


class Exchanges(NamedTuple):
    """One for tokens, and one for the routing weights, which gradients need at the experts' end."""

    tokens: ExpertExchange
    weights: ExpertExchange
    max_tokens: int


# Layers of one shape take turns, so they share their windows.
_shared: WeakKeyDictionary[Communicator, dict[object, Exchanges]] = WeakKeyDictionary()


def exchanges_for(comm: Communicator, x: Tensor, num_experts: int, top_k: int) -> Exchanges:
    """With room for the rank that has the most tokens."""
    comm.all_reduce(most := torch.tensor([len(x)], device="cpu"), op="max")
    known, key = _shared.setdefault(comm, {}), (num_experts, top_k, x.shape[1], x.dtype, x.device)
    if key not in known or known[key].max_tokens < most:
        room = 1 << max(int(most) - 1, 0).bit_length()
        tokens, weights = (
            ExpertExchange(
                comm, num_experts=num_experts, hidden=width, top_k=top_k, max_tokens=room, dtype=dtype, device=x.device
            )
            for width, dtype in ((x.shape[1], x.dtype), (top_k, torch.float32))
        )
        known[key] = Exchanges(tokens, weights, room)
    return known[key]


class Trip:
    """One batch's way to the experts and back."""

    def __init__(self, exchanges: Exchanges, x: Tensor, expert_ids: Tensor) -> None:
        self.exchanges, self.expert_ids = exchanges, expert_ids
        self.received: Received = exchanges.tokens.dispatch(x.contiguous(), expert_ids)


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, trip: Trip) -> Tensor:
        ctx.trip = trip
        return trip.received.rows.detach()  # type: ignore[no-any-return]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, drows: Tensor) -> tuple[Tensor, None]:
        return ctx.trip.exchanges.tokens.combine(drows.contiguous(), ctx.trip.received), None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, trip: Trip) -> Tensor:
        ctx.trip = trip
        ctx.save_for_backward(rows, weights)
        return trip.exchanges.tokens.combine(rows.contiguous(), trip.received, weights).detach()  # type: ignore[no-any-return]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        (rows, weights), exchanges, ids = ctx.saved_tensors, ctx.trip.exchanges, ctx.trip.expert_ids
        dy_rows = exchanges.tokens.dispatch(dy.contiguous(), ids).rows.float()
        arrived = exchanges.weights.dispatch(weights.contiguous(), ids)
        k = arrived.origin[:, 2:].to(dy.device, torch.int64)
        dweights = torch.zeros_like(arrived.rows).scatter_(1, k, (dy_rows * rows).sum(1, keepdim=True))
        return (dy_rows * arrived.rows.gather(1, k)).to(rows.dtype), exchanges.weights.combine(dweights, arrived), None


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.factor, None


def ignored_by_ddp(prefix: str) -> list[str]:
    """The names of one layer's experts. DDP spells those of its own module in two ways."""
    return [f"{start}{name}" for start in ([f"{prefix}."] if prefix else ["", "."]) for name in ("up", "down")]
