"""Grouped matmul, the feed-forward layer and quantisation against their definitions."""

import itertools

import pytest
import torch

from devices import on_both
from ops import definitions
from ops.cases import Dice, assert_follows, error
from plait import ops


def present(arguments):
    return [name for name, value in arguments.items() if isinstance(value, torch.Tensor)]


@on_both("seed", range(75), sample=12)
def test_grouped_matmul(seed):
    dice = Dice(seed)
    counts = dice.counts(dice.randint(1, 4), dice.choice([5, 200]))
    grouped, other, outputs = sum(counts) + dice.choice([0, 3]), dice.size(600), dice.size(dice.choice([70, 600]))
    if dice.maybe(0.7):
        arguments = {"x": dice.tensor(grouped, other), "w": dice.tensor(len(counts), other, outputs, deviation=0.1)}
    else:
        arguments = {"x": dice.tensor(other, grouped), "w": dice.tensor(grouped, outputs, deviation=0.1), "split": "k"}
    if dice.maybe():
        arguments["bias"] = dice.tensor(len(counts), outputs)
    arguments |= {"counts": counts, "activation": dice.choice([None, None, *definitions.ACTIVATIONS])}

    def by_ends(counts, **arguments):
        return ops.grouped_matmul(ends=dice.indices([*itertools.accumulate(counts)]), **arguments)

    assert_follows(
        dice.choice([ops.grouped_matmul, by_ends]), definitions.grouped_matmul, arguments, present(arguments)
    )


def in_vectors(dice, *shape, deviation=1.0):
    """A 16-bit tensor whose last two axes may be swapped in memory, and whose lines are aligned and followed by NaN."""
    swapped = dice.maybe()
    *outer, lines, width = (*shape[:-2], shape[-1], shape[-2]) if swapped else shape
    memory = torch.full((*outer, lines, width + 8), torch.nan, dtype=dice.dtype)
    view = memory[..., :width].normal_(std=deviation)
    return view.mT if swapped else view


def dice_of_16_bits(seed):
    return Dice(3 * (seed // 2) + 1 + seed % 2)


@on_both("seed", range(32), sample=8)
def test_grouped_matmul_in_whole_vectors(seed):
    """A GPU takes all such groups in one kernel, whose tiles have 64 or 160 rows, 128 columns and 64 inputs."""
    dice = dice_of_16_bits(seed)
    counts = dice.choice([[70, 0, 1, 17, 0], [0, 161, 33], [2] * 3 + [0] * 600 + [3]])
    grouped, (other, outputs) = sum(counts) + dice.choice([0, 5]), dice.choice([(8, 136), (200, 24), (72, 72)])
    if len(counts) > 100:
        other, outputs = 8, 16
    if seed % 8 < 6:
        arguments = {
            "x": dice.tensor(grouped, other),
            "w": in_vectors(dice, len(counts), other, outputs, deviation=0.1),
        }
    else:
        counts = counts[:5]
        arguments = {"x": in_vectors(dice, other, grouped), "w": in_vectors(dice, grouped, outputs), "split": "k"}
    if dice.maybe() and len(counts) < 100:
        arguments["bias"] = dice.tensor(len(counts), outputs)
    arguments |= {"counts": counts, "activation": dice.choice([None, None, *definitions.ACTIVATIONS])}

    def by_ends(counts, **arguments):
        return ops.grouped_matmul(ends=dice.indices([*itertools.accumulate(counts)]), **arguments)

    function = dice.choice([ops.grouped_matmul, by_ends])
    assert_follows(function, definitions.grouped_matmul, arguments, present(arguments), thread_counts=(2,))


@on_both("seed", range(16), sample=4)
def test_ffn_in_whole_vectors(seed):
    dice = dice_of_16_bits(seed)
    counts, width, inner = dice.choice([[40, 0, 3], [1, 170, 0]]), dice.choice([16, 72]), dice.choice([24, 72])
    gated = seed % 3 > 0
    outputs = inner * (1 + gated)
    arguments = {
        "x": dice.tensor(sum(counts), width),
        "w1": in_vectors(dice, 3, width, outputs, deviation=0.2),
        "w2": in_vectors(dice, 3, inner, width, deviation=0.2),
    }
    if dice.maybe():
        arguments |= {"b1": dice.tensor(3, outputs), "b2": dice.tensor(3, width)}
    arguments |= {
        "counts": counts,
        "activation": dice.choice([*definitions.GATED]) if gated else "gelu_tanh",
        "gate": dice.choice([None, "second"]) if gated else None,
    }
    assert_follows(ops.ffn, definitions.ffn, arguments, present(arguments), thread_counts=(2,))


def test_lists():
    dice = Dice(0)
    xs, ws, biases = (
        [dice.tensor(*shape) for shape in shapes]
        for shapes in ([(3, 5), (0, 2), (40, 33)], [(5, 7), (2, 1), (33, 50)], [(7,), (1,), (50,)])
    )
    found = ops.grouped_matmul(xs, ws, bias=biases, activation="relu")
    torch.testing.assert_close(found, [(x @ w + bias).relu() for x, w, bias in zip(xs, ws, biases, strict=True)])
    x, w = dice.tensor(9, 6), dice.tensor(3, 6, 4)
    assert torch.equal(ops.grouped_matmul(x, [*w], [2, 0, 6]), ops.grouped_matmul(x, w, [2, 0, 6]))
    listed = [ops.quantize(each, "int8", axis=0) for each in w]
    assert torch.equal(
        ops.grouped_matmul(x, listed, [2, 0, 6]), ops.grouped_matmul(x, ops.quantize(w, "int8", axis=1), [2, 0, 6])
    )


@on_both("seed", range(45), sample=12)
def test_ffn(seed):
    dice = Dice(seed)
    width, inner = dice.size(70, 1), dice.size(100, 1)
    activation = dice.choice([*definitions.GATED, *definitions.GATED, *filter(None, definitions.ACTIVATIONS)])
    gated = activation in definitions.GATED
    counts = dice.counts(3, 40) if dice.maybe() else None
    experts, rows = ([3], [sum(counts)]) if counts else ([], dice.choice([[], [50], [2, 3, 7]]))
    arguments = {
        "x": dice.tensor(*rows, width),
        "w1": dice.tensor(*experts, width, inner * (1 + gated), deviation=0.2),
        "w2": dice.tensor(*experts, inner, width, deviation=0.2),
    }
    if dice.maybe():
        arguments |= {"b1": dice.tensor(*experts, inner * (1 + gated)), "b2": dice.tensor(*experts, width)}
    arguments |= {"activation": activation, "counts": counts, "gate": dice.choice([None, "second"]) if gated else None}
    assert_follows(ops.ffn, definitions.ffn, arguments, present(arguments))


def quantised_weights(dice, groups, inputs, outputs):
    """They, and what they stand for by the definition."""
    levels = torch.randint(-8, 8, (groups, inputs, outputs))
    blocks = dice.choice([each for each in (1, 1, 2, 3, inputs) if inputs % each == 0])
    scale = (0.02 + 0.02 * torch.rand(groups, blocks, outputs)).to(dice.choice([dice.dtype, torch.float32]))
    offset = torch.randn(groups, blocks, outputs) * dice.maybe()
    if dice.maybe():
        values = (levels[..., ::2] & 15 | levels[..., 1::2] << 4).to(torch.uint8)
    else:
        values = dice.lay_out((levels := levels * 16 + 5).to(torch.int8))
        scale = scale / 16
    real = (levels.unflatten(1, (blocks, -1)) + offset[:, :, None].double()) * scale[:, :, None].double()
    return ops.Quantized(values, scale.squeeze(1), offset.squeeze(1) if offset.any() else None), real.flatten(1, 2)


@pytest.mark.parametrize("seed", range(36))
def test_weight_only_quantisation(seed):
    dice = Dice(seed)
    counts, width, inner = dice.counts(3, 30), 2 * dice.size(48, 1), 2 * dice.size(48, 1)
    x = dice.tensor(sum(counts), width)
    (w1, real1), (w2, real2) = quantised_weights(dice, 3, width, 2 * inner), quantised_weights(dice, 3, inner, width)
    for found, definition in [
        (ops.grouped_matmul(x, w1, counts), lambda x, w1, _: definitions.grouped_matmul(x, w1, counts)),
        (
            ops.ffn(x, w1, w2, activation="swiglu", counts=counts),
            lambda *all: definitions.ffn(*all, activation="swiglu", counts=counts),
        ),
    ]:
        expected, theirs = (
            definition(*(each.to(dtype) for each in (x, real1, real2))) for dtype in (torch.float64, x.dtype)
        )
        assert found.dtype == x.dtype
        assert error(found, expected) <= 2 * error(theirs, expected) + 1e-6 * expected.norm()


def bytes_of(dice, *shape):
    return dice.lay_out(torch.randint(-128, 128, shape, dtype=torch.int8))


@pytest.mark.parametrize("seed", range(24))
def test_full_int8(seed):
    dice = Dice(seed)
    counts, inputs, outputs = (
        dice.counts(2, dice.choice([4, 40])),
        dice.choice([dice.size(100), 2500]),
        dice.size(70, 1),
    )
    x, w = bytes_of(dice, sum(counts), inputs), bytes_of(dice, 2, inputs, outputs)
    x[:1], w[..., 0] = -127, -127  # sums beyond 2**24, and odd
    bias = torch.randint(-(2**26), 2**26, (2, outputs), dtype=torch.int32)
    sums = definitions.grouped_matmul(x.double(), w.double(), counts, bias=bias.double())
    assert torch.equal(ops.grouped_matmul(x, w, counts, bias=bias), sums.to(torch.int32))

    groups = torch.arange(2).repeat_interleave(torch.tensor(counts))
    scale, token_scale, added = torch.rand(2, outputs) / 2**20, torch.rand(len(x), 1), torch.randn(2, outputs)
    scaled = ops.Quantized(x, token_scale), ops.Quantized(w, scale), counts
    expected = definitions.ACTIVATIONS["silu"](sums * scale[groups] * token_scale)
    torch.testing.assert_close(ops.grouped_matmul(*scaled, bias=bias, activation="silu"), expected.float())
    wide = ops.grouped_matmul(*scaled, bias=added)
    torch.testing.assert_close(wide, ((sums - bias[groups]) * scale[groups] * token_scale + added[groups]).float())
    gain, offset = 10 * torch.rand(2, outputs) + 1, torch.randn(2, 1)
    narrow = ops.grouped_matmul(*scaled, bias=added, quant=ops.StaticQuant(gain, offset))
    assert torch.equal(narrow.values, definitions.q8(wide * gain[groups] + offset[groups]).to(torch.int8))
    torch.testing.assert_close(narrow.dequantize(), (narrow.values - offset[groups]) / gain[groups])


def test_a_full_int8_ffn():
    dice, counts = Dice(0), [7, 0, 30]
    x, w1, w2 = bytes_of(dice, 37, 50), bytes_of(dice, 3, 50, 70), bytes_of(dice, 3, 70, 50)
    b1, b2 = (torch.randint(-999, 999, (3, size), dtype=torch.int32) for size in (70, 50))
    # Powers of two, so that no rounding decides a level.
    deq1, deq2, scale, offset = (
        2.0 ** torch.randint(-14, -11, (3, 70)),
        torch.rand(3, 50),
        2.0 ** torch.randint(3, (3, 70)),
        torch.full((3, 1), -3.25),
    )
    groups = torch.arange(3).repeat_interleave(torch.tensor(counts))
    z = definitions.grouped_matmul(x.double(), w1.double(), counts, bias=b1) * deq1[groups]
    h = definitions.q8(z.relu() * scale[groups] + offset[groups])
    expected = definitions.grouped_matmul(h, w2.double(), counts, bias=b2) * deq2[groups]
    found = ops.ffn(
        x,
        ops.Quantized(w1, deq1),
        ops.Quantized(w2, deq2),
        activation="relu",
        counts=counts,
        b1=b1,
        b2=b2,
        quant=ops.StaticQuant(scale, offset),
    )
    torch.testing.assert_close(found, expected.float())


@on_both("seed", range(6))
def test_grouped_bias_grad(seed):
    dice = Dice(seed)
    counts, width = [5, 0, 70], dice.size(600) if seed % 2 else 40
    dy, boxed = dice.tensor(80, width), dice.tensor(3, 9, width)
    dy[75:] = torch.nan
    expected = torch.stack([part.sum(0) for part in dy[:75].double().split(counts)])
    torch.testing.assert_close(ops.grouped_bias_grad(dy, counts), expected.to(dy.dtype))
    torch.testing.assert_close(ops.grouped_bias_grad(boxed), boxed.double().sum(1).to(dy.dtype))


@pytest.mark.parametrize("seed", range(30))
def test_quantize(seed):
    dice = Dice(seed)
    x, dtype, axis = dice.tensor(6, 12, dice.choice([6, 48, 96])), dice.choice(["int8", "int4"]), dice.randrange(3)
    x[0], block, top = 0, dice.choice([None, 2, 3, x.shape[axis] // 3]), {"int8": 127, "int4": 7}[dtype]
    blocks = x.float().unflatten(axis, (-1, block or x.shape[axis]))
    scale = blocks.abs().amax(axis + 1, keepdim=True) / top
    narrow = ops.quantize(x, dtype, axis=axis, block=block)
    assert (narrow.dtype, narrow.shape) == (dtype, x.shape)
    assert torch.equal(narrow.dequantize(), ((blocks / scale).nan_to_num().round() * scale).flatten(axis, axis + 1))
    given = ops.quantize(x, dtype, scale=0.125, offset=3.0)
    assert torch.equal(given.dequantize(), ((x.float() * 8 - 3).round().clamp(-top - 1, top) + 3) / 8)


@pytest.mark.parametrize("wrap", [float, torch.tensor])
def test_each_listed_weight_keeps_its_own_scale_and_offset(wrap):
    # As many groups as columns, so that a scale for each group could pass for one for each column.
    x, levels = torch.arange(12.0).view(4, 3), torch.arange(12, dtype=torch.int8).view(2, 3, 2)
    w = [ops.Quantized(levels[0], wrap(0.5)), ops.Quantized(levels[1], wrap(2.0), wrap(3.0))]
    assert torch.equal(w[1].dequantize(), (levels[1] + 3.0) * 2)
    expected = torch.cat([x[:1] @ (levels[0] * 0.5), x[1:] @ ((levels[1] + 3.0) * 2)])
    assert torch.equal(ops.grouped_matmul(x, w, [1, 3]), expected)


def test_counts_may_be_an_array_or_one_number():
    dy = torch.ones(6, 2)
    assert ops.grouped_bias_grad(dy, torch.tensor([2, 4]).numpy()).tolist() == [[2, 2], [4, 4]]
    assert ops.grouped_bias_grad(dy, 5).tolist() == [[5, 5]]
