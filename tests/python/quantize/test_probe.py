"""The engine's matmuls, as the quantiser watches and disturbs them, beside transformers' layers."""

import numpy as np
import pytest
import torch

from checkpoints import VOCAB_SIZE, random_ids, write_model
from plait import _native
from plait.generate._quantize.matrices import matrices_of
from reference import Reference
from tiny_configs import HYBRIDS

WINDOWS = [(random_ids(70, seed), 30 + seed) for seed in range(3)]


def run(folder, watch, *, streams_layers=True):
    probe = _native.Probe(str(folder), weight_dtype="f32", max_windows=len(WINDOWS), streams_layers=streams_layers)
    logits, matrices = np.empty((sum(70 - first for _, first in WINDOWS), VOCAB_SIZE), np.float32), matrices_of(probe)
    probe.run(WINDOWS, logits, lambda index, x, _out, multiply: multiply(watch(matrices[index], x)))
    return logits


@pytest.mark.parametrize("family", ["llama", "t5", "mixtral", "qwen3_next", "gemma4_text", "deepseek_v3", *HYBRIDS])
def test_streaming_the_layers_changes_no_bit(tmp_path, family):
    folder = write_model(tmp_path, family)
    reader = _native.LogitReader(
        str(folder), weight_dtype="f32", kv_dtype="f32", device="cpu", threads=None, adapter=None, on_progress=None
    )
    expected = [np.empty((70 - first, VOCAB_SIZE), np.float32) for _, first in WINDOWS]
    for (tokens, first), out in zip(WINDOWS, expected, strict=True):
        reader.read(tokens, first, out)
    assert np.array_equal(run(folder, lambda matrix, x: None), np.concatenate(expected))


@pytest.mark.parametrize("layer", ["self_attn.k_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"])
def test_noise_acts_as_a_change_of_weights(tmp_path, layer):
    folder, name = write_model(tmp_path, attention_bias=True, mlp_bias=True), f"model.layers.1.{layer}.weight"
    model = Reference(folder).model.requires_grad_(False)
    change = 0.1 * torch.randn(model.get_parameter(name).shape, generator=torch.Generator().manual_seed(0))
    model.get_parameter(name).add_(change)
    expected = [model(torch.tensor([tokens])).logits[0, first - 1 : -1] for tokens, first in WINDOWS]

    def disturb(matrix, x):
        columns = [x @ change.numpy().T if own == name else np.zeros((len(x), b - a)) for own, a, b in matrix.parts]
        return np.hstack(columns, dtype=np.float32)

    np.testing.assert_allclose(run(folder, disturb, streams_layers=False), torch.cat(expected), atol=1e-4)
