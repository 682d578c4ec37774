"""MXFP8 against its definition, with ml_dtypes' casts."""

import ml_dtypes
import numpy as np
import pytest
import torch

from devices import needs_float8
from plait import ops

pytestmark = needs_float8
FORMATS = {"mxfp8_e4m3": (ml_dtypes.float8_e4m3fn, 8, 448), "mxfp8_e5m2": (ml_dtypes.float8_e5m2, 15, 57344)}


def by_definition(x, name):
    """The bytes of the elements and of the scales."""
    element, top_exponent, largest = FORMATS[name]
    width = x.shape[-1]
    blocks = np.pad(x.double().numpy(), [(0, 0), (0, -width % 64)]).reshape(len(x), -1, 32)
    peak = np.abs(blocks).max(-1, keepdims=True)
    exponent = np.where(peak > 0, np.frexp(peak)[1] - 1 - top_exponent, -127).clip(-127, 127)
    values = np.where(np.isfinite(peak), np.ldexp(blocks, -exponent).clip(-largest, largest), 0)
    scales = np.where(np.isfinite(peak), exponent + 127, 255)[..., 0]
    return values.astype(np.float32).astype(element).view(np.uint8).reshape(len(x), -1)[:, :width], scales


def assert_follows_definition(x, name):
    quantized, (values, scales) = ops.quantize(x, name), by_definition(x, name)
    np.testing.assert_array_equal(quantized.scale.view(torch.uint8), scales)
    np.testing.assert_array_equal(quantized.values.view(torch.uint8), values)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value(name, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    assert_follows_definition(every.view(-1, 64), name)
    # Beside the largest element, each is cast as it is.
    beside = torch.stack([every, torch.full_like(every, FORMATS[name][2])], 1)
    assert_follows_definition(beside, name)
    # Long rows take a quicker way, unless an element would be subnormal. Here only one in each row can be.
    for chosen in every[::7].split(4096):
        rows = torch.full((len(chosen), 512), FORMATS[name][2], dtype=dtype)
        rows[:, 1], rows[:, 2], rows[range(len(chosen)), chosen.view(torch.int16).long() % 509 + 3] = 0, -0.0, chosen
        assert_follows_definition(rows, name)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("width", [1, 31, 32, 33, 65, 200, 1100])
def test_tails_and_strides(name, width):
    dice = torch.Generator().manual_seed(width)
    x = torch.randn(width, 50, generator=dice).T * 2.0 ** torch.randint(-140, 125, (50, 1), generator=dice)
    x[0], x[1, -1], x[2, 0] = 0, torch.nan, -torch.inf
    assert_follows_definition(x, name)
    assert_follows_definition(x.contiguous(), name)


def test_the_largest_element_saturates_and_the_result_is_an_operand():
    quantized = ops.quantize(torch.tensor([[[500.0, 1.0]]]), "mxfp8_e4m3")
    assert (quantized.dtype, quantized.scale.view(torch.uint8).tolist()) == ("mxfp8_e4m3", [[[127, 0]]])
    assert quantized.dequantize().tolist() == [[[448, 1]]]
    rows = ops.quantize(torch.tensor([[3.0, 1.0]]), "mxfp8")
    assert (rows.dtype, ops.grouped_matmul(rows, torch.ones(1, 2, 1), [1]).item()) == ("mxfp8_e5m2", 4)
    with pytest.raises(ValueError, match="its own scales"):
        ops.quantize(torch.ones(4, 4), "mxfp8", axis=0)
