"""Each engine's way to translate a list of sentences, from ids to ids. A worker imports only its own engine."""

import json
import time
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from bench.generate.translation.models import BEAMS, Sentence


class Translator:
    """All end a search once as many sequences as beams have ended, which is the only way that CTranslate2 has."""

    version: str

    def describe(self) -> str:
        return self.version

    def translate(self, sentences: list[Sentence]) -> list[list[int]]:
        """The best beam of each, with its EOS."""
        raise NotImplementedError

    def timed(self, sentences: list[Sentence]) -> tuple[list[list[int]], float]:
        started = time.perf_counter()
        return self.translate(sentences), time.perf_counter() - started


class Plait(Translator):
    def __init__(self, checkpoint: Path, weights: str, threads: int, batch: int, workers: int) -> None:
        import plait

        self.version = f"Plait {plait.__version__}"
        self._generator = plait.Generator(
            checkpoint, weight_dtype=weights, threads=threads, max_batch_size=batch * BEAMS
        )

    def translate(self, sentences: list[Sentence]) -> list[list[int]]:
        requests = [
            self._generator.submit(ids, num_beams=BEAMS, early_stopping=True, min_new_tokens=least, max_new_tokens=most)
            for ids, least, most in sentences
        ]
        return [request.result().tokens for request in requests]


class CTranslate2(Translator):
    def __init__(self, checkpoint: Path, weights: str, threads: int, batch: int, workers: int) -> None:
        from bench.generate.engines.ctranslate2 import convert, ctranslate2  # type: ignore[attr-defined]

        self.version = f"CTranslate2 {ctranslate2.__version__}"
        compute_type = {"f32": "float32", "int8": "int8"}[weights]
        folder = convert(checkpoint, compute_type)
        self._translator = ctranslate2.Translator(
            str(folder), compute_type=compute_type, inter_threads=workers, intra_threads=threads // workers
        )
        self._tokens = json.loads((folder / "shared_vocabulary.json").read_bytes())
        self._ids = {token: id for id, token in enumerate(self._tokens)}
        self._batch = batch

    def translate(self, sentences: list[Sentence]) -> list[list[int]]:
        futures: dict[int, Any] = {}
        for (least, most), group in _by_limits(sentences):
            sources = [[self._tokens[id] for id in sentences[index].ids] for index in group]
            started = self._translator.translate_batch(
                sources,
                max_batch_size=self._batch,  # With this set, it sorts by length.
                asynchronous=True,
                beam_size=BEAMS,
                min_decoding_length=least,
                max_decoding_length=most,
                return_end_token=True,
            )
            futures.update(zip(group, started, strict=True))
        return [[self._ids[token] for token in futures[index].result().hypotheses[0]] for index in sorted(futures)]


class Transformers(Translator):
    def __init__(self, checkpoint: Path, weights: str, threads: int, batch: int, workers: int) -> None:
        import torch
        import transformers

        self.version = f"transformers {transformers.__version__} on PyTorch {torch.__version__}"
        torch.set_num_threads(threads)
        self._model: Any = transformers.AutoModelForSeq2SeqLM.from_pretrained(checkpoint, dtype=torch.float32)
        self._batch = batch

    def translate(self, sentences: list[Sentence]) -> list[list[int]]:
        import torch
        from torch.nn.utils.rnn import pad_sequence

        outputs: dict[int, list[int]] = {}
        pad, eos = self._model.config.pad_token_id, self._model.config.eos_token_id
        for (least, most), group in _by_limits(sentences):
            for batch in (group[first : first + self._batch] for first in range(0, len(group), self._batch)):
                ids = pad_sequence([torch.tensor(sentences[index].ids) for index in batch], True, pad)
                rows = self._model.generate(
                    ids,
                    attention_mask=ids != pad,
                    num_beams=BEAMS,
                    early_stopping=True,
                    min_new_tokens=least,
                    max_new_tokens=most,
                )
                for index, row in zip(batch, rows[:, 1:].tolist(), strict=True):
                    outputs[index] = row[: row.index(eos) + 1] if eos in row else row
        return [outputs[index] for index in sorted(outputs)]


def _by_limits(sentences: list[Sentence]) -> Iterator[tuple[tuple[int, int], list[int]]]:
    """The indices of the sentences that share their limits, longest first."""
    order = sorted(
        range(len(sentences)), key=lambda index: (sentences[index][1:], len(sentences[index].ids)), reverse=True
    )
    return ((limits, list(group)) for limits, group in groupby(order, key=lambda index: sentences[index][1:]))
