"""A draft model saves steps and changes nothing else."""

import subprocess
import sys

import pytest
import torch

import plait
from adapters import write_adapter
from checkpoints import copy_model, edit_tensors, random_ids, write_model
from devices import on_both
from reference import Reference, assert_same_results
from tiny_configs import VOCAB_SIZE
from vocabularies import forcing, write_byte_level, write_sentencepiece

ENDLESS = {"eos_token_id": []}
# So few tokens are likely that even an unrelated draft is often right, and often wrong.
FEW = {"sequence_bias": [[[token], 20.0] for token in range(3, 6)], "max_new_tokens": 70}
RULES = [
    {},
    {"no_repeat_ngram_size": 5, "repetition_penalty": 1.3, "top_logprobs": 2},
    {"do_sample": True, "seed": 1, "temperature": 3.0, "top_p": 0.9},
    {"do_sample": True, "seed": 2, "num_return_sequences": 3},
    {"prompt_lookup_num_tokens": 4},
]


def acceptance(generator):
    return generator.stats().accepted_tokens / generator.stats().guessed_tokens


@on_both(
    "family,draft_family",
    [("llama", "gpt2"), ("gemma3_text", "lfm2"), ("qwen3_5_text", "gemma3_text"), ("lfm2", "qwen3_5_text")],
    sample=0,
)
@pytest.mark.parametrize("limits", [{}, {"prefill_chunk": 7, "max_batch_size": 3}, {"kv_memory": 14}])
def test_results_are_the_same(tmp_path, device, family, draft_family, limits):
    model, draft = write_model(tmp_path / "model", family), write_model(tmp_path / "draft", draft_family)
    plain = plait.Generator(model)
    if "kv_memory" in limits:
        limits = {"kv_memory": limits["kv_memory"] * 64 * plain.info.kv_bytes_per_token}
    generator = plait.Generator(model, draft_model=draft, **limits)
    prompts = [random_ids(length, length) for length in (1, 31, 50)]
    for rules in RULES:
        expected = plain.generate(prompts, **FEW, **rules)
        for guesses in (None, 1, 6):
            results = generator.generate(prompts, num_assistant_tokens=guesses, **FEW, **rules)
            assert_same_results(device, results, expected)
    assert 0 < acceptance(generator) < 1


@on_both("family", ["qwen3_5_text", "llama"], sample=1)
def test_a_short_run_with_a_draft_equals_transformers(tmp_path, family):
    model, draft = write_model(tmp_path / "model", family), write_model(tmp_path / "draft")
    generator, options = plait.Generator(model, draft_model=draft), FEW | {"max_new_tokens": 12}
    (result,) = generator.generate([random_ids(9)], num_assistant_tokens=3, **options)
    assert result.tokens == Reference(model).generate(random_ids(9), **options)
    assert 0 < acceptance(generator) < 1


def quantised_like_a_draft(folder, **options):
    """A target whose draft computes just what it does, so that any wrong guess is a fault in drafting."""
    return plait.Generator(folder, weight_dtype="int4", draft_model=folder, **options)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2", "qwen3_5_text"])
@pytest.mark.parametrize("rules", RULES[:4])
def test_a_model_guesses_all_of_its_own_tokens(tmp_path, family, rules):
    generator = quantised_like_a_draft(write_model(tmp_path, family))
    prompts = [random_ids(40), random_ids(70), random_ids(3, 1)]
    for _ in range(2):  # The second time, from cached prefixes.
        generator.generate(prompts, num_assistant_tokens=5, max_new_tokens=49, **ENDLESS, **rules)
    assert acceptance(generator) == 1
    assert generator.stats().steps <= 2 * 16


def test_a_draft_keeps_to_the_grammar(tiny):
    generator, options = quantised_like_a_draft(tiny), {"regex": "[a-f]{20}[0-9]{20}", "do_sample": True, "seed": 3}
    expected = generator.generate("Go", num_assistant_tokens=0, **options)
    assert generator.stats().guessed_tokens == 0
    assert generator.generate("Go", num_assistant_tokens=4, **options) == expected
    assert acceptance(generator) == 1


@on_both("sizes", [(VOCAB_SIZE, VOCAB_SIZE + 70), (VOCAB_SIZE + 70, VOCAB_SIZE)], sample=0)
def test_vocabularies_may_be_padded_differently(tmp_path, device, sizes):
    model, draft = (write_byte_level(write_model(tmp_path / str(size), vocab_size=size)) for size in sizes)
    prompts = [[sizes[0] - 1, 5, 6], [7]]
    generator = plait.Generator(model, draft_model=draft)
    for options in [{"repetition_penalty": 1.2}, {"regex": "[a-c]{30}"}]:
        options |= {"max_new_tokens": 40}
        expected = plait.Generator(model).generate(prompts, **options)
        assert_same_results(device, generator.generate(prompts, num_assistant_tokens=3, **options), expected)
    assert acceptance(generator) > 0


@on_both("first", [100, 69_000], sample=0)
def test_a_large_vocabulary_is_trimmed_only_where_the_text_does_not_go(tmp_path, first):
    generator = quantised_like_a_draft(write_model(tmp_path, vocab_size=70_000))
    tokens = list(range(first, first + 20))
    bias = [[[token], 30.0] for token in tokens]
    generator.generate(
        [tokens], sequence_bias=bias, suppress_tokens=[69_999], num_assistant_tokens=4, max_new_tokens=30
    )
    assert acceptance(generator) == 1


def test_a_draft_with_a_short_context_stops_guessing(tiny, tmp_path):
    generator = plait.Generator(tiny, draft_model=write_model(tmp_path, "gpt2", n_positions=40))
    expected = plait.Generator(tiny).generate([random_ids(20)], **FEW)
    assert generator.generate([random_ids(20)], num_assistant_tokens=3, **FEW) == expected
    assert 0 < generator.stats().guessed_tokens < 3 * 20


def test_a_draft_that_overflows_fails_no_request(tiny, folder):
    edit_tensors(folder, lambda tensors: tensors | {"model.norm.weight": tensors["model.norm.weight"] * torch.inf})
    generator = plait.Generator(tiny, draft_model=folder)
    assert generator.generate("a", num_assistant_tokens=3, **FEW) == plait.Generator(tiny).generate("a", **FEW)


def test_beams_and_scores_go_without_the_draft(tiny):
    generator, plain = plait.Generator(tiny, draft_model=tiny), plait.Generator(tiny)
    assert generator.generate("ab", num_beams=3, **FEW) == plain.generate("ab", num_beams=3, **FEW)
    assert generator.log_probs("abc") == plain.log_probs("abc")
    assert generator.stats().guessed_tokens == 0


def test_drafts_that_cannot_work_are_refused(tiny, tiny_t5, tmp_path):
    other_tokens = write_sentencepiece(copy_model(tiny, tmp_path / "other"))
    for model, draft, message in [
        (tiny, other_tokens, "must have the model's tokenizer, but its token"),
        (tiny, tiny_t5, "the draft is a t5 model"),
        (tiny_t5, tiny, "the target is a t5 model"),
        (tiny, "mtp", "needs Qwen3.5 or Qwen3-Next, got a llama model"),
    ]:
        with pytest.raises(ValueError, match=message):
            plait.Generator(model, draft_model=draft)
    with pytest.raises(plait.CheckpointError, match="draft_model: model not found"):
        plait.Generator(tiny, draft_model=tmp_path / "absent")


@pytest.mark.parametrize(("has_draft", "beams"), [(False, 1), (True, 2)])
def test_a_length_that_nothing_uses_gets_a_warning(tiny, has_draft, beams):
    generator = plait.Generator(tiny, draft_model=tiny if has_draft else None)
    with pytest.warns(UserWarning, match="num_assistant_tokens has no effect"):
        generator.generate("a", num_assistant_tokens=5.0, num_beams=beams, max_new_tokens=2)


def test_a_wrong_guess_that_overflows_the_model_fails_no_request(tiny, folder):
    prompt = [5, 6, 9]
    (expected,) = plait.Generator(tiny).generate([prompt], max_new_tokens=70)
    unused = sorted(set(range(VOCAB_SIZE)) - {*prompt, *expected.tokens})

    def spoil(tensors):
        tensors["model.embed_tokens.weight"][unused] = torch.nan
        return tensors

    edit_tensors(folder, spoil)
    generator = plait.Generator(folder, draft_model=write_model(folder / "draft", "gpt2"))
    assert generator.generate([prompt], num_assistant_tokens=3, max_new_tokens=70) == [expected]
    with pytest.raises(plait.Error, match="not finite"):
        generator.generate([prompt], num_assistant_tokens=3, **forcing(prompt, [4, 4, unused[0], 4, 4, 4]))


def test_a_draft_that_is_not_worth_running_leaves_prompt_lookup_alone(tiny):
    prompt = list(range(3, 203))
    pieces = [token for first in range(190, 60, -10) for token in prompt[first : first + 5]]
    generator = plait.Generator(tiny, draft_model=tiny)
    (result,) = generator.generate([prompt], prompt_lookup_num_tokens=10, **forcing(prompt, pieces))
    assert result.tokens == pieces
    assert generator.stats().accepted_tokens >= len(pieces) // 3


@on_both(sample=0)
def test_adapters_run_beside_a_draft(device, tiny, tmp_path):
    write_adapter(tmp_path, tiny)
    adapters = {"a": tmp_path}
    generator = plait.Generator(tiny, adapters=adapters, draft_model=tiny)
    expected = plait.Generator(tiny, adapters=adapters).generate("ab", adapter="a", **FEW)
    assert_same_results(device, generator.generate("ab", adapter="a", num_assistant_tokens=3, **FEW), expected)
    assert acceptance(generator) > 0


@pytest.mark.parametrize("ranks", [[], ["--ranks=2"]])
def test_the_command_line(tiny, ranks):
    def run(*flags):
        command = [sys.executable, "-m", "plait", "generate", tiny, "Hello", "--max-new-tokens=30", *ranks, *flags]
        return subprocess.run(command, check=True, capture_output=True).stdout

    assert run("--draft-model", tiny, "--num-assistant-tokens=3") == run()
