"""Outputs that are restricted to a schema, a pattern, a list or a grammar."""

import json
import random
import re

import jsonschema
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import plait
from checkpoints import edit_json, write_model
from devices import on_both
from processes import run_python
from reference import assert_same_results
from vocabularies import write_byte_level, write_sentencepiece

CHAT = [{"role": "user", "content": "the cat"}]
PERSON = {
    "type": "object",
    "properties": {
        "the name of the person": {"enum": ["Ann", "Zoë"]},
        "age": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["the name of the person", "age"],
    "additionalProperties": False,
}
LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -20, "exclusiveMaximum": 300},
    {"type": "integer", "multipleOf": 7, "minimum": 0, "maximum": 1000},
    {"type": "number", "minimum": 0.5, "maximum": 2.25},
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "string", "pattern": "^[a-f]{2}-[0-9]+$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uuid"},
    {"type": ["string", "null"], "maxLength": 3},
    {"enum": ["é", 'a "b"', "\n", 3, None, [1]]},
    {"const": {"k": "\\ ☃"}},
    {"$ref": "#/$defs/tree"},
    {},
]
TREE = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}


def random_schema(dice, depth=0):
    kind = dice.choice(["object", "array", "tuple", "map", "anyOf", "allOf"] + ["leaf"] * 5 * depth)
    inner = lambda: random_schema(dice, depth + 1)  # noqa: E731
    if kind == "leaf" or depth == 3:
        return dice.choice(LEAVES)
    if kind == "object":
        names = dice.sample(["a", "the cat", "ü", 'q"', "", "type"], dice.randint(1, 3))
        properties = {name: inner() for name in names}
        return {"type": "object", "properties": properties, "required": names[1:], "additionalProperties": False}
    return {
        "array": lambda: {"type": "array", "items": inner(), "minItems": dice.randint(0, 2), "maxItems": 3},
        "tuple": lambda: {"type": "array", "prefixItems": [inner(), inner()], "items": False},
        "map": lambda: {"type": "object", "additionalProperties": inner(), "maxProperties": 2},
        "anyOf": lambda: {"anyOf": [inner(), inner()]},
        "allOf": lambda: {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": dice.randint(3, 40)}]},
    }[kind]()


@pytest.fixture(scope="module")
def shared(tiny):
    return plait.Generator(tiny, kv_dtype="f32")


def test_a_thousand_samples_are_valid_or_say_that_they_were_cut(shared):
    dice = random.Random(0)
    closing = [[shared.tokenize(text)[-1:], 4.0] for text in '"]},']  # or a random model seldom ends a string
    schemas = [random_schema(dice) | {"$defs": {"tree": TREE}} for _ in range(125)]
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": 8, "max_new_tokens": 90, "sequence_bias": closing}
    requests = [shared.submit("the", json_schema=schema, seed=seed, **options) for seed, schema in enumerate(schemas)]
    finished = 0
    for schema, request in zip(schemas, requests, strict=True):
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker(["uuid"]))
        for sequence in request.result().sequences:
            if sequence.finish_reason != "length":
                validator.validate(json.loads(sequence.text))
                finished += 1
    assert finished > 800


@on_both()
def test_greedy_choices_are_the_models_best_that_fit(tiny, reference):
    generator = plait.Generator(tiny, kv_dtype="f32")
    digits = {generator.tokenize(digit)[-1] for digit in "06789"}
    prompt = generator.tokenize("the cat")
    (result,) = generator.generate([prompt], regex="[06-9]{12}")
    scores = reference.next_log_probs(prompt, result.tokens[:-1])
    assert result.tokens == [max(digits, key=row.__getitem__) for row in scores]
    assert result.log_probs == pytest.approx(reference.target_log_probs(prompt, result.tokens), abs=2e-4)
    assert (len(result.text), result.finish_reason) == (12, "stop")


def test_beams_find_every_choice_in_order_of_probability(shared, reference):
    choices = ["67", "68", "7", "890", "80"]
    prompt = shared.tokenize("the")
    options = {"num_beams": 5, "num_return_sequences": 5, "length_penalty": 0.0}
    (result,) = shared.generate([prompt], choices=choices, **options)
    likelihood = {text: sum(reference.target_log_probs(prompt, shared.tokenize(text)[1:])) for text in choices}
    assert [each.text for each in result.sequences] == sorted(choices, key=likelihood.get, reverse=True)


@on_both("family", ["llama", "gemma3_text", "lfm2"], sample=0)
def test_different_grammars_in_one_batch_give_the_same_results_as_alone(tmp_path, device, family):
    write_byte_level(write_model(tmp_path, family))
    formats = [
        {"json_schema": PERSON},
        {"regex": "(the cat|a hall|[6-9]{3}){9}"},
        {"grammar": 'start: "(" start ")" | "x"'},
        {},
    ]
    searches = [{}, {"do_sample": True, "seed": 3, "num_return_sequences": 3}, {"num_beams": 2}]
    calls = [format | search | {"max_new_tokens": 60, "top_logprobs": 2} for format in formats for search in searches]
    prompt = "the cat the cat a hall 678 976 88 " * 2
    # One token a step leaves no room for the forced ones.
    slow = plait.Generator(tmp_path, threads=1, prefill_chunk=1)
    alone = [slow.submit(prompt, **options).result() for options in calls]
    assert slow.stats().guessed_tokens == 0

    guessing = [options | ({} if "num_beams" in options else {"prompt_lookup_num_tokens": 5}) for options in calls]
    roomy = plait.Generator(tmp_path, threads=1)
    assert_same_results(device, [roomy.submit(prompt, **options).result() for options in guessing], alone)
    assert 0 < roomy.stats().accepted_tokens < roomy.stats().guessed_tokens

    tight = plait.Generator(tmp_path, kv_memory=14 * 32 * slow.info.kv_bytes_per_token)
    requests = [tight.submit(prompt, **options) for options in guessing]
    assert_same_results(device, [request.result() for request in requests], alone)


def test_forced_text_takes_one_step(generator):
    text = "the cat sat on the mat, and then"
    (result,) = generator.generate("a", choices=[text])
    assert result.text == text
    assert len(result.tokens) > 6
    assert generator.stats().steps <= 3


@pytest.mark.parametrize("family", ["llama", "t5", "bart"])
def test_the_text_matches_whatever_the_tokenizer_does_with_spaces(tmp_path, family):
    settings = {"clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True}
    write_sentencepiece(write_model(tmp_path, family), clean_up_tokenization_spaces=True, **settings)
    if family == "bart":
        edit_json(tmp_path / "generation_config.json", forced_bos_token_id=1, forced_eos_token_id=2)
    generator = plait.Generator(tmp_path)
    for prompt in ("", "the cat"):
        for text in ("the , cat .", " é ", "12"):
            request = generator.submit(prompt, choices=[text], max_new_tokens=30)
            assert "".join(chunk.text for chunk in request) == request.result().text == text
    assert generator.generate("the", regex="[ab]{50}", max_new_tokens=5)[0].finish_reason == "length"


def test_eos_comes_only_where_the_format_may_end(shared):
    (result,) = shared.generate("the", regex="[67]{3,9}", sequence_bias=[[[2], 100.0]])
    assert (len(result.text), result.tokens[-1], result.finish_reason) == (3, 2, "stop")
    assert shared.generate("the", choices=["", "a"], sequence_bias=[[[2], 100.0]])[0].tokens == [2]
    assert shared.generate("the", choices=["</s>"])[0].text == "</s>"  # as text, and not as that token


def test_a_schema_may_be_text_or_a_pydantic_model(shared):
    from pydantic import BaseModel

    class Light(BaseModel, extra="forbid"):
        on: bool

    assert shared.generate(CHAT, json_schema=json.dumps(PERSON)) == shared.generate(CHAT, json_schema=PERSON)
    Light.model_validate_json(shared.generate(CHAT, json_schema=Light)[0].message["content"])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, ValueError, "json_schema .*uniqueItems"),
        ({"json_schema": {"properties": {"a": {"not": {"type": "null"}}}}}, ValueError, '"not"'),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"minimum": 0}]}}, ValueError, "oneOf"),
        ({"json_schema": {"type": "string", "format": "colour"}}, ValueError, "colour"),
        ({"json_schema": {"$ref": "other.json"}}, ValueError, "other.json"),
        ({"json_schema": {"x-guidance": {"lenient": True}}}, ValueError, "x-guidance"),
        ({"json_schema": {"const": float("nan")}}, ValueError, "json_schema: "),
        ({"json_schema": "{"}, ValueError, "json_schema: it is not valid JSON"),
        ({"json_schema": "[" * 200 + "]" * 200}, ValueError, "must be an object"),
        ({"json_schema": '{"not": ' * 200 + "{}" + "}" * 200}, ValueError, "nested at most"),
        ({"json_schema": {"description": "x" * 1_000_000}}, ValueError, "at most 1,000,000 characters"),
        ({"json_schema": {"name": "a", "schema": {"type": "null"}}}, ValueError, "the schema that it holds"),
        ({"json_schema": int}, TypeError, "pydantic"),
        ({"regex": "(a"}, ValueError, "regex .*unclosed group"),
        ({"regex": "a(?=b)"}, ValueError, "look-around"),
        ({"regex": "a" * 20_001}, ValueError, "regex: it may have at most 20,000"),
        ({"regex": 5}, TypeError, "regex must be a str"),
        ({"choices": []}, ValueError, "choices: it must not be empty"),
        ({"choices": "yes"}, TypeError, "choices must be a list"),
        ({"choices": ["a", 1]}, TypeError, "each must be a str"),
        ({"grammar": "start: missing"}, ValueError, "grammar .*missing"),
        ({"grammar": 'start: "a\0"'}, ValueError, "NUL"),
        ({"regex": "a", "choices": ["a"]}, ValueError, "regex conflicts with choices"),
        ({"regex": "a", "sentences": True}, ValueError, "regex conflicts with sentences"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(shared, options, error, words):
    with pytest.raises(error, match=words):
        shared.generate([], **options)


@pytest.mark.parametrize(
    "format", ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"]
)
def test_the_formats_that_the_manual_lists_are_taken(shared, format):
    (result,) = shared.generate(CHAT, json_schema={"type": "string", "format": format}, max_new_tokens=2)
    assert result.text.startswith('"')


def test_a_format_that_fails_midway_spares_its_neighbours(shared):
    plain = {"max_new_tokens": 200, "eos_token_id": []}
    neighbour = shared.submit("the", **plain)
    with pytest.raises(ValueError, match="ban every token that the grammar allows"):
        shared.generate("the", regex="6667", suppress_tokens=shared.tokenize("7")[1:])
    assert neighbour.result() == shared.submit("the", **plain).result()


def test_long_chains_of_rules_do_not_overflow_the_stack(tiny):
    program = """
import sys, plait
generator, links = plait.Generator(sys.argv[1]), range(12_000)
chain = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in links} | {f"d{len(links)}": {}}
for options in [
    {"json_schema": {"$ref": "#/$defs/d0", "$defs": chain}},
    {"grammar": "start: r0\\n" + "".join(f"r{i}:r{i + 1}\\n" for i in range(8000)) + 'r8000: "c"'},
    {"grammar": "start: T0\\n" + "".join(f"T{i}:T{i + 1}\\n" for i in range(8000)) + 'T8000: "c"'},
    {"grammar": "start: " + "(" * 40_000 + '"a"' + ")" * 40_000},
    {"regex": "(" * 9000 + "a" + ")" * 9000},
]:
    try:
        generator.generate("the", max_new_tokens=3, **options)
    except ValueError as error:
        assert "cannot be enforced" in str(error), error
"""
    assert run_python(program + "print('alive')", tiny).strip() == "alive"


def test_a_real_model_spells_forced_text_as_its_tokenizer_does(hub_model):
    name = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    generator = plait.Generator(name, weight_dtype="int8")
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    for text in [
        '{"first_name": "Zoë", "addresses": [{"postal code": 12}], "isActive": true}',
        "naïve 日本語, d'accord",
    ]:
        (result,) = generator.generate("JSON:", choices=[text])
        assert result.text == text
        assert (
            result.tokens[:-2] == tokenizer.encode(text).ids[: len(result.tokens) - 2]
        )  # the last may be any that fit
    (result,) = generator.generate([{"role": "user", "content": "Describe Ann."}], json_schema=PERSON)
    assert re.fullmatch(r'{"the name of the person": "Ann", "age": \d+}', result.text)
