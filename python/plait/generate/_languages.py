"""mBART's language codes: where the source's goes, and how the target's is forced."""

from plait.generate._options import Options
from plait.generate._recipes import RECIPES
from plait.generate._tokenizer import Vocabularies


class Languages:
    """The languages of a checkpoint, if it has any."""

    def __init__(self, vocabularies: Vocabularies | None) -> None:
        self._ids: dict[str, int] = {}
        if vocabularies and (recipe := vocabularies.recipe):
            found = {code: vocabularies.source.tokenizer.token_to_id(code) for code in recipe.languages}
            self._ids = {code: id for code, id in found.items() if id is not None}
            self._usual_source = vocabularies.settings.get("src_lang") or "en_XX"
            self._code_first = recipe is RECIPES["MBart50Tokenizer"]

    def __bool__(self) -> bool:
        return bool(self._ids)

    def source_frame(self, options: Options) -> tuple[list[int], list[int]]:
        """The ids that go before and after a source which ends in EOS."""
        if not self and options.get("source_lang") is None:
            return [], []
        code = [self._id("source_lang", options.get("source_lang") or self._usual_source)]
        return (code, []) if self._code_first else ([], code)

    def with_target(self, options: Options) -> Options:
        """`options` with `target_lang` spelled out for the engine."""
        if (language := options.get("target_lang")) is None:
            return options
        id = self._id("target_lang", language)
        name = "forced_bos_token_id" if self._code_first else "decoder_start_token_id"
        if options.get(name) is not None:
            raise ValueError(f"target_lang conflicts with {name}: set only one")
        if not self._code_first:
            return options | {"decoder_start_token_id": id}
        if options.get("decoder_input_ids") is not None:
            raise ValueError("target_lang conflicts with decoder_input_ids: start those with the language's id instead")
        return options | {"forced_bos_token_id": id}

    def _id(self, name: str, language: str) -> int:
        if not self:
            raise ValueError(
                f"{name} needs a tokenizer with language codes, as mBART has; for T5 or Marian, use prefix"
            )
        if language not in self._ids:
            raise ValueError(f"{name} must be one of {', '.join(sorted(self._ids))}, got {language!r}")
        return self._ids[language]
