"""RoPE against its definition."""

import pytest
import torch

from devices import on_both
from ops import definitions
from ops.cases import Dice, assert_follows
from plait import ops

MODES = ["half", "quarter", "interleave", "interleave_half", 6]


def definition(x, **others):
    return definitions.rope(x, **others).to(x.dtype)


@on_both("seed", range(75), sample=30)
def test_rope(seed):
    dice = Dice(seed)
    mode = MODES[seed % 5]
    channels = {"quarter": 4, 6: 6}.get(mode, 2) * dice.size(40, 1)
    rows = [dice.size(dice.choice([3, 20])) for _ in range(dice.randint(0, 3))]
    shared = [size if dice.maybe() else 1 for size in rows][dice.randint(0, len(rows)) :]
    arguments = {"x": dice.tensor(*rows, channels + dice.choice([0, 0, 5])), "mode": mode}
    if rows and shared and dice.maybe(0.3):
        arguments["positions"], shared = dice.indices(torch.randint(9, shared)), [9]
    dtype = dice.choice([dice.dtype, torch.float32])
    arguments |= {name: dice.tensor(*shared, channels, dtype=dtype) for name in ("cos", "sin")}
    assert_follows(ops.rope, definition, arguments, ["x", "cos", "sin"])


@on_both("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_heads_of_whole_vectors(mode, dtype):
    """As models have them: aligned, and with the heads' axis before the tokens'."""
    torch.manual_seed(0)
    x = torch.randn(2, 5, 3, 112).to(dtype).transpose(1, 2)
    for rows, table_dtype, extra in [(5, dtype, {}), (4, torch.float32, {"positions": torch.randint(4, (2, 1, 5))})]:
        tables = {name: torch.randn(rows, 96).to(table_dtype) for name in ("cos", "sin")}
        assert_follows(ops.rope, definition, {"x": x, "mode": mode} | tables | extra, ["x", "cos", "sin"])


@on_both("mode", MODES)
@pytest.mark.parametrize("tracked", [False, True])
def test_queries_and_keys_in_place(mode, tracked):
    qkv, cos, sin = torch.randn(5, 7, 80, requires_grad=tracked).clone(), torch.randn(5, 1, 72), torch.randn(5, 1, 72)
    expected = torch.cat([*ops.rope((qkv[:, :4], qkv[:, 4:6]), cos, sin, mode=mode), qkv[:, 6:]], 1)
    version = qkv._version
    ops.rope((qkv[:, :4], qkv[:, 4:6]), cos, sin, mode=mode, inplace=True)
    assert torch.equal(qkv, expected)
    assert qkv._version > version


def test_nothing_is_written_unless_all_is_well():
    q, table = torch.ones(4, 8), torch.ones(8)
    for k, words in [(torch.ones(4, 6), "at most x's 6 channels"), (torch.ones(8).expand(4, 8), "not overlap itself")]:
        with pytest.raises(ValueError, match=words):
            ops.rope((q, k), table, table, inplace=True)
        assert q.eq(1).all()
