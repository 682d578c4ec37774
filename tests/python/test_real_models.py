"""Published models, against transformers."""

import math
from pydoc_data.topics import topics

import pytest
from transformers import AutoTokenizer

import plait
from reference import Reference

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The capital of France is", "In  1969, 3 men flew to the Moon 🌕 (naïvely).\n\n\tdef f(x):"]


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_greedy_text_and_log_probs(hub_model, name):
    generator = plait.Generator(hub_model(name), weight_dtype="f32", kv_dtype="f32")
    reference, tokenizer = Reference(name), AutoTokenizer.from_pretrained(name)
    cases = [(text, tokenizer.encode(text)) for text in TEXTS]
    if name == SMOLLM2:
        chat = [{"role": "user", "content": "Why is the sky blue?"}]
        cases.append((chat, tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]))

    for result, (_, ids) in zip(generator.generate([case[0] for case in cases], max_new_tokens=20), cases, strict=True):
        assert result.prompt_tokens == ids
        assert result.tokens == reference.generate(ids, max_new_tokens=20, do_sample=False)
        assert result.text == tokenizer.decode(result.tokens, skip_special_tokens=True)
        expected = reference.log_probs(ids + result.tokens)
        assert generator.log_probs([ids])[0] + result.log_probs == pytest.approx(expected, abs=1e-3)


def test_int8_raises_perplexity_by_under_one_percent(hub_model):
    tokenizer = AutoTokenizer.from_pretrained(hub_model(SMOLLM2))
    passages = [tokenizer.encode(topics[topic])[:512] for topic in ("assignment", "exceptions", "import", "types")]

    def perplexity(weight_dtype):
        scores = [x for row in plait.Generator(SMOLLM2, weight_dtype=weight_dtype).log_probs(passages) for x in row]
        assert len(scores) > 1800
        return math.exp(-sum(scores) / len(scores))

    assert perplexity("int8") < 1.01 * perplexity("f32")
