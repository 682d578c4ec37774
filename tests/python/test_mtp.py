"""The head for multi-token prediction of Qwen3.5 and Qwen3-Next. transformers drops it, so the reference is our own."""

import copy
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import plait
from checkpoints import edit_tensors, random_ids, write_model
from devices import on_both
from reference import Reference, assert_same_results

PROGRAM = Path(__file__).parents[2] / "build/dev/tests/cpp/mtp_logits"
NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


def write_with_head(folder, family):
    """The head's layer is shaped as the first layer with attention, and has that one's weights, negated."""
    model = Reference(write_model(folder, family, mlp_only_layers=[])).model
    index, width = model.config.layer_types.index("full_attention"), model.config.hidden_size
    dice = torch.Generator().manual_seed(1)
    head = {f"mtp.{name}.weight": 0.3 * torch.randn(width, generator=dice) for name in NORMS}
    head["mtp.fc.weight"] = 0.2 * torch.randn(width, 2 * width, generator=dice)

    def with_head(tensors):
        parts = {name.partition(f"layers.{index}.")[2]: tensor for name, tensor in tensors.items()}
        return tensors | head | {f"mtp.layers.0.{part}": -tensor for part, tensor in parts.items() if part}

    edit_tensors(folder, with_head)
    return model, index


class HeadReference:
    """vLLM's definition, on transformers' own decoder layer. It has no cache, and computes each sequence whole."""

    def __init__(self, folder, model, index):
        self.model, self.tensors = model, load_file(folder / "model.safetensors")
        self.layer = copy.deepcopy(model.model.layers[index])
        for parameter in self.layer.parameters():
            parameter.data = -parameter.data

    def norm(self, name, x):
        gain = 1 + self.tensors[f"mtp.{name}.weight"]
        return gain * x * (x.square().mean(-1, keepdim=True) + self.model.config.rms_norm_eps).rsqrt()

    def last_hidden(self, hidden, next_tokens):
        embedded = self.model.model.embed_tokens(torch.tensor(next_tokens))
        both = torch.cat([self.norm("pre_fc_norm_embedding", embedded), self.norm("pre_fc_norm_hidden", hidden)], -1)
        x, length = (both @ self.tensors["mtp.fc.weight"].T)[None], len(next_tokens)
        positions = torch.arange(length)[None]
        if self.model.config.model_type != "qwen3_next":  # The others' RoPE has three axes.
            positions = positions.expand(3, 1, length)
        causal = torch.full((1, 1, length, length), -torch.inf).triu(1)
        x = self.layer(x, position_embeddings=self.model.model.rotary_emb(x, positions), attention_mask=causal)
        return self.norm("norm", x[0, -1:])

    def guess(self, tokens, count):
        """The logits of each guess after `tokens`."""
        hidden, tokens, logits = self.model.model(torch.tensor([tokens[:-1]])).last_hidden_state[0], list(tokens), []
        for _ in range(count):
            hidden = torch.cat([hidden, self.last_hidden(hidden, tokens[1:])])
            logits.append(self.model.lm_head(hidden[-1]))
            tokens.append(int(logits[-1].argmax()))
        return logits


@on_both("family", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"], sample=1)
@torch.no_grad()
def test_the_logits_of_every_guess_match_the_reference(tmp_path, device, family):
    reference = HeadReference(tmp_path, *write_with_head(tmp_path, family))
    prompt, new_tokens, guesses = random_ids(60), 10, 3
    (result,) = plait.Generator(tmp_path).generate([prompt], max_new_tokens=new_tokens, eos_token_id=[])
    expected, done = [], 1
    while done < new_tokens - 1:
        logits = reference.guess(prompt + result.tokens[:done], min(guesses, new_tokens - 1 - done))
        right = [int(row.argmax()) == token for row, token in zip(logits, result.tokens[done:], strict=False)]
        expected += logits
        done += 1 + [*right, False].index(False)

    for prefill_chunk in (512, 25):
        command = [PROGRAM, tmp_path, device, *map(str, [prefill_chunk, new_tokens, guesses, *prompt])]
        output = bytearray(subprocess.run(command, check=True, capture_output=True).stdout)
        logits = torch.frombuffer(output, dtype=torch.float32).view(-1, len(expected[0]))
        torch.testing.assert_close(logits, torch.stack(expected), atol=2e-4, rtol=0)


@on_both("limits", [{}, {"prefill_chunk": 9, "max_batch_size": 2}, {"weight_dtype": "int4"}], sample=0)
def test_results_are_the_same(tmp_path, device, limits):
    if device == "cuda" and "weight_dtype" in limits:
        pytest.skip("a GPU rounds the activations that meet quantised weights, which magnifies any difference")
    write_with_head(tmp_path, "qwen3_5_text")
    plain, generator = plait.Generator(tmp_path, **limits), plait.Generator(tmp_path, draft_model="mtp", **limits)
    prompts = [random_ids(1), random_ids(40), random_ids(75)]
    few = {"sequence_bias": [[[token], 20.0] for token in range(3, 6)], "max_new_tokens": 50}
    for rules in [{}, {"do_sample": True, "seed": 1, "num_return_sequences": 2}, {"prompt_lookup_num_tokens": 3}]:
        expected = plain.generate(prompts, **few, **rules)
        for guesses in (None, 3):
            results = generator.generate(prompts, num_assistant_tokens=guesses, **few, **rules)
            assert_same_results(device, results, expected)
    assert 0 < generator.stats().accepted_tokens < generator.stats().guessed_tokens
    assert generator.log_probs(prompts[1:]) == plain.log_probs(prompts[1:])


def test_cuda_replayed_steps_guess_as_the_cpus_do(tmp_path):
    write_with_head(tmp_path, "qwen3_5_text")
    options = {"sequence_bias": [[[3], 20.0], [[4], 20.0]], "max_new_tokens": 24, "num_assistant_tokens": 2}

    def progress(device):
        generator = plait.Generator(tmp_path, draft_model="mtp", device=device)
        (result,) = generator.generate([random_ids(5)], **options)
        return result.tokens, generator.stats().accepted_tokens, generator.stats().guessed_tokens

    _, accepted, guessed = expected = progress("cpu")
    assert progress("cuda") == expected
    assert 0 < accepted < guessed


def test_a_checkpoint_without_a_head_is_refused(tmp_path):
    with pytest.raises(plait.CheckpointError, match="has no MTP head to draft with"):
        plait.Generator(write_model(tmp_path, "qwen3_5_text"), draft_model="mtp")
