"""Permuting, unpermuting, whole mixtures and Sinkhorn against their definitions."""

import copy

import pytest
import torch

from cuda_tensors import cuda_tensors
from devices import Tally, needs_real_gpu, needs_stand_in, on_both
from ops import definitions
from ops.cases import Dice, assert_follows, error
from plait import nn, ops
from plait.ops._mixture import mix_experts


def draw(dice):
    tokens, experts = dice.size(70), dice.randint(1, 9)
    limit = dice.choice([{}, {"max_rows": dice.size(100)}, {"capacity": dice.size(20)}])
    ids = dice.indices(torch.randint(-1, experts, (tokens, dice.randint(1, 4))))
    return {"x": dice.tensor(tokens, dice.size(520)), "expert_ids": ids, "num_experts": experts} | limit


@on_both()
def test_the_order_of_pairs():
    routed = ops.moe_permute(torch.tensor([[0.0], [1.0]]), torch.tensor([[1, 0], [0, 1]]), 2, max_rows=3)
    assert routed.rows.flatten().tolist() == [0, 1, 0]
    assert (routed.row_of.tolist(), routed.ends.tolist(), routed.offered_ends.tolist()) == (
        [[2, 0], [1, -1]],
        [2, 3],
        [2, 4],
    )
    assert ops.expert_ends(torch.tensor([0, 0, 2]), 4).tolist() == [2, 2, 3, 3]


@on_both("seed", range(30), sample=15)
def test_permute(seed):
    arguments = draw(Dice(seed))
    routed, (rows, row_of, counts, offered) = ops.moe_permute(**arguments), definitions.moe_permute(**arguments)
    assert torch.equal(routed.rows, rows)
    assert (routed.row_of.tolist(), routed.counts.tolist(), routed.offered.tolist()) == (
        row_of.tolist(),
        counts,
        offered,
    )
    assert_follows(
        lambda **all: ops.moe_permute(**all).rows, lambda **all: definitions.moe_permute(**all)[0], arguments, ["x"]
    )


@on_both("tokens,experts,limit", [(3, 5, {}), (700, 5, {"capacity": 400}), (300, 140, {"max_rows": 800})])
def test_round_trip_in_whole_vectors(tokens, experts, limit):
    dice = Dice(tokens + experts)
    ids = dice.indices(torch.randint(-1, experts, (tokens, 5)))
    x, weights, bias = (torch.randn(shape).to(dice.dtype) for shape in [(tokens, 16), (tokens, 5), (experts, 16)])
    assert torch.equal(*(each.moe_permute(x, ids, experts, **limit)[1] for each in (ops, definitions)))

    def round_trip(by):
        def run(x, weights, bias):
            rows, row_of, *_ = by.moe_permute(x, ids, experts, **limit)
            return by.moe_unpermute(rows.flatten(0, -2), row_of, weights=weights, bias=bias, expert_ids=ids, skip1=x)

        return run

    arguments = {"x": x, "weights": weights, "bias": bias}
    assert_follows(round_trip(ops), round_trip(definitions), arguments, [*arguments], thread_counts=())


@on_both()
def test_expert_ends():
    ids = torch.randint(2, 300, (1000,), generator=torch.Generator().manual_seed(0)).sort().values
    assert torch.equal(ops.expert_ends(ids.int(), 310), ids.bincount(minlength=310).cumsum(0))
    assert ops.expert_ends(ids[:0], 2).tolist() == [0, 0]
    with pytest.raises(ValueError, match="sorted_ids must not decrease"):
        ops.expert_ends(ids.flip(0), 310)


def draw_mixture(seed):
    """Tokens with some unrouted pairs, and experts laid out as `torch.nn.Linear` has them."""
    dtype = Dice(seed).dtype
    shapes = {"x": (20, 24), "weights": (20, 2), "w1": (4, 32, 24), "w2": (4, 24, 16)}
    arguments = {name: (torch.randn(shape) / 3).to(dtype) for name, shape in shapes.items()}
    return arguments | {"w1": arguments["w1"].mT, "w2": arguments["w2"].mT, "expert_ids": torch.randint(-1, 4, (20, 2))}


def mixture_by_definition(x, expert_ids, weights, w1, w2):
    shares = [(weights * (expert_ids == e)).sum(1, keepdim=True) for e in range(len(w1))]
    return sum(share * definitions.ffn(x, w1[e], w2[e], activation="swiglu") for e, share in enumerate(shares))


@on_both("seed", range(3))
def test_a_mixture_with_unrouted_pairs(seed):
    def mixture(**arguments):
        return mix_experts(**arguments, activation="swiglu", trusted=True)

    assert_follows(mixture, mixture_by_definition, draw_mixture(seed), ["x", "weights", "w1", "w2"], thread_counts=())


@needs_stand_in
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_cuda_layer_trains_with_no_wait_for_the_gpu(device):
    layer, tally = nn.MoE(16, 8, 4, dtype=torch.bfloat16), Tally.live()
    tally.bytes_to_host = 0
    layer(torch.randn(9, 16, dtype=torch.bfloat16, requires_grad=True)).sum().backward()
    assert tally.bytes_to_host == 0
    assert layer.up.grad.any()


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=needs_real_gpu)])
@cuda_tensors()
def test_cuda_layer_has_the_cpus_gradients(dtype):
    torch.manual_seed(0)
    on_cpu, x = nn.MoE(256, 192, 8, dtype=dtype), torch.randn(2, 300, 256).to(dtype)

    def results(layer, x):
        y, loss = layer(x.requires_grad_(), return_loss=True)
        return [y, *torch.autograd.grad(y.float().square().sum() + loss, [x, *layer.parameters()])]

    for found, expected in zip(results(copy.deepcopy(on_cpu).cuda(), x.cuda()), results(on_cpu, x), strict=True):
        assert error(found.cpu(), expected) <= (1e-5 if dtype == torch.float32 else 2**-7) * expected.float().norm()


@on_both("mode", ["no_grad", "inference_mode"])
def test_results_of_permute_are_checked_again_once_they_change(mode):
    x, ids = torch.ones(3, 8), torch.tensor([[0], [1], [1]])
    with getattr(torch, mode)():
        rows, row_of, counts, _ = ops.moe_permute(x, ids, 2)
        with pytest.raises(ValueError, match="row_of must be from -1 to 1, got 2"):
            ops.moe_unpermute(rows[:2], row_of)
        with pytest.raises(ValueError, match="row_of must be from -1 to 2, got 3"):
            ops.moe_unpermute(rows, row_of.add_(1))
        counts.numpy()[:] *= 2  # As a collective would, unseen by PyTorch.
        with pytest.raises(ValueError, match="counts must be from 0 to 3, got 4"):
            ops.grouped_matmul(rows, torch.ones(2, 8, 8), counts)


@needs_stand_in
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_cuda_unpermute_does_not_wait_to_check_what_permute_made(device):
    x, tally = torch.arange(24.0).view(3, 8), Tally.live()
    routed = ops.moe_permute(x, torch.tensor([[1], [0], [1]]), 2)
    tally.bytes_to_host = 0
    assert torch.equal(ops.moe_unpermute(routed.rows, routed.row_of), x)
    assert tally.bytes_to_host == 0


@pytest.mark.parametrize("seed", range(18))
def test_quantised_rows(seed):
    dice = Dice(seed)
    arguments = draw(dice)
    x = arguments["x"] = dice.tensor(len(arguments["x"]), dice.size(100, 1))
    x[:1] = 0
    rows, row_of, *_ = definitions.moe_permute(**arguments | {"x": x.float()})
    flat, kept = rows.flatten(0, -2), row_of >= 0
    used = torch.zeros(len(flat), 1).index_fill(0, row_of[kept], 1)
    static = ops.moe_permute(**arguments, quant=ops.StaticQuant(70.0, 1.5)).rows
    assert torch.equal(static.values.flatten(0, -2).float(), definitions.q8(flat * 70 + 1.5) * used)

    smooth = dice.choice([None, torch.rand(1, x.shape[1]), torch.rand(arguments["num_experts"], x.shape[1])])
    flat = flat.clone()
    if smooth is not None:
        flat[row_of[kept]] *= smooth.expand(arguments["num_experts"], -1)[arguments["expert_ids"][kept]]
    scale = flat.abs().amax(1, keepdim=True) / 127
    dynamic = ops.moe_permute(**arguments, quant="dynamic", smooth=smooth).rows
    assert torch.equal(dynamic.scale.flatten(0, -2), scale)
    assert torch.equal(dynamic.values.flatten(0, -2).float(), definitions.q8((flat / scale).nan_to_num()))


@on_both("seed", range(36), sample=15)
def test_unpermute(seed):
    dice = Dice(seed)
    tokens, pairs, rows, width = dice.size(70), dice.randint(1, 4), dice.size(100), dice.size(520)
    arguments = {"rows": dice.tensor(rows, width)}
    optional = {
        "weights": dice.tensor(tokens, pairs, dtype=dice.choice([None, torch.float32])),
        "bias": dice.tensor(5, width),
        "skip1": dice.tensor(tokens, width),
        "skip2": dice.tensor(tokens, width),
    }
    arguments |= {name: value for name, value in optional.items() if dice.maybe()}
    indices = {
        name: dice.indices(torch.randint(-1, most, (tokens, pairs)))
        for name, most in (("row_of", rows), ("expert_ids", 5))
    }
    arguments["rows"][~torch.isin(torch.arange(rows), indices["row_of"].contiguous())] = torch.nan
    assert_follows(ops.moe_unpermute, definitions.moe_unpermute, arguments | indices, [*arguments])


@pytest.mark.filterwarnings("ignore:sinkhorn did not converge")
@on_both("seed", range(18), sample=4)
def test_sinkhorn_through_a_fixed_number_of_steps(seed):
    dice = Dice(seed)
    arguments = {
        "cost": dice.tensor(dice.size(200, 2), dice.size(40, 2), deviation=2),
        "tol": 0.0,
        "max_iters": dice.randint(1, 6),
    }
    assert_follows(ops.sinkhorn, definitions.sinkhorn, arguments, ["cost"])


@pytest.mark.filterwarnings("error")
@on_both()
def test_sinkhorn_stops_in_balance_or_warns():
    torch.manual_seed(0)
    cost = 3 * torch.randn(5000, 16) + 1000
    balanced = ops.sinkhorn(cost)
    torch.testing.assert_close(balanced.double(), definitions.sinkhorn(cost.double()), rtol=1e-4, atol=0)
    torch.testing.assert_close(balanced.sum(1), torch.full((5000,), 1 / 5000), rtol=1e-3, atol=0)
    with pytest.warns(RuntimeWarning, match="max_iters=2"):
        ops.sinkhorn(cost, max_iters=2)
