"""The sampled softmax loss."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import normalize


class _SampledSoftmax(torch.autograd.Function):
    """Cosines are bounded, so their exponentials need no maximum taken out, which saves passes over them."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, positives: Tensor, negatives: Tensor, hits: tuple[Tensor, Tensor]) -> Tensor:
        weights = (states @ negatives.T).exp_()
        weights[hits] = 0
        right = (states * positives).sum(1, keepdim=True)
        wrong = weights.sum(1, keepdim=True)
        total = wrong + right.exp()
        ctx.save_for_backward(states, positives, negatives, weights, wrong, total)
        return (total.log() - right).sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        states, positives, negatives, weights, wrong, total = ctx.saved_tensors
        share = grad / total
        return (
            share * (weights @ negatives - wrong * positives),
            -share * wrong * states,
            weights.T @ (share * states),
            None,
        )


def sampled_loss(states: Tensor, rows: Tensor, targets: Tensor, negatives: Tensor, temperature: float) -> Tensor:
    """Summed over the states. `rows` are the targets' and then those of the shared negatives, which ascend."""
    places = torch.searchsorted(negatives, targets).clamp(max=len(negatives) - 1)
    [hit] = torch.nonzero(negatives[places] == targets, as_tuple=True)
    directions = normalize(rows).split([len(targets), len(negatives)])
    loss: Tensor = _SampledSoftmax.apply(states / temperature, *directions, (hit, places[hit]))
    return loss
