"""Transformer-base, UnifiedTransformer and UNIMO, which transformers lacks, against their definitions."""

import math
import random
import subprocess
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("weight_sharing", [True, False])
def test_transformer_base(tmp_path, weight_sharing):
    model, generator = TransformerBase(tmp_path, weight_sharing=weight_sharing), load(tmp_path)
    assert_scores_equal(generator, model)
    expected = search_by_definition(lambda tokens: model.next_log_probs(PROMPT, tokens)[-1], **BEAMS)
    assert_same_beams(generator.submit(PROMPT, num_return_sequences=3, **BEAMS).result(), expected)
    assert generator.submit(PROMPT, sequence_bias=[[[1], 1000.0]]).result().tokens == [1]  # its EOS


@pytest.mark.parametrize(
    ("family", "config", "labels"),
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


def test_the_cpp_example_translates_a_file(tmp_path):
    TransformerBase(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 6}')
    words = ["<s>", "<e>", "<unk>", *(f"w{id}@@" for id in range(3, VOCABULARY))]
    (tmp_path / "vocabulary").write_text("\n".join(words) + "\n", encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "input").write_text("w5@@ strange  w9@@\n\n" + "w7@@ " * 300, encoding="utf-8-sig", newline="\r\n")
    program = Path(__file__).parents[2] / "build/dev/tests/cpp/translate"
    process = subprocess.run(
        [program, ".", "vocabulary", "input"], cwd=tmp_path, capture_output=True, text=True, check=True
    )

    results = load(tmp_path).generate([[5, 2, 9, 1], [7] * 119 + [1]], num_beams=4)
    first, last = (" ".join(words[id] for id in result.tokens if id != 1) for result in results)
    assert (tmp_path / "predict.txt").read_text().splitlines() == [first, "", last]
    assert process.stdout.startswith("3 sentences")
