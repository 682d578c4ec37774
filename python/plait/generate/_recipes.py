"""The pipelines that transformers' tokenizer classes put around a checkpoint's vocabulary."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

Settings = dict[str, Any]

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_MBART_LANGUAGES = (
    "ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT lv_LV my_MM ne_NP "
    "nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN"
)
_MBART50_LANGUAGES = _MBART_LANGUAGES + (
    " af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF pt_XX sv_SE sw_KE "
    "ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI"
)


class Recipe(NamedTuple):
    """What a tokenizer class does, whatever the files say."""

    model: type[models.Model]  # the kind of vocabulary that its pipeline is for
    set_pipeline: Callable[[Tokenizer, Settings], None]
    default_tokens: Settings
    frame: str | None = None  # the named tokens around a text, if the class fixes them
    languages: tuple[str, ...] = ()


def find_recipe(settings: Settings, config: Settings) -> Recipe | None:
    """The recipe of the class that AutoTokenizer would pick, if that class has one."""
    family = config.get("model_type", "")
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    return RECIPES.get(str(_FORCED_CLASS.get(family) or named or _DEFAULT_CLASS.get(family)).removesuffix("Fast"))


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


def _character_map(tokenizer: Tokenizer) -> list[normalizers.Normalizer]:
    """SentencePiece's own normaliser, without any steps that tokenizer.json has added."""
    steps: Any = (
        tokenizer.normalizer if isinstance(tokenizer.normalizer, normalizers.Sequence) else [tokenizer.normalizer]
    )
    return [step for step in steps if isinstance(step, normalizers.Precompiled)]


def _t5(tokenizer: Tokenizer, settings: Settings) -> None:
    tokenizer.normalizer = normalizers.Sequence(_character_map(tokenizer))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()


def _mbart(tokenizer: Tokenizer, settings: Settings) -> None:
    _t5(tokenizer, settings)
    tokenizer.normalizer = None


def _mbart50(tokenizer: Tokenizer, settings: Settings) -> None:
    tokenizer.normalizer = normalizers.Sequence([*_character_map(tokenizer), normalizers.Replace(Regex(" {2,}"), " ")])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()


def _all_end_of_text(*names: str) -> Settings:
    return dict.fromkeys(names, "<|endoftext|>")


_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_T5_TOKENS = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_BART_TOKENS = _LLAMA_TOKENS | {"pad_token": "<pad>", "mask_token": "<mask>", "cls_token": "<s>", "sep_token": "</s>"}
_BART = Recipe(models.BPE, _gpt2, _BART_TOKENS, "cls_token $A sep_token")

RECIPES = {
    "BartTokenizer": _BART,
    "GPT2Tokenizer": Recipe(models.BPE, _gpt2, _all_end_of_text("bos_token", "eos_token", "unk_token")),
    "LlamaTokenizer": Recipe(models.BPE, _llama, _LLAMA_TOKENS),
    "MarianTokenizer": Recipe(models.WordLevel, lambda *_: None, _T5_TOKENS, "$A eos_token"),
    "MBartTokenizer": Recipe(models.Unigram, _mbart, _BART_TOKENS, "$A eos_token", (*_MBART_LANGUAGES.split(),)),
    "MBart50Tokenizer": Recipe(models.Unigram, _mbart50, _BART_TOKENS, "$A eos_token", (*_MBART50_LANGUAGES.split(),)),
    "Qwen2Tokenizer": Recipe(models.BPE, _qwen2, _all_end_of_text("eos_token", "unk_token", "pad_token")),
    "RobertaTokenizer": _BART,
    "T5Tokenizer": Recipe(models.Unigram, _t5, _T5_TOKENS, "$A eos_token"),
}
# By model type: the class used whatever the files name, and the class used when they name none.
_FORCED_CLASS = {"qwen2": "Qwen2Tokenizer", "mistral": "TokenizersBackend"}
_DEFAULT_CLASS = {
    "bart": "BartTokenizer",
    "gpt2": "GPT2Tokenizer",
    "marian": "MarianTokenizer",
    "mbart": "MBartTokenizer",
    "qwen3": "Qwen2Tokenizer",
    "t5": "T5Tokenizer",
}
