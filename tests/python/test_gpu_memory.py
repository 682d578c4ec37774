"""What a generator sets aside on a GPU for its steps."""

import re

import pytest

import plait
from checkpoints import write_model
from devices import needs_stand_in

TOKENS = 400


def largest_cache(folder, **options):
    with pytest.raises(plait.OutOfMemoryError, match="beside a step of prefill_chunk tokens") as refusal:
        plait.Generator(folder, device="cuda", kv_memory="1024GiB", **options)
    return int((float(re.search(r"fit in the ([\d.]+) MiB", str(refusal.value))[1]) - 0.1) * 2**20)


@needs_stand_in
def test_cuda_largest_cache_that_loads_leaves_room_for_a_full_step(tmp_path):
    """The step's activations take 75 MiB: three floats for each token and inner channel, in doubled workspaces."""
    shapes = {"hidden_size": 8, "intermediate_size": 8192, "num_hidden_layers": 2, "max_position_embeddings": 512}
    folder = write_model(tmp_path, num_attention_heads=1, num_key_value_heads=1, head_dim=8, **shapes)
    options = {"prefill_chunk": TOKENS, "max_batch_size": 1}
    kv_memory = largest_cache(folder, **options)
    assert 75 << 20 < largest_cache(folder, prefill_chunk=1, max_batch_size=1) - kv_memory < 200 << 20
    prompt = [[token % 50 for token in range(TOKENS)]]
    result = plait.Generator(folder, device="cuda", kv_memory=kv_memory, **options).generate(prompt, max_new_tokens=1)
    assert result[0].tokens == plait.Generator(folder).generate(prompt, max_new_tokens=1)[0].tokens
    with pytest.raises(plait.OutOfMemoryError, match="a smaller prefill_chunk needs less"):
        plait.Generator(folder, device="cuda", prefill_chunk=8192)
