"""Prompt lookup saves steps and changes nothing else."""

import pytest

import plait
from checkpoints import random_ids, write_model
from devices import on_both
from reference import assert_same_results
from vocabularies import forcing


def assert_lookup_changes_nothing(device, generator):
    # So few tokens that they recur, but not always in the same order.
    few = {"sequence_bias": [[[token], 20.0] for token in range(3, 9)], "max_new_tokens": 70}
    prompt = [3 + token % 6 for token in random_ids(40)]
    for options in [{}, {"no_repeat_ngram_size": 4, "repetition_penalty": 1.3}, {"do_sample": True, "seed": 1}]:
        expected = generator.generate([prompt], **few, **options)
        for tokens in (1, 10):
            results = generator.generate([prompt], prompt_lookup_num_tokens=tokens, **few, **options)
            assert_same_results(device, results, expected)
    assert 0 < generator.stats().accepted_tokens < generator.stats().guessed_tokens


@on_both("family", ["gpt2", "mistral", "gemma3_text", "lfm2", "t5", "bart"], sample=0)
def test_results_are_the_same(tmp_path, device, family):
    assert_lookup_changes_nothing(device, plait.Generator(write_model(tmp_path, family), weight_dtype="f32"))


@pytest.mark.parametrize("family", ["gpt2", "mistral", "gemma3_text", "lfm2", "t5", "bart"])
def test_quantised_results_have_the_same_bits(tmp_path, family):
    assert_lookup_changes_nothing("cpu", plait.Generator(write_model(tmp_path, family), weight_dtype="int8"))


@on_both(sample=0)
def test_copying_takes_few_steps_and_streams_every_token(generator):
    prompt = [*range(3, 63), 70]
    options = forcing(prompt, prompt[:50])
    request = generator.submit(prompt, prompt_lookup_num_tokens=10, **options)
    assert [token for chunk in request for token in chunk.tokens] == prompt[:50]
    assert generator.stats().steps <= 9


def test_copying_from_a_source(tiny_t5):
    generator, source = plait.Generator(tiny_t5), list(range(3, 60))
    options = forcing([9, 8], source[:50]) | {"decoder_input_ids": [9, 8]}
    assert generator.submit(source, prompt_lookup_num_tokens=10, **options).result().tokens == source[:50]
    assert generator.stats().steps <= 9


def test_an_end_among_the_guesses(generator):
    prompt = [*range(3, 63), 70]
    result = generator.submit(
        prompt, prompt_lookup_num_tokens=10, eos_token_id=12, **forcing(prompt, prompt[:50])
    ).result()
    assert (result.tokens, result.finish_reason) == (prompt[:10], "stop")
