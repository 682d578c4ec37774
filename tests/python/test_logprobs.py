"""The likeliest tokens at each position, and penalties that count the output alone."""

from collections import Counter

import pytest

import plait
from checkpoints import edit_json, random_ids
from devices import on_both

PROMPT = random_ids(70)
LENGTH = {"max_new_tokens": 12, "eos_token_id": []}


def assert_are_the_likeliest(top_logprobs, rows, count):
    expected = rows.topk(count)
    assert [[id for id, _ in top] for top in top_logprobs] == expected.indices.tolist()
    scores = [score for top in top_logprobs for _, score in top]
    assert scores == pytest.approx(expected.values.flatten().tolist(), abs=2e-4)


@on_both(
    "options",
    [
        {"do_sample": True, "seed": 1, "temperature": 3.0, "num_return_sequences": 3, "suppress_tokens": range(100)},
        {"num_beams": 3, "num_return_sequences": 3},
        {"prompt_lookup_num_tokens": 4, "encoder_repetition_penalty": 50.0},
    ],
    sample=1,
)
def test_top_logprobs_are_the_models_own(tiny, reference, options):
    generator = plait.Generator(tiny, kv_dtype="f32")
    (result,) = generator.generate([PROMPT], top_logprobs=5, **LENGTH, **options)
    (plain,) = plait.Generator(tiny, kv_dtype="f32").generate([PROMPT], **LENGTH, **options)
    assert (result.tokens, result.log_probs, plain.top_logprobs) == (plain.tokens, plain.log_probs, [])
    for sequence in result.sequences:
        assert_are_the_likeliest(sequence.top_logprobs, reference.next_log_probs(PROMPT, sequence.tokens[:-1]), 5)


@on_both(sample=0)
def test_the_prompt_is_scored_whole_and_computed_once(generator, reference):
    for _ in range(2):  # the second time, the prompt is in the cache
        request = generator.submit(PROMPT, prompt_logprobs=True, top_logprobs=3, **LENGTH)
        assert len([token for chunk in request for token in chunk.tokens]) == 12
        result = request.result()
        assert result.prompt_log_probs == pytest.approx(reference.log_probs(PROMPT), abs=2e-4)
        assert_are_the_likeliest(result.prompt_top_logprobs, reference.logits(PROMPT)[:-1].log_softmax(-1), 3)
        assert result.cached_tokens == 64
    assert generator.generate([[5]], prompt_logprobs=True, **LENGTH)[0].prompt_log_probs == []


def test_bad_requests_for_logprobs(generator, tiny_t5):
    for count in (-1, 129):
        with pytest.raises(ValueError, match=f"top_logprobs must be from 0 to 128, got {count}"):
            generator.generate("a", top_logprobs=count)
    with pytest.raises(ValueError, match="prompt_logprobs needs a model without an encoder"):
        plait.Generator(tiny_t5).generate("a", prompt_logprobs=True)


@on_both("frequency,presence", [(0.7, 0.0), (0.0, 1.5), (-0.4, 0.3)], sample=0)
def test_penalties_by_openais_formula(generator, reference, frequency, presence):
    favoured = PROMPT[:6]  # which must not count as having been written
    bias = [[[token], 8.0] for token in favoured]
    options = {"frequency_penalty": frequency, "output_presence_penalty": presence, "sequence_bias": bias}
    (result,) = generator.generate([PROMPT], max_new_tokens=40, eos_token_id=[], **options)
    for place, scores in enumerate(reference.next_log_probs(PROMPT, result.tokens[:-1])):
        scores[favoured] += 8
        for token, count in Counter(result.tokens[:place]).items():
            scores[token] -= count * frequency + presence
        assert result.tokens[place] == scores.argmax()
    assert result.tokens != generator.generate([PROMPT], max_new_tokens=40, sequence_bias=bias)[0].tokens


def test_a_checkpoint_cannot_set_what_transformers_would_ignore(folder, generator):
    edit_json(folder / "generation_config.json", frequency_penalty=-9.0, top_logprobs="many")
    assert plait.Generator(folder, kv_dtype="f32").generate([PROMPT], **LENGTH) == generator.generate(
        [PROMPT], **LENGTH
    )
