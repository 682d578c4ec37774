"""HSTU's attention and layer against float64 definitions."""

import math
import random
from decimal import Decimal
from itertools import accumulate

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import plait.nn
from devices import on_both
from plait import ops


def sees(i, j, length, context, targets, group):
    history = length - targets
    if i < context:
        return j < history
    if i < history or group == 0:
        return j <= i
    return j < history or (j <= i and (i - history) // group == (j - history) // group)


def one_sequence(q, k, v, *, scale, alpha=1, mask=1, bias=0, position_bias=None, time_bias=None, times=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) + bias
    if position_bias is not None:
        i, j = torch.arange(len(k) - len(q), len(k))[:, None], torch.arange(len(k))
        scores = scores + position_bias[len(position_bias) // 2 + j - i]
    if time_bias is not None:
        gaps = (times[0][:, None] - times[1]).abs().clamp(min=1).double()
        scores = scores + time_bias[(gaps.log() / 0.301).floor().long().clamp(max=len(time_bias) - 1)]
    return torch.einsum("hij,jhd->ihd", mask * scale * functional.silu(alpha * scores), v)


def assert_near(ours, exact, dtype):
    """Within a few roundings, as a share of the largest value."""
    share = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}[dtype]
    assert_close(ours.double(), exact, rtol=0, atol=share * max([*exact.abs().flatten().tolist(), 1e-3]))


@on_both("seed", range(36), sample=10)
def test_random_calls_and_their_gradients(seed):
    r = random.Random(seed)
    torch.manual_seed(seed)
    dtype = r.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    (heads, kv_heads), dim, value_dim = r.choice([(1, 1), (4, 2), (17, 1)]), r.choice([1, 25, 64]), r.choice([8, 50])
    dense, kind = seed % 4 == 0, r.choice(["causal", "targets", "targets", "none", "custom"])
    keys = [r.choice([0, 1, 5, 33, 70, 300 if heads < 17 else 9]) for _ in range(r.choice([1, 3]))]
    queries = [r.choice([length, r.randint(0, length)]) for length in keys]
    if dense:
        keys, queries = [keys[0]] * len(keys), [queries[0]] * len(keys)
    targets = [r.randint(0, length) for length in keys]
    contexts = [r.randint(0, length - own) for length, own in zip(keys, targets, strict=True)]
    group, square = r.choice([0, 1, 3, 40]), (max(queries), max(keys))

    def learned(*shape, dtype=dtype):
        return torch.randn(shape).to(dtype).requires_grad_()

    inputs = {
        "q": learned(heads, sum(queries), dim),
        "k": learned(sum(keys), kv_heads, 2 * dim),
        "v": learned(sum(keys), kv_heads, value_dim),
    }
    options = {"max_seq_len": 400, "alpha": dim**-0.5}
    times = [torch.randint(10 ** r.randint(1, 18), (sum(lengths),)) for lengths in (queries, keys)]
    if r.random() < 0.4:
        inputs["bias"] = learned(len(keys), r.choice([1, heads]), *square)
    if r.random() < 0.6:
        inputs |= {
            "position_bias": learned(799, dtype=torch.float32),
            "time_bias": learned(r.choice([129, 9]), dtype=torch.float32),
        }
        options |= {
            name: own.view(len(keys), len(own) // len(keys)) if dense else own
            for name, own in zip(["q_times", "k_times"], times, strict=True)
        }
    custom = torch.rand(len(keys), heads, *square).round(decimals=1)
    options |= {
        "targets": {"num_context": contexts, "num_targets": targets, "target_group_size": group},
        "none": {"causal": False},
        "custom": {"mask": custom},
    }.get(kind, {})

    def strided(given):
        return given["q"].transpose(0, 1), given["k"][..., ::2], given["v"]

    q_offsets, k_offsets = [0, *accumulate(queries)], [0, *accumulate(keys)]
    biases = {name: value for name, value in inputs.items() if "bias" in name}
    if dense:
        batched = (x.unflatten(0, (len(keys), len(x) // len(keys))) for x in strided(inputs))
        ours = ops.hstu_attention(*batched, **biases, **options).flatten(0, 1)
    else:
        ours = ops.hstu_attention(*strided(inputs), cu_seqlens_q=q_offsets, cu_seqlens_k=k_offsets, **biases, **options)

    wide = {name: value.detach().double().requires_grad_() for name, value in inputs.items()}
    parts = []
    for b, (count, length) in enumerate(zip(queries, keys, strict=True)):
        own_q, own_k = slice(*q_offsets[b : b + 2]), slice(*k_offsets[b : b + 2])
        layout = (contexts[b], targets[b], group) if kind == "targets" else (0, 0, 0)
        shown = [[sees(i, j, length, *layout) for j in range(length)] for i in range(length - count, length)]
        mask = {"none": 1, "custom": custom[b, :, :count, :length]}.get(kind, torch.tensor(shown).view(count, length))
        q, k, v = strided(wide)
        parts.append(
            one_sequence(
                q[own_q],
                k[own_k],
                v[own_k],
                scale=1 / 400,
                alpha=dim**-0.5,
                mask=mask.double() if kind != "none" else 1,
                bias=wide["bias"][b, :, :count, :length] if "bias" in wide else 0,
                position_bias=wide.get("position_bias"),
                time_bias=wide.get("time_bias"),
                times=(times[0][own_q], times[1][own_k]),
            )
        )
    exact, dout = torch.cat(parts), torch.randn(ours.shape).to(dtype)
    assert_near(ours, exact, dtype)
    found = torch.autograd.grad(ours, [*inputs.values()], dout)
    for gradient, expected in zip(found, torch.autograd.grad(exact, [*wide.values()], dout.double()), strict=True):
        assert_near(gradient, expected, dtype)


@on_both()
def test_time_buckets_are_exact_at_the_edges():
    edges = [math.ceil((Decimal("0.301") * bucket).exp()) for bucket in range(3, 110)]
    gaps = torch.tensor([[edge - 1, edge] for edge in edges] + [[10**15, 10**16], [0, 2**63 - 1]]).flatten()
    expected = [min(int(Decimal(max(gap, 1)).ln() / Decimal("0.301")), 128) for gap in gaps.tolist()]
    # SiLU is the identity this far from zero.
    ones, bias = torch.ones(len(gaps), 1, 1, 1), 100.0 + torch.arange(129)
    out = ops.hstu_attention(
        0 * ones, ones, ones, max_seq_len=1, time_bias=bias, q_times=0 * gaps[:, None], k_times=gaps[:, None]
    )
    assert (out.flatten() - 100).tolist() == expected


@on_both("group,dtype", [(4, torch.float32), (1, torch.bfloat16), (0, torch.float32), (1, torch.float32)], sample=1)
def test_pages_give_the_bits_of_the_unpaged_call(group, dtype):
    torch.manual_seed(0)
    cached, targets, page_size = [290, 0, 7], [300, 3, 1], 12
    lengths = torch.tensor(cached) + torch.tensor(targets)
    offsets, target_offsets = (ops.asynchronous_complete_cumsum(x) for x in (lengths, torch.tensor(targets)))
    q, k, v = (torch.randn(shape).to(dtype) for shape in [(sum(targets), 4, 20), (601, 2, 20), (601, 2, 9)])
    times = torch.randint(10**6, (601,))
    is_target = torch.cat([torch.arange(length) >= own for length, own in zip(lengths, cached, strict=True)])
    table = torch.randperm(150).view(3, 50)
    pools = [x.new_empty(150, page_size, 2, x.shape[2]) for x in (k, v)]
    for pool, x in zip(pools, (k, v), strict=True):
        padded = ops.jagged_to_padded_dense(x.flatten(1), [offsets], [600])
        padded[torch.arange(600) >= torch.tensor(cached)[:, None]] = torch.nan
        pool[table] = padded.view(3, 50, *pool.shape[1:])
    options = {
        "max_seq_len": 600,
        "cu_seqlens_q": target_offsets,
        "target_group_size": group,
        "q_times": times[is_target],
    }
    options |= {"position_bias": torch.randn(1199), "time_bias": torch.randn(129)}
    whole = ops.hstu_attention(q, k, v, cu_seqlens_k=offsets, num_targets=targets, k_times=times, **options)
    pages = {"k_pages": pools[0], "v_pages": pools[1], "block_table": table, "kv_lens": cached}
    k_times = ops.jagged_to_padded_dense(times, [offsets], [600])
    assert torch.equal(ops.hstu_attention(q, k[is_target], v[is_target], k_times=k_times, **pages, **options), whole)


@on_both(sample=0)
def test_the_threads_change_no_bit():
    x, times = torch.randn(1, 700, 1, 32, requires_grad=True), torch.arange(700)[None] ** 2
    biases = {"position_bias": torch.randn(1399, requires_grad=True), "time_bias": torch.randn(129, requires_grad=True)}
    before, results = torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        for options in ({}, biases | {"q_times": times}):
            out = ops.hstu_attention(x, x, x, max_seq_len=700, **options)
            results.append([out, *torch.autograd.grad(out.sum(), [x, *biases.values()][: 1 + len(options)])])
    torch.set_num_threads(before)
    assert_close(results[:2], results[2:], rtol=0, atol=0)


@on_both(sample=0)
def test_the_largest_sizes_promised():
    q, k = torch.randn(3, 16, 512), torch.randn(20480, 1, 512)
    out = ops.hstu_attention(
        q, k, k, cu_seqlens_q=[0, 3], cu_seqlens_k=[0, 20480], max_seq_len=20480, alpha=0.05, causal=False
    )
    assert_near(
        out,
        torch.einsum("ihj,jd->ihd", functional.silu(0.05 * q.double() @ k[:, 0].double().T), k[:, 0].double()) / 20480,
        torch.float32,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_seq_len": 0}, "max_seq_len must be above 0"),
        ({"cu_seqlens_q": [0, 9]}, "cu_seqlens_q must be from 0 to 6"),
        ({"cu_seqlens_k": [0, 1, 6]}, "more queries than keys"),
        ({"num_context": 2, "num_targets": 1}, "fewer than its context and targets"),
        ({"num_targets": 1, "causal": False}, "for causal attention"),
        ({"position_bias": torch.zeros(5)}, "longest sequence's 4"),
        ({"time_bias": torch.zeros(129)}, "go together"),
        ({"time_bias": torch.zeros(129), "q_times": torch.zeros(6)}, "q_times must be int64"),
        ({"time_bias": torch.zeros(129), "q_times": torch.arange(5)}, r"q_times must have shape \[6\]"),
        ({"mask": torch.ones(4, 3)}, "mask must broadcast"),
        ({"kv_lens": [1, 1]}, "go together"),
    ],
)
def test_bad_arguments(options, message):
    x = torch.ones(6, 2, 4)
    with pytest.raises((ValueError, TypeError), match=f"hstu_attention: .*{message}"):
        ops.hstu_attention(x, x, x, **{"max_seq_len": 8, "cu_seqlens_q": [0, 2, 6]} | options)


@on_both()
def test_the_layer_is_the_papers():
    torch.manual_seed(0)
    layer = plait.nn.HSTULayer(50, heads=2, max_seq_len=40).eval()
    x, times = torch.randn(45, 50), torch.randint(10**5, (45,)).cumsum(0)
    expected = []
    for own, t in zip(x.double().split([38, 7]), times.split([38, 7]), strict=True):
        u, v, q, k = functional.silu(functional.layer_norm(own, [50], eps=1e-6) @ layer.uvqk.weight.double().T).chunk(
            4, 1
        )
        attended = one_sequence(
            *(part.unflatten(1, (2, 25)) for part in (q, k, v)),
            scale=1 / 40,
            mask=torch.ones(len(t), len(t)).tril().double(),
            position_bias=layer.position_bias,
            time_bias=layer.time_bias,
            times=(torch.cat([t[1:], t[-1:]]), t),
        )
        expected.append(
            own
            + (u * functional.layer_norm(attended.flatten(1), [50], eps=1e-6)) @ layer.out.weight.double().T
            + layer.out.bias
        )
    assert_near(layer(x, torch.tensor([0, 38, 38, 45]), times), torch.cat(expected), torch.float32)
