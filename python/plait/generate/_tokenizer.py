"""Loading a tokenizer so that it gives the ids of transformers' AutoTokenizer.

For most tokenizer classes, transformers keeps only the vocabulary, merges and post-processor of tokenizer.json and
puts the class's own pipeline around them; tokenizer_config.json then adds tokens.
"""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from plait._native import CheckpointError
from plait.generate._files import read_json, read_text

Settings = dict[str, Any]

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_tokenizer(folder: Path) -> tuple[Tokenizer | None, Settings]:
    """The folder's tokenizer, if it has one, and its settings (named tokens, chat template)."""
    try:
        tokenizer = _read_vocabulary(folder)
        _return_freed_memory()
        return tokenizer, _configure(tokenizer, folder) if tokenizer else {}
    except CheckpointError:
        raise
    except Exception as error:  # `tokenizers` raises plain Exception
        raise CheckpointError(f"the tokenizer files in {folder} are damaged: {error}") from error


def named_tokens(settings: Settings) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and the like."""
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


def _read_vocabulary(folder: Path) -> Tokenizer | None:
    if (folder / "tokenizer.json").exists():
        return Tokenizer.from_str(read_text(folder / "tokenizer.json"))
    if (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        return Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    return None


def _return_freed_memory() -> None:
    """Parsing frees more memory than the tokenizer keeps, and glibc would hold on to it beside the weights."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _configure(tokenizer: Tokenizer, folder: Path) -> Settings:
    settings = read_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= read_json(folder / "special_tokens_map.json")
    if recipe := _RECIPES.get(_class_name(settings, read_json(folder / "config.json"))):
        settings = recipe.default_tokens | settings
        if isinstance(tokenizer.model, models.BPE):
            recipe.set_pipeline(tokenizer, settings)
    if isinstance(settings.get("extra_special_tokens"), dict):
        settings |= settings.pop("extra_special_tokens")

    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    if (folder / "tokenizer.json").exists():
        _add_tokens(tokenizer, settings)
    else:  # the older files that tokenizer.json replaced
        added = read_json(folder / "added_tokens.json")
        tokenizer.add_tokens(sorted(added, key=added.__getitem__))
        _add_tokens(tokenizer, settings)
        _frame(tokenizer, settings)
    return settings


def _class_name(settings: Settings, config: Settings) -> str:
    family = config.get("model_type", "")
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    return str(_FORCED_CLASS.get(family) or named or _DEFAULT_CLASS.get(family)).removesuffix("Fast")


def _add_tokens(tokenizer: Tokenizer, settings: Settings) -> None:
    """Add the tokens that the settings list by id, then any special ones that are still missing."""
    named = list(named_tokens(settings).values())
    for _, token in sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        flags = {flag: token[flag] for flag in ("lstrip", "rstrip", "single_word", "normalized") if flag in token}
        special = token.get("special", False) or token["content"] in named
        tokenizer.add_tokens([AddedToken(token["content"], special=special, **flags)])

    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    special_tokens = named + [token["content"] if isinstance(token, dict) else token for token in extra]
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([token for token in special_tokens if token not in present])


def _frame(tokenizer: Tokenizer, settings: Settings) -> None:
    """Put BOS before and EOS after each text, where the settings ask for them."""
    named = named_tokens(settings)
    bos, eos = ([named[name]] if settings.get(f"add_{name}") else [] for name in ("bos_token", "eos_token"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*bos, "$A", *eos], special_tokens=[(token, tokenizer.token_to_id(token)) for token in bos + eos]
    )


def _set_merging(tokenizer: Tokenizer, *, byte_fallback: bool) -> None:
    flags = {"dropout": None, "unk_token": None, "ignore_merges": False, "byte_fallback": byte_fallback}
    for flag, value in flags.items():
        setattr(tokenizer.model, flag, value)


def _gpt2(tokenizer: Tokenizer, settings: Settings) -> None:
    _set_merging(tokenizer, byte_fallback=False)
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()


def _qwen2(tokenizer: Tokenizer, settings: Settings) -> None:
    _set_merging(tokenizer, byte_fallback=False)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_QWEN2_WORDS), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()


def _llama(tokenizer: Tokenizer, settings: Settings) -> None:
    if isinstance(tokenizer.decoder, decoders.ByteLevel):
        return  # mislabelled, as DeepSeek's are: this pipeline would drop every space
    prefix_space = settings.get("add_prefix_space") is not False
    scheme = ("always" if settings.get("legacy") else "first") if prefix_space else "never"
    _set_merging(tokenizer, byte_fallback=True)
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(replacement="▁", prepend_scheme=scheme, split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", int(prefix_space))]
    )


class _Recipe(NamedTuple):
    set_pipeline: Callable[[Tokenizer, Settings], None]
    default_tokens: Settings


_RECIPES = {
    "GPT2Tokenizer": _Recipe(_gpt2, dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>")),
    "Qwen2Tokenizer": _Recipe(_qwen2, dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>")),
    "LlamaTokenizer": _Recipe(_llama, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}),
}
# By model type: the class used whatever the files name, and the class used when they name none.
_FORCED_CLASS = {"qwen2": "Qwen2Tokenizer", "mistral": "TokenizersBackend"}
_DEFAULT_CLASS = {"gpt2": "GPT2Tokenizer", "qwen3": "Qwen2Tokenizer"}
