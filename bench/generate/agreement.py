"""Checks that every side runs the same model, before any is timed.

Greedy outputs part for good at the first near-tie, so they are not compared token for token. Instead transformers, in
f32, reads each output and says how far each token falls short of its own choice at that point.
"""

from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers
from torch.nn.utils import parametrize

from bench.generate.engines import Request


class _Widen(torch.nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.float()


class Reference:
    def __init__(self, checkpoint: Path) -> None:
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16)
        # Widening each weight as it is used spares a copy of the model while every side is in memory.
        for module in list(self._model.modules()):
            if hasattr(module, "weight"):
                parametrize.register_parametrization(module, "weight", _Widen(), unsafe=True)

    @torch.inference_mode()
    def shortfalls(self, answers: list[list[tuple[Request, list[int]]]]) -> list[float]:
        """The mean shortfall of each side's answers."""
        texts = list({(*request.prompt, *output) for side in answers for request, output in side})
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(text) for text in texts], batch_first=True)
        logits = self._model(ids[:, :-1]).logits
        gaps = dict(zip(texts, (logits.amax(-1) - logits.gather(-1, ids[:, 1:, None])[..., 0]).tolist(), strict=True))
        return [
            fmean(
                gap
                for request, output in side
                for gap in gaps[(*request.prompt, *output)][len(request.prompt) - 1 :][: len(output)]
            )
            for side in answers
        ]
