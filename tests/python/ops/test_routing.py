"""Permuting, unpermuting and Sinkhorn against their definitions."""

import pytest
import torch

from devices import on_both
from ops import definitions
from ops.cases import Dice, assert_follows
from plait import ops


def draw(dice):
    tokens, experts = dice.size(70), dice.randint(1, 9)
    limit = dice.choice([{}, {"max_rows": dice.size(100)}, {"capacity": dice.size(20)}])
    ids = dice.indices(torch.randint(-1, experts, (tokens, dice.randint(1, 4))))
    return {"x": dice.tensor(tokens, dice.size(520)), "expert_ids": ids, "num_experts": experts} | limit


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
@pytest.mark.parametrize("seed", range(18))
def test_sinkhorn_through_a_fixed_number_of_steps(seed):
    dice = Dice(seed)
    arguments = {
        "cost": dice.tensor(dice.size(200, 2), dice.size(40, 2), deviation=2),
        "tol": 0.0,
        "max_iters": dice.randint(1, 6),
    }
    assert_follows(ops.sinkhorn, definitions.sinkhorn, arguments, ["cost"])


def test_sinkhorn_stops_in_balance_or_warns():
    torch.manual_seed(0)
    cost = 3 * torch.randn(5000, 16) + 1000
    balanced = ops.sinkhorn(cost)
    torch.testing.assert_close(balanced.double(), definitions.sinkhorn(cost.double()), rtol=1e-4, atol=0)
    torch.testing.assert_close(balanced.sum(1), torch.full((5000,), 1 / 5000), rtol=1e-3, atol=0)
    with pytest.warns(RuntimeWarning, match="max_iters=2"):
        ops.sinkhorn(cost, max_iters=2)
