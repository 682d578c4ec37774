"""The options of a call, and their way to the engine, which checks them and merges them with the checkpoint's."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

# JSON has no infinity, which transformers' users write to ban a sequence. No logit survives this either.
_BAN = -1e30
# The options that concern text, which the engine never sees.
CHAT_OPTIONS: dict[str, tuple[type, ...]] = {
    "tools": (list, tuple),
    "continue_final_message": (bool, str),
    "sanitize_control_tokens": (bool,),
    "chat_template_kwargs": (Mapping,),
}
TOOL_OPTIONS: dict[str, tuple[type, ...]] = {"tool_choice": (str, Mapping), "parallel_tool_calls": (bool,)}
FORMAT_OPTIONS: dict[str, tuple[type, ...]] = {
    "json_schema": (Mapping, str, type),
    "regex": (str,),
    "choices": (list, tuple),
    "grammar": (str,),
}
_TEXT_OPTIONS = {
    **CHAT_OPTIONS,
    **TOOL_OPTIONS,
    **FORMAT_OPTIONS,
    "prompt_logprobs": (bool,),
    "prefix": (str,),
    "sentences": (bool,),
    "source_lang": (str,),
    "target_lang": (str,),
    "truncate": (bool,),
    "skip_special_tokens": (bool,),
}


class Options(TypedDict, total=False):
    """Keyword arguments of `generate`, `map` and `submit`, under transformers' names. None means not given."""

    max_new_tokens: int | None
    min_new_tokens: int | None
    max_length: int | None
    min_length: int | None
    rel_len: bool | None
    eos_token_id: int | Sequence[int] | None
    stop_strings: str | Sequence[str] | None

    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    num_return_sequences: int | None

    num_beams: int | None
    length_penalty: float | None
    length_penalty_alpha: float | None
    diversity_rate: float | None
    early_stopping: bool | Literal["never"] | None

    prompt_lookup_num_tokens: int | None
    num_assistant_tokens: int | None

    decoder_start_token_id: int | None
    bos_token_id: int | None
    decoder_input_ids: Sequence[int] | None
    token_type_ids: Sequence[int] | None
    role_ids: Sequence[int] | None

    repetition_penalty: float | None
    encoder_repetition_penalty: float | None
    presence_penalty: float | None
    output_presence_penalty: float | None
    frequency_penalty: float | None
    no_repeat_ngram_size: int | None
    encoder_no_repeat_ngram_size: int | None
    bad_words_ids: Sequence[Sequence[int]] | None
    sequence_bias: Mapping[tuple[int, ...], float] | Sequence[Sequence[Sequence[int] | float]] | None
    suppress_tokens: Sequence[int] | None
    begin_suppress_tokens: Sequence[int] | None
    forced_bos_token_id: int | None
    forced_eos_token_id: int | Sequence[int] | None
    renormalize_logits: bool | None

    json_schema: Mapping[str, Any] | str | type | None
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None

    top_logprobs: int | None
    prompt_logprobs: bool | None
    stream_sequences: bool | None
    cache_salt: str | None
    adapter: str | None

    prefix: str | None
    sentences: bool | None
    source_lang: str | None
    target_lang: str | None
    truncate: bool | None
    skip_special_tokens: bool | None

    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    continue_final_message: bool | str | None
    sanitize_control_tokens: bool | None
    chat_template_kwargs: Mapping[str, Any] | None

    # Accepted for code written against transformers; they have no effect.
    pad_token_id: int | None
    use_cache: bool | None


def check_text_options(options: Options) -> None:
    """Refuse a value of the wrong type."""
    _check_types(options, _TEXT_OPTIONS)
    _check_types(options.get("chat_template_kwargs") or {}, CHAT_OPTIONS | {"chat_template": (str,)})
    if options.get("sentences"):
        for name in (*FORMAT_OPTIONS, "stream_sequences", "prompt_logprobs"):
            if options.get(name) not in (None, False):
                raise ValueError(f"{name} conflicts with sentences, which makes several outputs and joins them")


def _check_types(values: Mapping[str, object], kinds: Mapping[str, tuple[type, ...]]) -> None:
    for name, allowed in kinds.items():
        if (value := values.get(name)) is not None and not isinstance(value, allowed):
            expected = " or ".join(kind.__name__ for kind in allowed)
            raise TypeError(f"{name} must be a {expected}, got {type(value).__name__}")


def to_json(options: Options) -> str:
    """The options that concern the engine, as one JSON object."""
    values = {name: value for name, value in options.items() if name not in _TEXT_OPTIONS}
    if "sequence_bias" in values:
        values["sequence_bias"] = _bias_pairs(values["sequence_bias"])
    return "{" + ",".join(f"{json.dumps(name)}:{_dump(name, value)}" for name, value in values.items()) + "}"


def _bias_pairs(value: object) -> object:
    """Either of transformers' forms of `sequence_bias` as a list of pairs. Anything else is the engine's to refuse."""
    match value:
        case Mapping():
            return [_bias_pairs(pair) for pair in value.items()]
        case [ids, float(bias)] if bias == -math.inf:
            return [ids, _BAN]
        case [*entries]:
            return [_bias_pairs(entry) for entry in entries]
    return value


def _dump(name: str, value: object) -> str:
    def plain(part: object) -> object:
        if hasattr(part, "tolist"):  # NumPy's and PyTorch's arrays and scalars
            return part.tolist()
        if isinstance(part, range | set | frozenset):
            return list(part)
        raise TypeError(f"{name} cannot hold a value of type {type(part).__name__}")

    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=plain).encode().decode()
    except UnicodeEncodeError:
        raise ValueError(f"{name} is not valid UTF-8: {value!r}") from None
    except ValueError:
        raise ValueError(f"{name} must be finite, got {value!r}") from None
