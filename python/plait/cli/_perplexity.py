"""`plait perplexity`: how well a model predicts a text, alone or beside a reference."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from plait._text_files import TextFile
from plait.cli import _flags
from plait.cli._escape import json_line
from plait.cli._loading import only_adapter
from plait.cli._terminal import counted, print_table, progress_bar


def perplexity(
    model: _flags.Model,
    *,
    input: Annotated[Path, _flags.flag(None, "FILE", "The text to predict.")],
    reference: Annotated[
        str | None, _flags.flag(None, "MODEL", "The model to compare with, as it is stored: usually the original.")
    ] = None,
    window: Annotated[
        int, typer.Option(min=4, metavar="N", help="Tokens read at a time. The second half of them are scored.")
    ] = 512,
    max_windows: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Score only this many windows, evenly spaced.")
    ] = None,
    encoding: _flags.Encoding = None,
    as_json: _flags.Json = False,
    revision: _flags.Revision = None,
    adapter: _flags.Adapter = None,
    weight_dtype: _flags.WeightDtype = "auto",
    kv_dtype: _flags.KvDtype = "auto",
    device: _flags.Device = "cpu",
    threads: _flags.Threads = None,
) -> None:
    """Measure a model's perplexity on a text, and with --reference, how far its predictions are from that model's."""
    from plait.generate._perplexity import Predictor, Scores, spread  # other commands start sooner without NumPy

    text = TextFile(input, encoding).text()
    with progress_bar("Loading") as show:
        load = partial(Predictor, device=device, threads=threads, on_progress=show)
        own = load(
            model, revision=revision, adapter=only_adapter(adapter), weight_dtype=weight_dtype, kv_dtype=kv_dtype
        )
        original = None if reference is None else load(reference)
    windows = own.windows(text, window)
    if not windows:
        raise ValueError(f"{input} has fewer than two tokens, so there is nothing to predict")
    if original and (original.info.vocab_size != own.info.vocab_size or original.windows(text, window) != windows):
        raise ValueError(f"{model} and {reference} have different vocabularies, so they cannot be compared")

    scores, chosen = Scores(), spread(windows, max_windows)
    with progress_bar("Scoring") as show:
        for done, each in enumerate(chosen):
            show(done, len(chosen))
            scores.add(each, own.logits(each), original.logits(each) if original else None)

    figures = scores.figures(compared=original is not None)
    if as_json:
        print(json_line(figures | {"weight_bytes": own.info.weight_bytes}), flush=True)
        return
    table = {
        "scored": f"{counted(scores.tokens, 'token')}, in {len(chosen):,} of {counted(len(windows), 'window')}",
        "weights": f"{own.info.weight_bytes / 1e6:,.0f} MB",
        "perplexity": f"{figures['perplexity']:.3f}",
    }
    if original:
        table |= {
            "reference's": f"{figures['reference_perplexity']:.3f}",
            "rise": f"{figures['perplexity_rise']:.2%}",
            "KL divergence": f"{figures['kl_divergence']:.5f}",
            "same top token": f"{figures['top_token_agreement']:.1%}",
        }
    print_table(table)
