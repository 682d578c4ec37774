"""A mixture of experts at 512 tokens, beside PyTorch's grouped matmul with its own permutes."""

from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import Tensor

from bench.gpu.timing import seconds_in_turns
from bench.markdown import figure, row, table, verdict
from plait import nn, ops

TOKENS = 512
TARGET = 1.5
# The hidden and inner widths, the experts, and how many a token has.
SHAPES = {"Qwen3-30B-A3B": (2048, 768, 128, 8), "Mixtral 8x7B": (4096, 14336, 8, 2)}


def make_layer(hidden: int, inner: int, experts: int, top_k: int) -> nn.MoE:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return nn.MoE(hidden, inner, experts, top_k=top_k, dtype=torch.bfloat16)


def route(layer: nn.MoE, x: Tensor) -> tuple[Tensor, Tensor]:
    """The ids and weights that the layer's own router gives."""
    weights, ids = torch.nn.functional.linear(x.float(), layer.router.weight.float()).softmax(-1).topk(layer.top_k)
    return ids, weights / weights.sum(-1, keepdim=True)


def pytorchs_experts(layer: nn.MoE, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """It never waits for the GPU."""
    experts = len(layer.up)
    sorted_ids, pairs = ids.flatten().int().sort()
    ends = torch.histc(sorted_ids, experts, 0, experts - 1).cumsum(0, dtype=torch.int32)
    gate, up = torch._grouped_mm(x.index_select(0, pairs // layer.top_k), layer.up.mT, ends).chunk(2, -1)
    rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, layer.down.mT, ends)
    row_of = torch.empty_like(pairs).scatter_(0, pairs, torch.arange(len(pairs), device=x.device))
    return torch.bmm(weights.to(x.dtype)[:, None], rows.index_select(0, row_of).view(*ids.shape, -1))[:, 0]


def plaits_experts(layer: nn.MoE, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    routed = ops.moe_permute(x, ids, len(layer.up))
    rows = ops.ffn(routed.rows, layer.up.mT, layer.down.mT, activation="swiglu", counts=routed.counts)
    return ops.moe_unpermute(rows, routed.row_of, weights=weights)


def races(layer: nn.MoE) -> dict[str, list[Callable[[], Tensor]]]:
    """PyTorch's side and Plait's, for each way to call it."""
    x = torch.randn(TOKENS, layer.up.shape[-1], dtype=torch.bfloat16, device="cuda")
    routes = route(layer, x)
    return {
        "`nn.MoE`, with the router": [lambda: pytorchs_experts(layer, x, *route(layer, x)), lambda: layer(x)],
        "three operators": [partial(side, layer, x, *routes) for side in (pytorchs_experts, plaits_experts)],
    }


def main(repeats: int) -> None:
    print("\n" + table([f"Experts, {TOKENS} tokens", "PyTorch, µs", "Plait, µs", "Weights, GB/s", "Plait's ratio"], []))
    with torch.no_grad():
        for name, shape in SHAPES.items():
            layer = make_layer(*shape)
            for way, sides in races(layer).items():
                expected, found = (side().float() for side in sides)
                if not (found - expected).norm() < 0.02 * expected.norm():
                    raise AssertionError(f"{name}, {way}: Plait's answer differs from PyTorch's")
                theirs, ours = seconds_in_turns(sides, repeats)
                ratio, rate = median(theirs) / median(ours), (layer.up.nbytes + layer.down.nbytes) / median(ours)
                times = [figure([1e6 * each for each in seconds]) for seconds in (theirs, ours)]
                outcome = f"{ratio:.2f}x; {verdict(f'{TARGET}x', ratio >= TARGET)}"
                print(row([f"{name}, {way}", *times, f"{rate / 1e9:,.0f}", outcome]), flush=True)
