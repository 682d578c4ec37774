"""A trainable mixture of experts."""

import math
from typing import Any, get_args

import torch
from torch import Tensor

from plait import ops
from plait.ops._matmul import GATES, Activation, GatedActivation


def mix_experts(x: Tensor, expert_ids: Tensor, weights: Tensor, w1: Tensor, w2: Tensor, **options: Any) -> Tensor:
    """Each token's weighted sum of its experts' results. `w1`, `w2` and the options are those of `ops.ffn`."""
    routed = ops.moe_permute(x, expert_ids, w1.shape[0])
    # Rows of unrouted pairs come last, are zero and are never read again, so the last expert may as well have them.
    ends = torch.cat([routed.counts[:-1].cumsum(0), routed.counts.new_full((1,), routed.rows.shape[0])])
    return ops.moe_unpermute(ops.ffn(routed.rows, w1, w2, ends=ends, **options), routed.row_of, weights=weights)


class MoE(torch.nn.Module):
    """A softmax router that gives each token `top_k` of `num_experts` feed-forward layers. No token is dropped.

    It maps `[..., hidden]` to the same. The router stays in f32 under autocast. Parameters are laid out as
    `torch.nn.Linear`'s: `router.weight`, `up [E, F or 2F, hidden]` with any gate first, and `down [E, hidden, F]`.
    """

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        num_experts: int,
        *,
        top_k: int = 2,
        activation: Activation | GatedActivation = "swiglu",
        renormalize: bool = True,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not 1 <= top_k <= num_experts:
            raise ValueError(f"top_k must be from 1 to num_experts, {num_experts}; got {top_k}")
        if min(hidden, intermediate) < 1:
            raise ValueError(f"hidden and intermediate must be at least 1, got {hidden} and {intermediate}")
        if activation not in (known := (*get_args(Activation), *GATES)):
            raise ValueError(f"activation must be one of {', '.join(known)}; got {activation!r}")
        self.top_k, self.activation, self.renormalize = top_k, activation, renormalize
        self.router = torch.nn.Linear(hidden, num_experts, bias=False, dtype=dtype)
        outputs = 2 * intermediate if activation in GATES else intermediate
        self.up = torch.nn.Parameter(torch.empty(num_experts, outputs, hidden, dtype=dtype))
        self.down = torch.nn.Parameter(torch.empty(num_experts, hidden, intermediate, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw each expert as `torch.nn.Linear` would be."""
        for weight in (self.up, self.down):
            bound = 1 / math.sqrt(weight.shape[-1])
            torch.nn.init.uniform_(weight, -bound, bound)

    def forward(self, x: Tensor, *, return_loss: bool = False) -> Any:
        """The result, or with `return_loss`, that and the load-balancing loss of Switch Transformer.

        The loss is E times the sum over experts of their share of the pairs times their mean probability: 1 at balance.
        """
        if x.shape[-1:] != (self.router.in_features,):
            raise ValueError(f"MoE: x must be [..., {self.router.in_features}], got shape {[*x.shape]}")
        tokens = x.reshape(-1, x.shape[-1])
        with torch.autocast("cpu", enabled=False):
            probabilities = torch.nn.functional.linear(tokens.float(), self.router.weight.float()).softmax(-1)
        weights, ids = probabilities.topk(self.top_k)
        if self.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        y = mix_experts(tokens, ids, weights, self.up.mT, self.down.mT, activation=self.activation).view(x.shape)
        if not return_loss:
            return y
        count = max(tokens.shape[0], 1)
        return y, len(self.up) * (probabilities.sum(0) / count)[ids].sum() / (count * self.top_k)

    def extra_repr(self) -> str:
        return f"intermediate={self.down.shape[-1]}, top_k={self.top_k}, activation={self.activation}"
