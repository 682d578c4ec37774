"""transformers' interface for a layer's experts, which reads their parameters as they are."""

from typing import Any

from torch import Tensor
from transformers.integrations import moe

from plait import ops
from plait.ops._mixture import mix_experts

# By the class of the activation's module.
_ACTIVATIONS = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "QuickGELUActivation": "fast_gelu",
    "ReLU": "relu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
}


def run_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The weighted sum of each token's experts. An id past the last marks an expert on another rank."""
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    w1, w2 = (
        getattr(experts, name) if experts.is_transposed else getattr(experts, name).mT for name in (first, "down_proj")
    )
    b1, b2 = (getattr(experts, f"{name}_bias") if experts.has_bias else None for name in (first, "down_proj"))
    ids = top_k_index.masked_fill(top_k_index == w1.shape[0], -1)
    activation = _ACTIVATIONS.get(type(getattr(experts, "act_fn", None)).__name__)
    default_gate = not experts.has_gate or type(experts)._apply_gate is moe._default_apply_gate
    has_norm = getattr(experts, "has_post_expert_norm", False)

    if activation and default_gate and not has_norm:
        gate = "first" if experts.has_gate else None
        y = mix_experts(hidden_states, ids, top_k_weights, w1, w2, b1=b1, b2=b2, activation=activation, gate=gate)
    else:
        routed = ops.moe_permute(hidden_states, ids, w1.shape[0])
        inner = ops.grouped_matmul(routed.rows, w1, routed.counts, bias=b1)
        inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
        rows = ops.grouped_matmul(inner, w2, routed.counts, bias=b2)
        if has_norm:
            # Rows are in their experts' order, and the spare ones come last.
            rows = experts._apply_post_expert_norm(rows, top_k_index.flatten().sort().values.clamp(max=len(w1) - 1))
        y = ops.moe_unpermute(rows, routed.row_of, weights=top_k_weights)
    return y.to(hidden_states.dtype)
