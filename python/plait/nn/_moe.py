"""A trainable mixture of experts."""

import math
from typing import Any, TypeVar, get_args

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from plait import ops
from plait.comm import Communicator
from plait.nn import _spread
from plait.ops._matmul import GATES, Activation, GatedActivation
from plait.ops._mixture import mix_experts

_Module = TypeVar("_Module", bound=torch.nn.Module)


class MoE(torch.nn.Module):
    """A softmax router that gives each token `top_k` of `num_experts` feed-forward layers. No token is dropped.

    It maps `[..., hidden]` to the same. The router stays in f32 under autocast. Parameters are laid out as
    `torch.nn.Linear`'s: `router.weight`, `up [E, F or 2F, hidden]` with any gate first, and `down [E, hidden, F]`.

    With `comm`, `up` and `down` have only this rank's share of the experts, and all ranks call the layer together.
    Before wrapping a model that contains it in DDP, call `keep_experts_local`.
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
        comm: Communicator | None = None,
    ) -> None:
        super().__init__()
        if not 1 <= top_k <= num_experts:
            raise ValueError(f"top_k must be from 1 to num_experts, {num_experts}; got {top_k}")
        if min(hidden, intermediate) < 1:
            raise ValueError(f"hidden and intermediate must be at least 1, got {hidden} and {intermediate}")
        if activation not in (known := (*get_args(Activation), *GATES)):
            raise ValueError(f"activation must be one of {', '.join(known)}; got {activation!r}")
        ranks = comm.size if comm else 1
        if num_experts % ranks:
            raise ValueError(f"the {ranks} ranks must divide num_experts, got {num_experts}")
        self.comm = comm if ranks > 1 else None
        self._in_ddp = False
        if self.comm:
            self._ddp_params_and_buffers_to_ignore = _spread.ignored_by_ddp("")
        self.top_k, self.activation, self.renormalize = top_k, activation, renormalize
        self.router = torch.nn.Linear(hidden, num_experts, bias=False, dtype=dtype)
        outputs = 2 * intermediate if activation in GATES else intermediate
        self.up = torch.nn.Parameter(torch.empty(num_experts // ranks, outputs, hidden, dtype=dtype))
        self.down = torch.nn.Parameter(torch.empty(num_experts // ranks, hidden, intermediate, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw each expert as `torch.nn.Linear` would be. With one seed, ranks get their shares of the same experts."""
        own, ranks = (self.comm.rank, self.comm.size) if self.comm else (0, 1)
        for weight in (self.up, self.down):
            bound = 1 / math.sqrt(weight.shape[-1])
            for rank in range(ranks):
                torch.nn.init.uniform_(weight if rank == own else torch.empty_like(weight), -bound, bound)

    def forward(self, x: Tensor, *, return_loss: bool = False) -> Any:
        """The result, or with `return_loss`, that and the load-balancing loss of Switch Transformer.

        The loss is E times the sum over experts of their share of the pairs times their mean probability: 1 at balance.
        """
        if x.shape[-1:] != (self.router.in_features,):
            raise ValueError(f"MoE: x must be [..., {self.router.in_features}], got shape {[*x.shape]}")
        tokens = x.reshape(-1, x.shape[-1])
        with torch.autocast(x.device.type, enabled=False):
            probabilities = torch.nn.functional.linear(tokens.float(), self.router.weight.float()).softmax(-1)
        weights, ids = probabilities.topk(self.top_k)
        if self.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        if self.comm:
            y = self._mix_across_ranks(self.comm, tokens, ids, weights).view(x.shape)
        else:
            up, down = self.up.mT, self.down.mT
            y = mix_experts(tokens, ids, weights, up, down, activation=self.activation, trusted=True).view(x.shape)
        if not return_loss:
            return y
        count = max(tokens.shape[0], 1)
        return y, self.router.out_features * (probabilities.sum(0) / count)[ids].sum() / (count * self.top_k)

    def _mix_across_ranks(self, comm: Communicator, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if (ddp := DistributedDataParallel._get_active_ddp_module()) is not None:
            if any(parameter is self.up for parameter in ddp._module_parameters):
                raise ValueError("MoE: DDP has overwritten this rank's experts; call plait.nn.keep_experts_local first")
            if ddp.process_group.size() != comm.size:
                raise ValueError(f"MoE: comm must have DDP's {ddp.process_group.size()} ranks, got {comm.size}")
            self._in_ddp = True
        up, down = self.up.mT, self.down.mT
        if self._in_ddp:  # An expert's gradient has every rank's loss in it, and DDP's are their mean.
            up, down = (_spread.ScaleGradient.apply(each, 1 / comm.size) for each in (up, down))
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        if torch.is_grad_enabled() and not x.requires_grad:  # Other ranks may need this one for their gradients.
            x = x.detach().requires_grad_()
        trip = _spread.Trip(_spread.exchanges_for(comm, x, self.router.out_features, self.top_k), x, ids)
        rows = _spread.Dispatch.apply(x, trip)
        rows = ops.ffn(rows, up, down, counts=trip.received.counts, activation=self.activation)
        return _spread.Combine.apply(rows, weights, trip)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        return f"intermediate={self.down.shape[-1]}, top_k={self.top_k}, activation={self.activation}"


def keep_experts_local(model: _Module) -> _Module:
    """Tell DDP to leave alone the experts of `model` that are spread over ranks. It returns `model`."""
    ignored = list(getattr(model, "_ddp_params_and_buffers_to_ignore", []))
    for prefix, module in model.named_modules():
        if isinstance(module, MoE) and module.comm:
            ignored += _spread.ignored_by_ddp(prefix)
            module._in_ddp = True
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    return model
