"""How well a model predicts a text, and how far its predictions are from another model's."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait import _native
from plait.generate._checkpoint.locate import locate
from plait.generate._tokenizer.loading import load_vocabularies

Logits = NDArray[np.float32]


class Window(NamedTuple):
    """Tokens that a model reads from an empty context. Those from index `first` on are scored."""

    tokens: list[int]
    first: int


class Cutter:
    """Cuts text into windows for one model."""

    def __init__(self, model: str, tokenizer: Path, *, has_encoder: bool) -> None:
        vocabularies = load_vocabularies(tokenizer)
        if vocabularies is None:
            raise ValueError(f"{model} has no tokenizer, so it cannot read a text")
        self._vocabulary = vocabularies.source
        plain, framed = (self._vocabulary.encode("a", add_special_tokens=each).ids for each in (False, True))
        start = framed.index(plain[0])
        # The special tokens that go before a context, and those that end an encoder's source.
        self.before: list[int] = framed[:start]
        self.after: list[int] = framed[start + len(plain) :] if has_encoder else []

    def windows(self, text: str, length: int) -> list[Window]:
        """The whole text, in windows of `length` tokens and a shorter last one. The second half of each is scored."""
        before, after = self.before, self.after
        ids = self._vocabulary.encode(text, add_special_tokens=False).ids
        step = length - len(before) - len(after)
        if step < 2:
            raise ValueError(f"a window of {length} tokens has no room for text beside the model's special tokens")
        windows = []
        for start in range(0, len(ids) - 1, step):
            own = ids[start : start + step]
            context = [*before, *own[: len(own) // 2], *after]
            windows.append(Window(context + own[len(own) // 2 :], len(context)))
        return windows


class Predictor:
    """A model that gives all its logits."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        adapter: str | None = None,
        weight_dtype: str = "auto",
        kv_dtype: str = "auto",
        device: str = "cpu",
        threads: int | None = None,
        on_progress: Callable[[int, int], None] | None = None,
    ) -> None:
        located = locate(model, revision, adapter)
        self._reader = _native.LogitReader(
            str(located.folder),
            weight_dtype=weight_dtype,
            kv_dtype=kv_dtype,
            device=device,
            threads=threads,
            adapter=None if located.adapter is None else str(located.adapter),
            on_progress=on_progress,
        )
        self.info = self._reader.info
        self.windows = Cutter(
            os.fspath(model), located.tokenizer, has_encoder=self.info.max_source_positions > 0
        ).windows

    def logits(self, window: Window) -> Logits:
        """A row for each scored token."""
        out = np.empty((len(window.tokens) - window.first, self.info.vocab_size), np.float32)
        self._reader.read(window.tokens, window.first, out)
        return out


def spread(windows: Sequence[Window], count: int | None) -> list[Window]:
    """At most `count` of the windows, evenly spaced."""
    count = min(count or len(windows), len(windows))
    return [windows[index * len(windows) // count] for index in range(count)]


@dataclass
class Scores:
    """Sums over the scored tokens."""

    tokens: int = 0
    loss: float = 0
    reference_loss: float = 0
    divergence: float = 0
    agreements: int = 0

    def add(self, window: Window, logits: Logits, reference: Logits | None = None) -> None:
        """Count one window."""
        for row, token in enumerate(window.tokens[window.first :]):
            log_probs = log_softmax(logits[row])
            self.tokens += 1
            self.loss -= float(log_probs[token])
            if reference is not None:
                expected = log_softmax(reference[row])
                self.reference_loss -= float(expected[token])
                self.divergence += float(np.sum(np.exp(expected) * (expected - log_probs), dtype=np.float64))
                self.agreements += int(expected.argmax() == log_probs.argmax())

    def figures(self, *, compared: bool) -> dict[str, float]:
        """The means, by the names that `plait perplexity --json` gives them."""
        figures = {"tokens": self.tokens, "perplexity": math.exp(self.loss / self.tokens)}
        if compared:
            figures |= {
                "reference_perplexity": math.exp(self.reference_loss / self.tokens),
                "perplexity_rise": math.expm1((self.loss - self.reference_loss) / self.tokens),
                "kl_divergence": self.divergence / self.tokens,
                "top_token_agreement": self.agreements / self.tokens,
            }
        return figures


def log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max()
    shifted -= np.float32(math.log(np.exp(shifted).sum(dtype=np.float64)))
    return shifted
