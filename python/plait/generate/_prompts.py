"""From a prompt of any kind to token ids."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from plait.generate._files import read_text
from plait.generate._tokenizer import load_tokenizer, named_tokens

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
        self.tokenizer, self._settings = load_tokenizer(folder)

    def encode(self, prompt: Prompt, template_variables: Mapping[str, Any] | None = None) -> list[int]:
        """The ids of a prompt, with the special tokens that the model expects."""
        if isinstance(prompt, str):
            return self._tokenize(prompt, add_special_tokens=True)
        items = _as_list(prompt)
        if items and all(isinstance(item, Mapping) for item in items):
            text = self._chat_template.render(items, template_variables or {})
            return self._tokenize(text, add_special_tokens=False)  # the template writes its own BOS
        return _as_ids(items)

    def encode_target(self, target: str | Sequence[int]) -> list[int]:
        """The ids of something that follows a prompt."""
        if isinstance(target, str):
            return self._tokenize(target, add_special_tokens=False)
        return _as_ids(_as_list(target))

    def _tokenize(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if self.tokenizer is None:
            raise ValueError(f"{self._folder} has no tokenizer.json, so the model takes token ids, not text")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid UTF-8 at character {error.start + 1}") from None
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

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
