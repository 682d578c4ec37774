"""Each type of block means what the `gguf` package says."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import plait
from devices import on_both
from gguf_files.writing import random_blocks, small_llama, write_gguf
from plait import _native

FULL_SPEED = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"
WIDENED = "Q2_K Q3_K IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0 NVFP4"
QUANTISED = [Type[name] for name in f"{FULL_SPEED} {WIDENED}".split()]
ROWS, WIDTH = 512, 512


def read_back(tmp_path, type, blocks):
    keys, tensors = small_llama()
    file = write_gguf(tmp_path / "model.gguf", keys, tensors | {"output.weight": (type, blocks)})
    whole, part = np.empty((ROWS, WIDTH), np.float32), np.empty((70, 301), np.float32)
    _native.read_tensor(str(file), "lm_head.weight", whole)
    _native.read_tensor(str(file), "lm_head.weight", part, row=13, column=45)
    assert np.array_equal(part, whole[13:83, 45:346], equal_nan=True)
    return whole


def bits(values):
    return np.where(np.isnan(values), np.float32("nan"), values).view(np.uint32)


@pytest.mark.parametrize("type", [*QUANTISED, Type.F32, Type.F16, Type.BF16], ids=lambda type: type.name)
def test_bit_for_bit(tmp_path, type):
    blocks = random_blocks(type, ROWS, WIDTH)
    # Random scales are often subnormal or NaN. These add zeros, infinities, and the least and greatest numbers.
    halves = np.uint16([0, 0x8000, 1, 0x8001, 0x03FF, 0x0400, 0x7BFF, 0xFBFF, 0x7C00, 0xFC00, 0x7F7F, 0xFFFF])
    blocks.view(np.uint16)[: len(halves)] = halves[:, None]
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks, type)
    assert np.array_equal(bits(read_back(tmp_path, type, blocks)), bits(expected))


def test_one_bit_is_a_sign(tmp_path):
    """The package does not dequantise Q1_0."""
    blocks = random_blocks(Type.Q1_0, ROWS, WIDTH).reshape(-1, 18)
    scales = np.linspace(-65504, 65504, len(blocks)).astype(np.float16)[:, None]
    blocks[:, :2] = scales.view(np.uint8)
    expected = np.where(np.unpackbits(blocks[:, 2:], axis=1, bitorder="little"), scales, -scales)
    assert np.array_equal(read_back(tmp_path, Type.Q1_0, blocks.reshape(ROWS, -1)), expected.reshape(ROWS, WIDTH))


def usual_blocks(type):
    """Random blocks whose values are as large as a model's."""
    blocks = random_blocks(type, 4096, gguf.GGML_QUANT_SIZES[type][0])
    with np.errstate(all="ignore"):
        sizes = np.abs(gguf.dequantize(blocks, type)).max(axis=1)
    return blocks[(sizes > 0.02) & (sizes < 0.2)]


@on_both("name", [type.name for type in QUANTISED], sample=0)
def test_a_model_keeps_its_blocks(device, tmp_path, name):
    type = gguf.GGMLQuantizationType[name]
    keys, tensors = small_llama(width=256)
    blocks, dice = usual_blocks(type), np.random.default_rng(0)
    for key, tensor in tensors.items():
        if tensor.ndim == 2:
            chosen = dice.choice(blocks, tensor.size // gguf.GGML_QUANT_SIZES[type][0])
            tensors[key] = type, chosen.reshape(len(tensor), -1)
    file, ids = write_gguf(tmp_path / "model.gguf", keys, tensors), dice.integers(64, size=30).tolist()
    kept, exact = (plait.Generator(file, weight_dtype=dtype, kv_dtype="f32", threads=1) for dtype in ("auto", "f32"))
    (got,), (expected,) = kept.log_probs([ids]), exact.log_probs([ids])
    assert np.abs(np.subtract(got, expected)).mean() < 0.05 * np.std(expected)  # activations are rounded to 8 bits
    if device == "cuda":
        assert kept.info.weight_bytes < exact.info.weight_bytes * 10.3 / 32
    elif type.name in FULL_SPEED.split():
        assert kept.info.weight_bytes < 1.1 * file.stat().st_size
    else:
        assert kept.info.weight_bytes < exact.info.weight_bytes * 5.3 / 32
