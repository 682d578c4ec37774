"""How much state a sequence holds, and how much of it a later request reuses."""

import bisect

import pytest

import plait
from checkpoints import random_ids, write_model
from devices import on_both
from reference import assert_same_results
from tiny_configs import HYBRIDS

PAGE, WINDOW = 32, 512  # tokens
LONG = {"max_position_embeddings": 12 * WINDOW}
ENDLESS = {"eos_token_id": []}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """With the window of the smaller real models, and five windowed layers to each other one."""
    layers = {"num_hidden_layers": 6, "layer_types": None, "sliding_window": WINDOW}
    return write_model(tmp_path_factory.mktemp("gemma"), "gemma3_text", **layers, **LONG)


def test_a_sequence_of_ten_windows_holds_little_more_than_its_layers_can_see(gemma):
    generator = plait.Generator(gemma)
    generator.generate([[5]], max_new_tokens=10 * WINDOW, **ENDLESS)
    seen_tokens = (10 * WINDOW + 5 * WINDOW) / 6  # for each layer, on average
    assert 1 <= generator.stats().peak_kv_bytes / (seen_tokens * generator.info.kv_bytes_per_token) < 1.05


@on_both(sample=0)
def test_a_prompt_fits_in_a_budget_that_could_not_hold_all_its_tokens(device, gemma):
    prompt, roomy = random_ids(10 * WINDOW), plait.Generator(gemma)
    tight = plait.Generator(gemma, kv_memory=len(prompt) * roomy.info.kv_bytes_per_token // 3, prefill_chunk=128)
    assert_same_results(device, *(each.generate([prompt], max_new_tokens=40) for each in (tight, roomy)))


@on_both("family", [*HYBRIDS, "llama"], sample=0)
@pytest.mark.parametrize("prompt_length", [5, 32, 33, 700])
@pytest.mark.parametrize("answer_length", [1, 27, 150])
def test_a_second_turn_computes_its_new_tokens_and_at_most_a_page(
    tmp_path, device, family, prompt_length, answer_length
):
    generator = plait.Generator(write_model(tmp_path, family, **LONG))
    history = random_ids(prompt_length)
    history += generator.generate([history], max_new_tokens=answer_length, **ENDLESS)[0].tokens
    # A template may repeat the answer, or replace it, as those do that drop a model's reasoning.
    for seed, kept in enumerate([history, history[:prompt_length]], 1):
        prompt, before = kept + random_ids(20, seed), generator.stats().computed_tokens
        result = generator.generate([prompt], max_new_tokens=1)
        assert generator.stats().computed_tokens - before <= 20 + PAGE
        assert_same_results(device, result, plait.Generator(tmp_path).generate([prompt], max_new_tokens=1))


@pytest.mark.parametrize("family", HYBRIDS)
@pytest.mark.parametrize("past_a_page", [0, 2, 9, 31])
def test_a_second_turn_may_replace_the_end_of_the_first_prompt(tmp_path, family, past_a_page):
    """The budget is too small to keep all that falls behind a window."""
    first, roomy = random_ids(15 * PAGE + past_a_page), plait.Generator(write_model(tmp_path, family, **LONG))
    generator = plait.Generator(tmp_path, kv_memory=40 * PAGE * roomy.info.kv_bytes_per_token)
    generator.generate([first], max_new_tokens=10 * PAGE, **ENDLESS)
    (result,) = generator.generate([first[:-9] + random_ids(20, 1)], max_new_tokens=1)
    assert result.cached_tokens > len(first) - 9 - PAGE


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_shared_system_prompt_is_computed_at_most_twice(tmp_path, family):
    generator, system = plait.Generator(write_model(tmp_path, family, **LONG)), random_ids(10 * PAGE)
    for seed in range(1, 6):
        generator.generate([system + random_ids(100, seed)], max_new_tokens=1)
    assert generator.stats().computed_tokens <= 2 * len(system) + 5 * 100


@pytest.mark.parametrize("family", HYBRIDS)
def test_the_least_budget_that_admits_a_request_completes_it(tmp_path, family):
    roomy, prompt = plait.Generator(write_model(tmp_path, family)), random_ids(20) * 3

    def load(budget):
        return plait.Generator(tmp_path, kv_memory=budget, prefill_chunk=40, threads=1)

    def admits(budget, options):
        try:
            load(budget).submit(prompt, **options).cancel()
        except ValueError:
            return False
        return True

    for options in [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 5}]:
        options |= {"max_new_tokens": 70} | ENDLESS
        least = bisect.bisect(range(2**22), False, key=lambda budget: admits(budget, options))
        assert load(least).generate([prompt], **options) == roomy.generate([prompt], **options)
