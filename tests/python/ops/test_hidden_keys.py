"""What a query does not see cannot reach it, and scores near the lowest float keep their softmax."""

import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from devices import on_both
from ops import definitions
from ops.cases import DTYPES, Dice, assert_follows, run
from plait import ops

QUERIES, KEYS = 70, 300
I, J = torch.arange(QUERIES)[:, None] + KEYS - QUERIES, torch.arange(KEYS)  # noqa: E741
SCATTERED = (I * 7 + J * 3) % 5 < 3


def hiding(shown):
    return torch.zeros(shown.shape).masked_fill(~shown, -math.inf)


# Options, and the pairs that they show.
MEANS = {
    "mask": ({"mask": SCATTERED}, SCATTERED),
    "padding mask": ({"mask": J % 50 > 9}, J % 50 > 9),
    "bias": ({"bias": hiding(SCATTERED)}, SCATTERED),
    "scaled bias": ({"bias": hiding(SCATTERED), "bias_scaled": True, "scale": -0.2}, SCATTERED),
    "lengths": ({"kv_lens": [250]}, J < 250),
    "causal": ({"causal": True}, J <= I),
    "window": ({"window": (20, 3)}, (I - 20 <= J) & (J <= I + 3)),
    "prefix": ({"window": (9, 0), "prefix_lens": [5]}, (J < 5) | ((I - 9 <= J) & (J <= I))),
}
CASES = [(means, DTYPES[(i + j) % 3]) for j in range(3) for i, means in enumerate(MEANS)]
SPOILED = [7, 212, 257, 292]


def inputs(dtype, queries=QUERIES):
    torch.manual_seed(0)
    return {
        name: torch.randn(1, *shape).to(dtype)
        for name, shape in zip("qkv", [(queries, 2, 20), (KEYS, 1, 20), (KEYS, 1, 40)], strict=True)
    }


def spoil(tensor, places):
    """With NaN or an infinity in one channel of each, or in all."""
    tensor = tensor.clone()
    for i, place in enumerate(places):
        tensor[0, place, :, slice(None) if i % 2 else 3 + i] = (math.nan, math.inf, -math.inf)[i % 3]
    return tensor


def blind_to(shown, places):
    """The queries that see none of these keys."""
    return ~shown.expand(QUERIES, KEYS)[:, places].any(1)


def assert_only_seers_are_spoiled(attend, shown, dtype):
    clean = inputs(dtype)
    expected = attend(**clean)[0]
    for places in (SPOILED[::3], SPOILED[1:3]):
        blind = blind_to(shown, places)
        both = attend(**clean | {name: spoil(clean[name], places) for name in "kv"})[0]
        assert torch.equal(both[blind], expected[blind])
        # A value reaches exactly the channels and queries that a sum over visible pairs gives it to.
        v = spoil(clean["v"], places)
        reached = shown.expand(QUERIES, KEYS).float() @ (~v[0, :, 0].isfinite()).float() > 0
        found, reached = attend(**clean | {"v": v})[0], reached[:, None].expand_as(expected)
        assert torch.equal(~found.isfinite(), reached)
        assert torch.equal(found[~reached], expected[~reached])


@on_both("means,dtype", CASES, sample=len(MEANS))
def test_outputs(means, dtype):
    options, shown = MEANS[means]
    assert_only_seers_are_spoiled(lambda **given: ops.attention(**given, **options), shown, dtype)


@on_both("means,dtype", [case for case in CASES if case[0] in ("bias", "window")], sample=2)
def test_paged_outputs(means, dtype):
    (options, shown), table = MEANS[means], torch.randperm(KEYS // 12, generator=torch.Generator().manual_seed(0))

    def attend(q, k, v):
        pools = (x.view(-1, 12, *x.shape[2:])[table.argsort()] for x in (k, v))
        return ops.paged_attention(q, *pools, table[None], [KEYS], causal=False, **options)

    assert_only_seers_are_spoiled(attend, shown, dtype)


def gradients(attend, tensors, dout):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors.values()]
    return [each[0] for each in torch.autograd.grad(attend(**dict(zip(tensors, leaves, strict=True))), leaves, dout)]


def assert_gradients_are_kept_apart(attend, shown, dtype):
    """Only those that share a visible pair with something spoiled may change."""
    clean, dout = inputs(dtype), torch.randn(1, QUERIES, 2, 40).to(dtype)
    shown, expected = shown.expand(QUERIES, KEYS), gradients(attend, clean, dout)
    for places in (SPOILED[::3], SPOILED[1:3]):
        blind = blind_to(shown, places)
        dq, dk, dv = gradients(attend, clean | {name: spoil(clean[name], places) for name in "kv"}, dout)
        apart = ~shown[~blind].any(0)
        assert torch.equal(dq[blind], expected[0][blind])
        assert not dq[~blind].isfinite().all(-1).any()
        assert torch.equal(dk[apart], expected[1][apart])
        assert torch.equal(dv[apart], expected[2][apart])
    rows = [3, 8]
    seen = shown[rows].any(0)
    for tensors, douts in ((clean | {"q": spoil(clean["q"], rows)}, dout), (clean, spoil(dout, rows))):
        for found, unspoiled in zip(gradients(attend, tensors, douts)[1:], expected[1:], strict=True):
            assert torch.equal(found[~seen], unspoiled[~seen])
            assert not found[seen].isfinite().all(-1).any()


@on_both("means,dtype", CASES[2:] + CASES[:2], sample=2)
def test_gradients(means, dtype):
    options, shown = MEANS[means]
    assert_gradients_are_kept_apart(lambda **given: ops.attention(**given, **options), shown, dtype)


@on_both()
def test_the_bias_gradient_and_dropout():
    clean, live = inputs(torch.float32) | {"bias": torch.randn(QUERIES, KEYS)}, J % 50 > 9
    spoiled = clean | {name: spoil(clean[name], [0, 1, 2, 55]) for name in "kv"}
    options = {"mask": live, "dropout_p": 0.2, "seed": 1}
    expected = run(ops.attention, clean | options, [*clean])
    for threads in (1, 3):
        assert all(map(torch.equal, run(ops.attention, spoiled | options, [*clean], threads=threads), expected))


HSTU_MEANS = {
    "causal": ({}, J <= I),
    "mask": ({"mask": SCATTERED * 0.5}, SCATTERED),
    "bias": ({"bias": hiding(SCATTERED), "causal": False}, SCATTERED),
    "targets": ({"num_targets": 60}, (J == I) | ((J <= I) & (J < KEYS - 60))),
}


@on_both("means,dtype", [(means, dtype) for means in reversed(HSTU_MEANS) for dtype in DTYPES[:2]], sample=1)
def test_hstu(means, dtype):
    options, shown = HSTU_MEANS[means]

    def attend(**given):
        return ops.hstu_attention(**given, max_seq_len=KEYS, alpha=0.2, **options)

    assert_only_seers_are_spoiled(attend, shown, dtype)
    assert_gradients_are_kept_apart(attend, shown, dtype)


def pytorchs(q, k, v, bias, **options):
    with sdpa_kernel(SDPBackend.MATH):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(*heads_first, bias, enable_gqa=True, **options).transpose(1, 2)


@on_both("dtype,queries", [(torch.float32, 1), (torch.bfloat16, 5), (torch.float32, QUERIES)], sample=2)
@pytest.mark.parametrize("lowest", ["finfo.min", -1e30])
def test_rows_whose_bias_is_all_the_lowest_float(dtype, queries, lowest):
    """Splits of these keys are of unequal lengths, so a mean of their means would be wrong."""
    bias = torch.zeros(queries, KEYS, dtype=dtype)
    bias[::3] = bias[:, 100:150] = torch.finfo(dtype).min if lowest == "finfo.min" else lowest
    assert_follows(ops.attention, pytorchs, inputs(dtype, queries) | {"bias": bias}, ["q", "k", "v", "bias"])


@on_both(sample=0)
def test_such_rows_when_packed_and_causal():
    dice = Dice(0)
    arguments = {name: dice.tensor(345, 2, 8) for name in "qkv"} | {"bias": torch.zeros(3, 2, 300, 1)}
    arguments["bias"][1:, 1, ::7] = torch.finfo(torch.float32).min
    options = {"cu_seqlens_q": [0, 5, 305, 340], "causal": True}
    assert_follows(ops.attention, definitions.attention, arguments | options, ["q", "k", "v", "bias"])
