"""From a prompt of any kind to token ids."""

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from tokenizers import Encoding

from plait.generate._files import read_text
from plait.generate._languages import Languages
from plait.generate._options import Options
from plait.generate._tokenizer import Vocabulary, load_vocabularies, named_tokens

if TYPE_CHECKING:
    from plait.generate._chat import ChatTemplate

Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids, or chat messages such as `[{"role": "user", "content": "Hello"}]`."""


def as_prompts(prompts: Prompt | Iterable[Prompt]) -> list[Any]:
    """A list of prompts, in which a bare prompt of any kind counts as a list of one."""
    if isinstance(prompts, str):
        return [prompts]
    items = _as_list(prompts)
    return [items] if items and isinstance(items[0], int | Mapping) else items


class PromptEncoder:
    """A checkpoint's tokenizer and chat template, either of which it may lack."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.vocabularies = load_vocabularies(folder)
        self.languages = Languages(self.vocabularies)
        self._settings = self.vocabularies.settings if self.vocabularies else {}

    def check(self, options: Options, source_limit: int) -> None:
        """Refuse options that would fail whatever the prompt. `source_limit` is 0 for a model with no encoder."""
        if options.get("truncate") and not source_limit:
            raise ValueError("truncate needs an encoder-decoder model: cutting a prompt would change what it continues")
        self.languages.source_frame(options)

    def encode(self, prompt: Prompt, options: Options, source_limit: int) -> list[int]:
        """The ids of a prompt, with the special tokens that the model expects."""
        ids, closing = self._encode_whole(prompt, options)
        if options.get("truncate"):
            limit = max(min(source_limit, int(self._settings.get("model_max_length") or source_limit)), closing + 1)
            del ids[limit - closing : len(ids) - closing]
        return ids

    def encode_target(self, target: str | Sequence[int], *, whole: bool) -> list[int]:
        """The ids of something that follows a prompt, or of a `whole` text for a decoder, with its special tokens."""
        if not isinstance(target, str):
            return _as_ids(_as_list(target))
        if self.languages:
            raise ValueError("a multilingual model's targets must be token ids, with their language's code")
        return list(self._tokenize(target, side="target", add_special_tokens=whole).ids)

    def _encode_whole(self, prompt: Prompt, options: Options) -> tuple[list[int], int]:
        """The ids, and how many at their end close the text."""
        prefix = options.get("prefix") or ""
        if isinstance(prompt, str):
            text = prefix + (" " if prefix.endswith(":") else "") + prompt
            encoding = self._tokenize(text, side="source", add_special_tokens=True)
            before, after = self.languages.source_frame(options)
            closing = len(list(itertools.takewhile(bool, reversed(encoding.special_tokens_mask))))
            return [*before, *encoding.ids, *after], closing + len(after)
        items = _as_list(prompt)
        if items and (prefix or options.get("source_lang")):
            raise ValueError(f"{'prefix' if prefix else 'source_lang'} needs plain text, not token ids or a chat")
        if items and all(isinstance(item, Mapping) for item in items):
            text = self._chat_template.render(items, options.get("chat_template_kwargs") or {})
            return list(self._tokenize(text, side="source", add_special_tokens=False).ids), 0  # it writes its own BOS
        return _as_ids(items), 1

    def _tokenize(self, text: str, *, side: Literal["source", "target"], add_special_tokens: bool) -> Encoding:
        if self.vocabularies is None:
            raise ValueError(f"{self._folder} has no tokenizer.json, so the model takes token ids, not text")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid UTF-8 at character {error.start + 1}") from None
        vocabulary: Vocabulary = getattr(self.vocabularies, side)
        return vocabulary.encode(text, add_special_tokens=add_special_tokens)

    @cached_property
    def _chat_template(self) -> "ChatTemplate":
        from plait.generate._chat import ChatTemplate  # plain prompts start sooner without Jinja

        file = self._folder / "chat_template.jinja"
        source = read_text(file) if file.exists() else self._settings.get("chat_template")
        if isinstance(source, list):
            source = next((entry.get("template") for entry in source if entry.get("name") == "default"), None)
        if not source:
            raise ValueError("the model has no chat template, so it takes plain prompts, not chat messages")
        return ChatTemplate(str(source), named_tokens(self._settings))


def _as_list(items: object) -> list[Any]:
    if hasattr(items, "tolist"):  # NumPy's and PyTorch's arrays
        items = items.tolist()
    if not isinstance(items, Iterable) or isinstance(items, bytes | bytearray | Mapping):
        raise TypeError(f"a prompt is text, a list of token ids or a list of chat messages, got {type(items).__name__}")
    return list(items)


def _as_ids(items: list[Any]) -> list[int]:
    try:
        return [operator.index(item) for item in items]
    except TypeError as error:
        raise TypeError(f"token ids must be integers: {error}") from None
