"""Finding a draft model, and checking that its token ids mean what the target's do."""

import os
from pathlib import Path

from plait._native import Error
from plait.generate._checkpoint.locate import Name, locate
from plait.generate._tokenizer.loading import Vocabularies, load_vocabularies

MTP = "mtp"
"""In place of a draft model's name, this asks for the checkpoint's own head for multi-token prediction."""

_COMPARED_TOKENS = 1000
# Models of one family often rename a few reserved tokens.
_MOST_DIFFERING = 0.05


def locate_draft(draft_model: Name | None) -> Path | None:
    """The folder or GGUF file of a draft, downloaded first if need be. None for none, and for an MTP head."""
    if draft_model is None or draft_model == MTP:
        return None
    if not isinstance(draft_model, str | os.PathLike):
        raise TypeError(f"draft_model must be a name or a path, got {draft_model!r}")
    try:
        folder, adapter = locate(draft_model, None)
    except (ValueError, Error) as error:
        raise type(error)(f"draft_model: {error}") from error
    if adapter is not None:
        raise ValueError(f"the draft model {os.fspath(draft_model)} has an adapter, which a draft cannot run with")
    return folder


def check_same_tokens(draft: Path, target: Vocabularies | None) -> None:
    """A draft with other tokens would never guess right. Models without a tokenizer are taken on trust."""
    if target is None or (own := load_vocabularies(draft)) is None:
        return
    size = min(own.target.model_size, target.target.model_size)
    ids = range(0, size, max(size // _COMPARED_TOKENS, 1))
    pairs = [(id, own.target.tokenizer.id_to_token(id), target.target.tokenizer.id_to_token(id)) for id in ids]
    differing = [(id, drafted, wanted) for id, drafted, wanted in pairs if drafted != wanted]
    if len(differing) > _MOST_DIFFERING * len(pairs):
        id, drafted, wanted = differing[0]
        raise ValueError(
            f"the draft model must have the model's tokenizer, but its token {id} is {drafted!r}, not {wanted!r}"
        )
