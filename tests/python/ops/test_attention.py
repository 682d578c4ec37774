"""Attention against its definition."""

import itertools
import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import plait
from devices import EVERYTHING, REAL_GPU, on_both
from ops import definitions
from ops.cases import DTYPES, Dice, assert_follows, error, run
from plait import ops


def draw_options(dice, batch, heads, queries, keys):
    def over_scores():
        return [size if dice.maybe(0.7) else 1 for size in (batch, heads, queries, keys)][dice.randrange(3) :]

    def each(least, most):
        return [dice.randint(least, most) for _ in range(batch)]

    def bound():
        return dice.choice([None, dice.randint(-5, 40), dice.randint(0, 300)])

    choices = [
        lambda: {"causal": True},
        lambda: {"causal": True, "align": "top_left"},
        lambda: {"window": (bound(), bound())},
        lambda: {"diag": each(-30, 60), "causal": True},
        lambda: {"prefix_lens": each(0, 70), "causal": True},
        lambda: {"scale": dice.choice([0.05, 0.2, -0.1, 0.0])},
        lambda: {"mask": dice.lay_out(torch.rand(over_scores()) < dice.choice([0.003, 0.5, 0.9]))},
        lambda: {"bias": dice.tensor(*over_scores()), "bias_scaled": dice.maybe()},
        lambda: {
            "alibi_slopes": torch.rand(dice.choice([(heads,), (batch, heads)])) / 8,
            "alibi": dice.choice(["linear", "sqrt"]),
        },
        lambda: {"alibi_slopes": torch.rand(heads) / 8, "q_start": each(0, 50), "kv_start": each(0, 50)},
        lambda: {"dropout_mask": torch.rand(over_scores()) < 0.75, "dropout_p": 0.25},
        lambda: {"return_lse": True},
        lambda: {"softcap": dice.choice([0.3, 2.0, 50.0])},
        lambda: {"sinks": dice.tensor(heads, deviation=3)},
    ]
    return {name: value for choice in choices if dice.maybe(0.25) for name, value in choice().items()}


def draw_sizes(dice):
    kv_heads, width = dice.randint(1, 2), dice.size(70, 1)
    return (
        dice.randint(1, 3),
        kv_heads * dice.choice([1, 1, 2, 3]),
        kv_heads,
        width,
        dice.choice([width, dice.size(70, 1)]),
    )


def differentiated(arguments):
    return [name for name in ("q", "k", "v", "bias", "sinks") if name in arguments]


@on_both("seed", range(90), sample=15)
def test_padded(seed):
    dice = Dice(seed)
    batch, heads, kv_heads, width, value_width = draw_sizes(dice)
    queries, keys = dice.size(dice.choice([4, 300])), dice.size(600)
    arguments = draw_options(dice, batch, heads, queries, keys)
    arguments |= {
        "q": dice.tensor(batch, queries, heads, width),
        "k": dice.tensor(batch, keys, kv_heads, width),
        "v": dice.tensor(batch, keys, kv_heads, value_width),
    }
    for side, size, names in (("q", queries, "q"), ("kv", keys, "kv")):
        if dice.maybe():
            lengths = arguments[f"{side}_lens"] = [dice.size(size) for _ in range(batch)]
            begins = arguments[f"{side}_begin"] = [dice.randint(0, size - length) for length in lengths]
            for name, b in itertools.product(names, range(batch)):
                arguments[name][b, : begins[b]] = arguments[name][b, begins[b] + lengths[b] :] = torch.nan
    assert_follows(ops.attention, definitions.attention, arguments, differentiated(arguments))


@on_both("seed", range(45), sample=6)
def test_packed(seed):
    dice = Dice(seed)
    batch, heads, kv_heads, width, value_width = draw_sizes(dice)
    queries = dice.counts(batch, 200)
    keys = dice.choice([queries, dice.counts(batch, 300)])
    arguments = draw_options(dice, batch, heads, max(queries), max(keys))
    arguments["cu_seqlens_q"] = [0, *itertools.accumulate(queries)]
    if keys is not queries:
        arguments["cu_seqlens_k"] = [0, *itertools.accumulate(keys)]
    spare = dice.choice([0, 5])
    arguments |= {
        "q": dice.tensor(sum(queries) + spare, heads, width),
        "k": dice.tensor(sum(keys) + spare, kv_heads, width),
        "v": dice.tensor(sum(keys) + spare, kv_heads, value_width),
    }
    assert_follows(ops.attention, definitions.attention, arguments, differentiated(arguments))


def quantised(dice, tensor):
    """It quantised in one of the forms for keys and values, and what that stands for."""
    axes = dice.choice([None, (0, 1, 3), (0, 1), (2, 3), 3])
    narrow = ops.quantize(tensor, "int4" if tensor.shape[-1] % 2 == 0 and dice.maybe() else "int8", axis=axes)
    narrow = narrow._replace(offset=torch.randint(-2, 3, narrow.scale.shape).float()) if dice.maybe() else narrow
    return narrow, narrow.dequantize(torch.float64)


@on_both("seed", range(60), sample=12)
def test_paged_with_a_shared_prefix_and_quantisation(device, seed):
    dice = Dice(seed)
    batch, heads, kv_heads, width, value_width = draw_sizes(dice)
    queries, page_size, lengths = (
        dice.size(dice.choice([2, 40]), 1),
        dice.choice([1, 7, 16, 32, 100]),
        dice.counts(batch, 700),
    )
    shared, pages, quantises = dice.size(40) * dice.maybe(), 5 + 100 // page_size, dice.maybe(0.4)
    if device == "cuda":
        shared, quantises = 0, False
    table = torch.randint(pages, (batch, max(lengths) // page_size + 2))
    options = (
        {"causal": False} | draw_options(dice, batch, heads, queries, shared + max(lengths)) | {"return_lse": True}
    )
    q, stored, joined = dice.tensor(batch, queries, heads, width), {}, {}
    for name, channels in (("k", width), ("v", value_width)):
        pool = dice.tensor(pages, page_size, kv_heads, channels)
        stored[f"{name}_pages"], pool = quantised(dice, pool) if quantises else (pool, pool)
        joined[name] = pool[table].flatten(1, 2)[:, : max(lengths)]
        if shared and not quantises:
            stored[f"{name}_prefix"] = dice.tensor(shared, kv_heads, channels)
            joined[name] = torch.cat([stored[f"{name}_prefix"].expand(batch, -1, -1, -1), joined[name]], 1)
    for b, length in enumerate(lengths):
        table[b, math.ceil(length / page_size) :] = -7

    arguments = {"q": q, "block_table": dice.indices(table), "kv_lens": dice.indices(lengths)} | stored | options
    found = run(ops.paged_attention, arguments, [])
    assert all(map(torch.equal, found, run(ops.paged_attention, arguments, [], threads=16)))
    options["kv_lens"] = [length + (0 if quantises else shared) for length in lengths]
    exact, narrow = (
        definitions.attention(
            *(x.to(dtype) for x in (q, *joined.values())),
            **{name: value.to(dtype) if name == "bias" else value for name, value in options.items()},
        )
        for dtype in (torch.float64, dice.dtype)
    )
    for ours, theirs, expected in zip(found, narrow, exact, strict=True):
        assert (
            error(ours, expected)
            <= 2 * error(theirs, expected) + 1e-5 * expected.nan_to_num(0, 0, 0).norm() + torch.finfo(dice.dtype).eps
        )


@on_both("dtype", [torch.bfloat16, torch.float16], sample=0)
def test_the_error_is_within_twice_that_of_pytorchs_fused_kernel(dtype):
    def fused(q, k, v, causal):
        return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal).transpose(1, 2)

    dice = Dice(0)
    arguments = {name: dice.tensor(2, 600, 2, 64, dtype=dtype) for name in "qkv"} | {"causal": True}
    assert_follows(ops.attention, fused, arguments, ["q", "k", "v"])


def test_int8_in_and_out():
    torch.manual_seed(0)
    q, k, v = (ops.quantize(torch.randn(2, 70, 2, 32), "int8", axis=None) for _ in "qkv")
    scores = torch.einsum("bihd,bjhd->bhij", q.values.double(), k.values.double()) * q.scale * k.scale / math.sqrt(32)
    e = (scores - scores.amax(-1, keepdim=True)).exp()
    expected = (
        torch.einsum("bhij,bjhd->bihd", definitions.q8(e * 20) / e.sum(-1, keepdim=True), v.values.double())
        * v.scale
        / 20
    )
    assert error(ops.attention(q, k, v, p_scale=20.0), expected) < 0.1 * error(ops.attention(q, k, v), expected)

    scale, offset = 50 + 200 * torch.rand(2, 32), torch.randn(2, 32)
    narrow = ops.attention(q, k, v, quant=ops.StaticQuant(scale, offset))
    wide = ops.attention(q, k, v)
    assert torch.equal(narrow.values, definitions.q8(wide * scale + offset).to(torch.int8))
    assert (narrow.dequantize() - wide).abs().median() < 0.01


def kept(batch, heads, length, **options):
    """Dropout's mask, which shows through values that are an identity matrix."""
    zeros, identity = (
        torch.zeros(batch, length, heads, 1),
        torch.eye(length)[None, :, None].expand(batch, -1, heads, -1),
    )
    return ops.attention(zeros, zeros, identity, **options).transpose(1, 2) > 0


@on_both(sample=0)
def test_dropout_draws_depend_on_the_seed_and_the_place_alone():
    mask = kept(3, 4, 400, dropout_p=0.3, seed=5)
    assert torch.equal(mask[:2, :3, :70, :70], kept(2, 3, 70, dropout_p=0.3, seed=5))
    centred = (mask.double() - 0.7) / math.sqrt(0.21)
    others = [
        (kept(3, 4, 400, dropout_p=0.3, **other).double() - 0.7) / math.sqrt(0.21)
        for other in ({"seed": 6}, {"seed": 5, "offset": 1}, {})
    ]
    others += [centred.roll(shift, axis) for axis in range(4) for shift in (1, 2)] + [
        centred.roll(2**bit, 3) for bit in range(2, 9)
    ]
    for other in [1, *others]:
        assert abs((centred * other).mean()) < 4 / math.sqrt(mask.numel())
    assert centred.sum(-1).var() / 400 == pytest.approx(1, abs=0.1)


@on_both()
def test_dropout_follows_pytorchs_seed():
    masks = [(torch.manual_seed(1), kept(1, 1, 50, dropout_p=0.5))[1] for _ in range(2)]
    assert torch.equal(*masks)
    assert not torch.equal(masks[0], kept(1, 1, 50, dropout_p=0.5))


@pytest.fixture(scope="module")
def drawn_on_the_cpu():
    return kept(2, 4, 300, dropout_p=0.2, seed=9, offset=2**40)


@on_both("seed,length", [(0, 40), (1, 70), (0, 300), (1, 300), (2, 300)], sample=2)
def test_both_passes_draw_the_cpus_mask(drawn_on_the_cpu, seed, length):
    def definition(seed, offset, **arguments):
        return definitions.attention(**arguments, dropout_mask=drawn_on_the_cpu)

    dice, options = Dice(seed), {"dropout_p": 0.2, "seed": 9, "offset": 2**40, "causal": True}
    arguments = {name: dice.tensor(2, length, heads, 20) for name, heads in zip("qkv", (4, 2, 2), strict=True)}
    assert_follows(ops.attention, definition, arguments | options, ["q", "k", "v"])


ALIGNED = [
    (64, {"causal": True}),
    (128, {"window": (70, 0), "softcap": 5.0, "sinks": True}),
    (256, {"causal": True, "softcap": 50.0, "sinks": True}),
    (80, {"mask": True, "kv_lens": [150]}),
    (192, {"bias": True, "dropout_mask": True, "dropout_p": 0.25}),
    (128, {"causal": True, "scale": 3.0}),
    (256, {}),
    (512, {"causal": True}),
]


@on_both(
    "dtype,width,options",
    [(DTYPES[1 + (i + j) % 2], *case) for j in (0, 1) for i, case in enumerate(ALIGNED)],
    sample=4,
)
def test_contiguous_heads_of_the_widths_that_models_have(device, dtype, width, options):
    """A GPU copies these a vector at a time, with a kernel for each width."""
    torch.manual_seed(0)
    queries, keys = (300, 464) if EVERYTHING or device == "cpu" else (70, 160)
    made = {
        "sinks": torch.randn(2).to(dtype),
        "bias": torch.randn(queries, keys).to(dtype),
        "mask": torch.rand(queries, keys) < 0.5,
        "dropout_mask": torch.rand(2, queries, keys) < 0.75,
    }
    arguments = {name: made.get(name, value) for name, value in options.items()}
    for name, shape in zip("qkv", [(queries, 2), (keys, 1), (keys, 1)], strict=True):
        arguments[name] = torch.randn(1, *shape, width).to(dtype)
    assert_follows(ops.attention, definitions.attention, arguments, differentiated(arguments))


@on_both()
def test_a_batch_that_fills_a_gpu_with_whole_groups_of_heads():
    torch.manual_seed(0)
    batch, length = (48, 256) if REAL_GPU else (8, 128)
    arguments = {
        name: torch.randn(batch, length, heads, 8).bfloat16() for name, heads in zip("qkv", (16, 8, 8), strict=True)
    }
    assert_follows(
        ops.attention,
        definitions.attention,
        arguments | {"window": (3, 0), "q_lens": [length if REAL_GPU else 9] * batch},
        ["q", "k", "v"],
        (),
    )


@on_both()
def test_no_finite_bias_hides_a_key_and_nan_spreads():
    q, k, v = (torch.randn(1, 40, 1, 8) for _ in "qkv")
    lowest = torch.full((40, 40), torch.finfo(torch.float32).min)
    torch.testing.assert_close(ops.attention(q, k, v, bias=lowest), v.mean(1, keepdim=True).expand_as(v))
    assert not ops.attention(q, k, v, bias=lowest - math.inf).any()
    k[0, 33, 0, 2] = torch.nan
    assert ops.attention(q, k, v, causal=True).isnan().all(-1).flatten().tolist() == [False] * 33 + [True] * 7


@on_both("dtype", [torch.float32, torch.bfloat16])
def test_a_row_that_sees_nothing_passes_on_nothing(dtype):
    q, k, v = (torch.randn(1, 130, 1, 20, dtype=dtype, requires_grad=True) for _ in "qkv")
    empty, dout = torch.arange(130)[:, None, None] % 11 == 0, torch.randn_like(q)
    expected, found = (
        torch.autograd.grad(
            ops.attention(q.masked_fill(empty, filler), k, v, mask=~empty[..., 0]),
            (q, k, v),
            dout.masked_fill(empty, filler),
        )
        for filler in (0, torch.nan)
    )
    assert all(map(torch.equal, found, expected))


@on_both()
def test_a_sink_takes_weight_and_gives_no_value():
    q, k, v = torch.zeros(1, 2, 2, 4), torch.randn(1, 3, 2, 4), torch.randn(1, 3, 2, 4)
    mask, sinks = torch.tensor([[True], [False]]), torch.tensor([math.log(3), -math.inf])
    out, lse = ops.attention(q, k, v, mask=mask, sinks=sinks, return_lse=True)
    torch.testing.assert_close(out[:, 0], v.mean(1) * torch.tensor([[0.5], [1]]))
    assert not out[:, 1].any()
    torch.testing.assert_close(lse, torch.tensor([[[6, 3], [3, 0]]]).log())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"softcap": -1.0}, "softcap must be positive and finite"),
        ({"softcap": math.inf}, "softcap must be positive and finite"),
        ({"sinks": torch.ones(3)}, r"sinks must have shape \[2\]"),
    ],
)
def test_a_bad_softcap_or_sinks(options, message):
    with pytest.raises(ValueError, match=message):
        ops.attention(*torch.ones(3, 1, 4, 2, 8), **options)


@on_both("axis", range(4))
def test_empty_axes(axis):
    shape = [0 if each == axis else 3 for each in range(4)]
    inputs = {name: torch.ones(shape) for name in "qkv"}
    assert [[*each.shape] for each in run(ops.attention, inputs, ["q", "k", "v"])] == [shape] * 4


@on_both("packed", [False, True])
def test_merging_equals_attending_to_all(packed):
    torch.manual_seed(0)
    q, k, v = torch.randn(1, 50, 3, 21), torch.randn(1, 40, 3, 21), torch.randn(1, 40, 3, 21)
    parts = [
        ops.attention(q, k[:, a:b], v[:, a:b], causal=True, diag=-10 - a, return_lse=True)
        for a, b in ((0, 7), (7, 7), (7, 40))
    ]
    parts[1][0].fill_(torch.nan)
    expected = definitions.attention(q.double(), k.double(), v.double(), causal=True, return_lse=True)
    pick = (lambda x: x[0]) if packed else (lambda x: x)
    merged = ops.merge_attention([pick(out) for out, _ in parts], [pick(lse) for _, lse in parts])
    assert all(error(ours, pick(theirs)) < 1e-4 for ours, theirs in zip(merged, expected, strict=True))


def test_the_forward_only_forms_refuse_gradients():
    q, pool = torch.ones(1, 1, 1, 4, requires_grad=True), torch.ones(1, 2, 1, 4)
    with pytest.raises(ValueError, match="forward pass only"):
        ops.paged_attention(q, pool, pool, torch.zeros(1, 1, dtype=torch.int32), [2]).sum().backward()
    with pytest.raises(plait.Error, match="no gradient for alibi_slopes"):
        ops.attention(q, pool, pool, alibi_slopes=torch.ones(1, requires_grad=True)).sum().backward()
