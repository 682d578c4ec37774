"""The parts of `plait quantize`, each beside a plain way to the same answer."""

import itertools

import numpy as np
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import save_file

from plait.generate._quantize.allocation import allocate
from plait.generate._quantize.compressed_tensors import Storage
from plait.generate._quantize.hessian import Hessian
from plait.generate._quantize.matrices import Unit
from plait.generate._quantize.rounding import Scheme, round_tensor
from plait.generate._quantize.tensor_files import stored_tensors


def correlated_inputs(tokens, inputs, seed=0):
    mixing = np.random.default_rng(0).standard_normal((inputs, inputs)) / np.arange(1, inputs + 1)[:, None]
    return (np.random.default_rng(seed).standard_normal((tokens, inputs)) @ mixing).astype(np.float32)


def as_matrix(hessian):
    factor = (hessian.roots[:, None] * np.tril(hessian.triangle)).astype(np.float64)[hessian.order.argsort()]
    return factor @ factor.T


def stored(folder, weights):
    save_file({"weight": torch.as_tensor(weights)}, folder / "model.safetensors")
    return stored_tensors(folder)["weight"]


def test_a_hessian_is_the_mean_of_products_with_a_larger_diagonal(tmp_path):
    x = correlated_inputs(2000, 600)
    Hessian.of(x.T @ x, len(x)).save(tmp_path / "saved.npz")
    expected = x.T.astype(np.float64) @ x / len(x)
    added = as_matrix(Hessian.load(tmp_path / "saved.npz")) - expected
    assert (added.diagonal() > 0).all()
    assert abs(added - np.diag(added.diagonal())).max() < 2e-3 * expected.max()


@pytest.mark.parametrize("scheme", [Scheme(3, 32), Scheme(4, 16), Scheme(5, None)])
def test_feedback_equals_gptq_with_inverse_hessians(tmp_path, scheme):
    x, weights = correlated_inputs(5000, 96), np.random.default_rng(1).standard_normal((7, 96), np.float32)
    hessian = Hessian.of(x.T @ x, len(x))
    [rounded] = round_tensor(stored(tmp_path, weights), scheme, hessian)

    inverse, left = np.linalg.inv(as_matrix(hessian)), weights.astype(np.float64)
    scales, expected = rounded.scales.repeat(scheme.group or 96, 1), np.empty(weights.shape)
    for k in hessian.order[::-1]:
        expected[:, k] = np.rint(left[:, k] / scales[:, k]).clip(scheme.lowest, scheme.highest)
        left -= np.outer(left[:, k] - expected[:, k] * scales[:, k], inverse[k] / inverse[k, k])
        inverse -= np.outer(inverse[:, k], inverse[k] / inverse[k, k])
    assert rounded.levels.tolist() == expected.tolist()


def test_feedback_lessens_the_error_on_other_inputs(tmp_path):
    x, unseen = correlated_inputs(5000, 128), correlated_inputs(500, 128, seed=2)
    weights = np.random.default_rng(1).standard_normal((64, 128), np.float32)
    errors = [
        np.square(unseen @ (rounded.values() - weights).T).mean()
        for hessian in (None, Hessian.of(x.T @ x, len(x)))
        for rounded in round_tensor(stored(tmp_path, weights), Scheme(4, 64), hessian)
    ]
    assert errors[1] < errors[0] / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_without_tokens_each_weight_is_within_a_step_and_zeros_stay(tmp_path, dtype, bits):
    weights = torch.randn(5, 64, generator=torch.Generator().manual_seed(bits))
    weights = (weights * torch.tensor([1, 0, 1e-4, 1e4, -1])[:, None]).to(dtype)
    silent = Hessian.of(np.zeros((64, 64), np.float32), 0)
    [rounded] = round_tensor(stored(tmp_path, weights), Scheme(bits, 32), silent)
    assert (abs(rounded.values() - weights.float().numpy()) <= 2.01 * abs(rounded.scales).repeat(32, 1)).all()
    assert not rounded.values()[1].any()


@pytest.mark.parametrize("inputs", [5, 32, 83, 128])
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_levels_are_packed_as_compressed_tensors_packs_them(bits, inputs):
    scheme = Scheme(bits, None)
    levels = np.random.default_rng(bits).integers(scheme.lowest, scheme.highest + 1, (3, inputs), np.int8)
    assert Storage(scheme, True).encode(levels) == pack_to_int32(torch.from_numpy(levels), bits).numpy().tobytes()


@pytest.mark.parametrize("mean_bits", [2.25, 3.25, 4.5, 6.25, 8.5])
def test_bits_go_where_an_exhaustive_search_puts_them(tmp_path, mean_bits):
    units = [Unit({"weight": stored(tmp_path, torch.ones(8, 64, dtype=torch.bfloat16))}) for _ in range(4)]
    schemes = [Scheme(bits, 64) for bits in range(2, 9)]
    divergences = {unit: {each: 7.0**i / 4**each.bits for each in schemes} for i, unit in enumerate(units)}
    choices = (
        each for each in itertools.product(schemes, repeat=4) if sum(s.bits + 0.25 for s in each) <= 4 * mean_bits
    )
    best = min(choices, key=lambda choice: sum(divergences[u][s] for u, s in zip(units, choice, strict=True)))
    assert tuple(allocate(divergences, mean_bits).values()) == best
