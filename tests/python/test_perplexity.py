"""`plait perplexity`, beside transformers."""

import json
import math

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from checkpoints import VOCAB_SIZE, copy_model, edit_tensors, write_model
from devices import on_both
from processes import call_plait, error_line
from reference import model_class

TEXT = "The quick brown fox jumps over the lazy dog.\nAnd then it sleeps, far from the river.\n"


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


def measure(*arguments):
    process = call_plait("perplexity", *arguments, "--json")
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def predictions(folder, window):
    """The scored tokens, and transformers' log-probabilities for them."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = model_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=torch.float64)
    start, ids = tokenizer.encode(""), tokenizer.encode(TEXT, add_special_tokens=False)
    tokens, rows = [], []
    for piece in torch.tensor(ids).split(window - len(start)):
        if len(piece) > 1:
            logits = model(torch.tensor([start + piece.tolist()])).logits[0].detach()
            tokens.append(piece[len(piece) // 2 :])
            rows.append(logits[len(start) + len(piece) // 2 - 1 : -1].log_softmax(-1))
    return torch.cat(tokens), torch.cat(rows)


@on_both()
def test_the_figures_equal_those_from_transformers(device, tiny, tmp_path, text_file):
    changed = copy_model(tiny, tmp_path / "changed")
    edit_tensors(
        changed, lambda tensors: {name: 0.5 * each if "down_proj" in name else each for name, each in tensors.items()}
    )
    (tokens, own), (_, original) = predictions(changed, 14), predictions(tiny, 14)
    own_loss, original_loss = (torch.nn.functional.nll_loss(each, tokens).item() for each in (own, original))
    figures = measure(changed, "--reference", tiny, "--input", text_file, "--window", 14, "--device", device)
    del figures["weight_bytes"]
    assert figures == pytest.approx(
        {
            "tokens": len(tokens),
            "perplexity": math.exp(own_loss),
            "reference_perplexity": math.exp(original_loss),
            "perplexity_rise": math.exp(own_loss - original_loss) - 1,
            "kl_divergence": (original.exp() * (original - own)).sum(-1).mean().item(),
            "top_token_agreement": (own.argmax(-1) == original.argmax(-1)).double().mean().item(),
        },
        rel=1e-4,
        abs=1e-5,
    )
    assert figures["kl_divergence"] > 1e-3


def test_how_the_file_was_saved_changes_nothing(tiny, tmp_path, text_file):
    (tmp_path / "windows.txt").write_text(TEXT, encoding="utf-16", newline="\r\n")
    saved = measure(tiny, "--input", tmp_path / "windows.txt", "--encoding", "utf-16")
    assert saved == measure(tiny, "--input", text_file)


def test_the_table_says_how_much_was_scored(tiny, text_file):
    flags = ("--window", 8, "--max-windows", 2, "--weight-dtype", "int4", "--reference", tiny)
    table = call_plait("perplexity", tiny, "--input", text_file, *flags).stdout
    assert "8 tokens, in 2 of " in table
    assert "KL divergence" in table


def test_an_encoder_reads_the_first_half(tiny_t5, text_file):
    figures = measure(tiny_t5, "--input", text_file, "--window", 21, "--max-windows", 1, "--reference", tiny_t5)
    assert (figures["tokens"], figures["kl_divergence"], figures["top_token_agreement"]) == (10, 0, 1)


def test_what_cannot_be_measured_is_refused(tiny, tmp_path, text_file):
    (tmp_path / "empty.txt").touch()
    assert "nothing to predict" in error_line(call_plait("perplexity", tiny, "--input", tmp_path / "empty.txt"))
    other = write_model(copy_model(tiny, tmp_path / "other"), vocab_size=VOCAB_SIZE + 1)
    assert "vocabularies" in error_line(call_plait("perplexity", tiny, "--input", text_file, "--reference", other))
