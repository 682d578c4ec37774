"""Transformer-base, UnifiedTransformer and UNIMO, which transformers lacks, against their definitions."""

import math
import random
import subprocess
from pathlib import Path

import pytest

from devices import on_both
from paddle_models import VOCABULARY, PrefixModel, TransformerBase
from reference import assert_same_beams
from test_beams import search_by_definition
from test_families import TOLERANCE, load

DICE = random.Random(0)
PROMPT, TARGET = ([*DICE.choices(range(VOCABULARY), k=length), 0, 7] for length in (45, 35))
TYPES, ROLES = ([*DICE.choices(range(count), k=len(PROMPT) - 1), count - 1] for count in (3, 5))
BANNED = [0, 1, 4]
BEAMS = {"num_beams": 3, "max_new_tokens": 8, "eos_token_id": 2, "diversity_rate": 0.1, "length_penalty_alpha": 0.6}


def assert_scores_equal(generator, model):
    expected = model.next_log_probs(PROMPT, TARGET[:-1])[range(len(TARGET)), TARGET].tolist()
    assert generator.log_probs([PROMPT], [TARGET])[0] == pytest.approx(expected, abs=TOLERANCE)


@on_both("weight_sharing", [True, False], sample=1)
def test_transformer_base(tmp_path, weight_sharing):
    model, generator = TransformerBase(tmp_path, weight_sharing=weight_sharing), load(tmp_path)
    assert_scores_equal(generator, model)
    expected = search_by_definition(lambda tokens: model.next_log_probs(PROMPT, tokens)[-1], **BEAMS)
    assert_same_beams(generator.submit(PROMPT, num_return_sequences=3, **BEAMS).result(), expected)
    assert generator.submit(PROMPT, sequence_bias=[[[1], 1000.0]]).result().tokens == [1]  # its EOS


@on_both(
    "family,config,labels",
    [
        ("unified_transformer", {}, {}),
        ("unified_transformer", {"role_type_size": 5}, {"token_type_ids": TYPES}),
        ("unified_transformer", {"role_type_size": 5}, {"token_type_ids": TYPES, "role_ids": ROLES}),
        ("unimo", {}, {"token_type_ids": TYPES}),
    ],
)
def test_prefix_language_models(tmp_path, family, config, labels):
    model = PrefixModel(tmp_path, family, **config)
    generator = load(tmp_path, prefill_chunk=7)  # which must not cut the context
    assert_scores_equal(generator, model)

    def allowed(tokens):
        scores = model.next_log_probs(PROMPT, tokens, **labels)[-1]
        scores[BANNED] = -math.inf
        return scores

    tempting = [[[token], 1000.0] for token in BANNED]
    result = generator.submit(PROMPT, num_return_sequences=3, sequence_bias=tempting, **BEAMS, **labels).result()
    assert_same_beams(result, search_by_definition(allowed, **BEAMS))
    assert generator.stats().reused_tokens == 0


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ({"token_type_ids": [0]}, "one entry for each"),
        ({"token_type_ids": [0, 3]}, "from 0 to 2"),
        ({"role_ids": [0, 0]}, "role_ids needs"),
    ],
)
def test_bad_labels(tmp_path, labels, words):
    PrefixModel(tmp_path, "unimo")
    with pytest.raises(ValueError, match=words):
        load(tmp_path).generate([[5, 6]], **labels)


def translate(folder, *arguments):
    program = Path(__file__).parents[2] / "build/dev/tests/cpp/translate"
    return subprocess.run([program, *arguments], cwd=folder, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8", " \n"), ("utf-8", "\r"), ("utf-8-sig", "\r\n")]
)
def test_the_cpp_example_translates_a_file(tmp_path, encoding, newline):
    TransformerBase(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 6}')
    # The fullwidth letter's first byte is that of a byte order mark.
    words = ["<s>", "<e>", "<unk>", *(f"\uff57{id}@@" for id in range(3, VOCABULARY))]
    sentences = [words[3], f"{words[5]} strange  {words[9]}", "", f"{words[7]} " * 300]
    (tmp_path / "vocabulary").write_bytes((newline.join(words) + newline).encode(encoding))
    (tmp_path / "input").write_bytes(newline.join(sentences).encode(encoding))
    process = translate(tmp_path, ".", "vocabulary", "input")
    assert process.stdout.startswith("4 sentences")

    results = load(tmp_path).generate([[3, 1], [5, 2, 9, 1], [7] * 119 + [1], [2, 1]], num_beams=4)
    first, second, last, unknown = (" ".join(words[id] for id in result.tokens if id != 1) for result in results)
    assert first != unknown
    assert (tmp_path / "predict.txt").read_text().splitlines() == [first, second, "", last]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("{tiny} vocabulary input output", "needs an encoder"),
        (". vocabulary . output", "cannot read ."),
        (". vocabulary wide output", "wide is not UTF-8"),
        (". output input output", "same file"),
        (". vocabulary input output many", "BATCH is 1 or more"),
    ],
)
def test_the_cpp_example_keeps_the_output_if_it_cannot_start(tmp_path, tiny, arguments, words):
    TransformerBase(tmp_path)
    for name, encoding in {"vocabulary": "utf-8", "input": "utf-8", "output": "utf-8", "wide": "utf-16"}.items():
        (tmp_path / name).write_text("<unk>\n", encoding=encoding)
    process = translate(tmp_path, *(argument.format(tiny=tiny) for argument in arguments.split()))
    assert process.returncode != 0
    assert words in process.stderr
    assert (tmp_path / "output").read_text() == "<unk>\n"
