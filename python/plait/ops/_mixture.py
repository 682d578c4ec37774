"""A mixture's experts, from tokens to tokens."""

from torch import Tensor

from plait.ops._matmul import _ffn, activation_arguments
from plait.ops._routing import _moe_permute, _moe_unpermute, moe_permute


def mix_experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    w1: Tensor,
    w2: Tensor,
    *,
    activation: str,
    gate: str | None = None,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    trusted: bool = False,
) -> Tensor:
    """Each token's weighted sum of its experts' results. The parameters and options are those of `ffn`.

    If the ids are `trusted` to be in range, as those from `topk` are, nothing waits for a GPU.
    """
    rows, row_of, counts, _ = (
        _moe_permute({"x": x, "expert_ids": expert_ids, "num_experts": w1.shape[0], "trusted": True})
        if trusted
        else moe_permute(x, expert_ids, w1.shape[0])
    )
    layers = {"w1": w1, "w2": w2, "b1": b1, "b2": b2} | activation_arguments(activation, gate)
    (rows,) = _ffn(layers | {"x": rows, "counts": counts, "trusted": True})
    return _moe_unpermute({"rows": rows, "row_of": row_of, "weights": weights, "trusted": True})[0]
