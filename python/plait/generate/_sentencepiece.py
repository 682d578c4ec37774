"""Tokenizers for checkpoints that ship SentencePiece's files and no tokenizer.json."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from plait.generate._files import read_bytes, read_json

_LANGUAGE_CODE = re.compile(r">>.*?<<", re.DOTALL)


def read_t5(file: Path, sentinels: int) -> Tokenizer:
    """The pieces, and then the sentinels from last to first."""
    model = _parse(file)
    extra = [f"<extra_id_{number}>" for number in reversed(range(sentinels))]
    return _unigram(model, [], model.pieces, extra)


def read_mbart(file: Path, languages: Iterable[str]) -> Tokenizer:
    """fairseq's four special tokens replace SentencePiece's three."""
    model = _parse(file)
    tokenizer = _unigram(model, ["<s>", "<pad>", "</s>", "<unk>"], model.pieces[3:], [*languages, "<mask>"])
    tokenizer.add_special_tokens([AddedToken("<mask>", special=True, lstrip=True)])
    return tokenizer


def read_llama(file: Path) -> Tokenizer:
    """BPE, in which any two pieces that spell a third merge, the earlier the better that one's score."""
    model = _parse(file)
    ids = {piece.piece: id for id, piece in enumerate(model.pieces)}
    by_score = [piece.piece for piece in sorted(model.pieces, key=lambda piece: -piece.score)]
    halves = ((piece[:cut], piece[cut:]) for piece in by_score for cut in range(1, len(piece)))
    tokenizer = Tokenizer(models.BPE(ids, [pair for pair in halves if pair[0] in ids and pair[1] in ids]))
    _add_reserved(tokenizer, model.pieces)
    return tokenizer


def read_marian_ids(file: Path, unknown: str) -> Tokenizer:
    """Marian numbers its pieces in a file of its own."""
    ids = read_json(file)
    if unknown not in ids:
        raise ValueError(f"{file.name} is missing, or lacks {unknown}")
    tokenizer = Tokenizer(models.WordLevel(ids, unknown))
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def marian_splitter(file: Path, tokenizer: Tokenizer) -> Callable[[str], list[str]]:
    """What cuts text into pieces, but leaves whole the tokenizer's special tokens and an opening code like >>fra<<."""
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(model_proto=_parse(file).SerializeToString())
    special = sorted((token.content for token in tokenizer.get_added_tokens_decoder().values()), key=len, reverse=True)
    separator = re.compile(f"({'|'.join(map(re.escape, special))})")

    def split(text: str) -> list[str]:
        pieces = []
        for part in separator.split(text):
            if code := _LANGUAGE_CODE.match(part):
                pieces.append(code[0])
            pieces += [part] if part in special else model.encode(part[code.end() if code else 0 :], out_type=str)
        return pieces

    return split


def _parse(file: Path) -> Any:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model = ModelProto.FromString(read_bytes(file))
    if not model.pieces:
        raise ValueError(f"{file.name} has no pieces")
    return model


def _unigram(model: Any, before: list[str], pieces: Iterable[Any], after: list[str]) -> Tokenizer:
    scores = (
        [(token, 0.0) for token in before]
        + [(piece.piece, piece.score) for piece in pieces]
        + [(token, 0.0) for token in after]
    )
    unknown = next(id for id, (token, _) in enumerate(scores) if token == model.trainer_spec.unk_piece)
    tokenizer = Tokenizer(models.Unigram(scores, unknown, byte_fallback=False))
    if character_map := model.normalizer_spec.precompiled_charsmap:
        tokenizer.normalizer = normalizers.Precompiled(character_map)
    _add_reserved(tokenizer, model.pieces)
    tokenizer.add_special_tokens(after)
    return tokenizer


def _add_reserved(tokenizer: Tokenizer, pieces: Iterable[Any]) -> None:
    reserved = (piece for piece in pieces if piece.type in (piece.CONTROL, piece.USER_DEFINED))
    tokenizer.add_tokens(
        [AddedToken(piece.piece, special=piece.type == piece.CONTROL, normalized=False) for piece in reserved]
    )
