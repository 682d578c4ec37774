"""The generator's loading and public calls. Text and options stay in Python, and all work per token in the engine."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Literal, Unpack, overload

from plait import _native
from plait._closing import close_when_dropped
from plait._sizes import parse_size
from plait.comm import Communicator
from plait.comm._failing import failing_together
from plait.generate._checkpoint.files import ADAPTER, ADAPTER_WEIGHTS
from plait.generate._checkpoint.locate import chat_template_of, locate, locate_adapter
from plait.generate._draft import MTP, check_same_tokens, locate_draft
from plait.generate._options import Options
from plait.generate._pipeline import Pipeline
from plait.generate._prompts import Prompt, as_ids, as_prompts
from plait.generate._request import Request
from plait.generate._results import Result
from plait.generate._submitter import Submitter, start_all
from plait.generate._tokenizer.detokenize import Detokenizer, Spelling
from plait.generate._tokenizer.loading import load_vocabularies


class Generator:
    """A loaded model. Calls may come from any thread, and all that are in flight share one batch.

    Args:
        model: A Hugging Face Hub name, a folder with config.json and safetensors, or a GGUF file. Where a name or a
            folder has several GGUF files, a tag picks one, as in "owner/name:Q4_K_M".
        revision: The branch, tag or commit of a Hub name.
        weight_dtype: "auto" (as stored), "f32", "bf16", "f16", "int8" or "int4".
        kv_dtype: "auto", "f32", "bf16", "f16" or "int8".
        kv_memory: The KV cache's budget, in bytes or as in "2GiB". By default, a share of the free memory.
        device: Where the model runs: "cpu", "cuda", or a numbered GPU such as "cuda:1".
        threads: By default, the physical cores that this process may use.
        max_batch_size: The most sequences decoded together. Each beam is one.
        prefill_chunk: The most prompt tokens computed in one step.
        comm: Ranks to split the model among. Each makes a generator, and then the same calls in the same order, or
            else calls `follow`. Rank 0's prompts, options and cancellations are those that count.
        on_progress: Called with (done, total) while the weights load.
        keep_prefixes: Let finished prompts fill the whole KV budget, as they do anyway if `kv_memory` is given.
        max_pause: In seconds. While any sequence is decoding, a step takes only as much of a new prompt as lasts
            about this long, or as long as six decoding steps if that is more.
        adapter: A LoRA adapter, by its Hub name or folder, to merge into the weights.
        adapters: Adapters to run side by side, under the names that a call's `adapter` option chooses from.
        draft_model: A smaller model with the same tokenizer, named as `model` is, or "mtp" for the checkpoint's own
            head for multi-token prediction. Its guesses speed decoding up, and never change a result.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        weight_dtype: str = "auto",
        kv_dtype: str = "auto",
        kv_memory: int | str | None = None,
        device: str = "cpu",
        threads: int | None = None,
        max_batch_size: int = 64,
        prefill_chunk: int = 512,
        comm: Communicator | None = None,
        on_progress: Callable[[int, int], None] | None = None,
        keep_prefixes: bool = False,
        max_pause: float | None = None,
        adapter: str | os.PathLike[str] | None = None,
        adapters: Mapping[str, str | os.PathLike[str]] | None = None,
        draft_model: str | os.PathLike[str] | None = None,
    ) -> None:
        with failing_together(comm):
            kv_bytes = None if kv_memory is None else parse_size(kv_memory, "kv_memory")
            located = locate(model, revision, adapter)
            if located.adapter is None and (located.folder / ADAPTER).exists():
                warnings.warn(
                    f"{os.fspath(model)} has an {ADAPTER} but no {ADAPTER_WEIGHTS}, so it runs without that adapter",
                    stacklevel=2,
                )
            side_by_side = {name: locate_adapter(place) for name, place in (adapters or {}).items()}
            for name, folder in side_by_side.items():
                if chat_template_of(folder) not in (None, chat_template_of(located.tokenizer)):
                    warnings.warn(
                        f"the adapter {name} has a chat template of its own, which only merging would use", stacklevel=2
                    )
            # Parsing a tokenizer takes much scratch memory, which should be gone before the weights arrive.
            vocabularies = load_vocabularies(located.tokenizer)
            if draft := locate_draft(draft_model):
                check_same_tokens(draft, vocabularies)
            self._spelling = Spelling(vocabularies) if vocabularies else None
            self._engine = _native.Generator(
                str(located.folder),
                weight_dtype=weight_dtype,
                kv_dtype=kv_dtype,
                kv_memory=kv_bytes,
                device=str(device),  # So that a torch.device serves.
                threads=threads,
                max_batch_size=max_batch_size,
                prefill_chunk=prefill_chunk,
                comm=None if comm is None else comm._native,
                on_progress=on_progress,
                keep_prefixes=keep_prefixes,
                max_pause=max_pause,
                adapter=None if located.adapter is None else str(located.adapter),
                adapters=[(name, str(folder)) for name, folder in side_by_side.items()],
                draft_model=None if draft is None else str(draft),
                drafts_with_mtp=draft_model == MTP,
            )
        if comm is not None:
            close_when_dropped(self, self._engine.close)
        self._in_lockstep = comm is not None and comm.size > 1
        self._submitter = Submitter(self._engine, located.tokenizer, vocabularies, self._spelling)
        # Many batches, so that short requests keep the engine busy while a long one holds up the results.
        self._map_window = max(8 * max_batch_size, 256)

    @property
    def info(self) -> _native.ModelInfo:
        """The model's sizes, and the settings that "auto" and None became."""
        return self._engine.info

    def stats(self) -> _native.Stats:
        """What the engine has done since loading, and its present load."""
        return self._engine.stats()

    def generate(self, prompts: Prompt | Iterable[Prompt], **options: Unpack[Options]) -> list[Result]:
        """One result for each prompt, in order. A bare prompt counts as a list of one."""
        submit = self._submitter.prepare(options, owner=self)
        with ExitStack() as cleanup:
            return [request.result() for request in start_all(submit, as_prompts(prompts), cleanup)]

    @overload
    def map(
        self, iterable: Iterable[Prompt], *, on_error: Literal["raise"] = "raise", **options: Unpack[Options]
    ) -> Iterator[Result]: ...

    @overload
    def map(
        self, iterable: Iterable[Prompt], *, on_error: Literal["return"], **options: Unpack[Options]
    ) -> Iterator[Result | Exception]: ...

    def map(
        self, iterable: Iterable[Prompt], *, on_error: Literal["raise", "return"] = "raise", **options: Unpack[Options]
    ) -> Iterator[Result | Exception]:
        """Results for any number of prompts: lazily, in order and in bounded memory.

        `iterable` is read a bounded way ahead: on a helper thread, unless the model is split. A bad prompt raises when
        its turn comes, or with `on_error="return"` gives its exception in place of a result.
        """
        if on_error not in ("raise", "return"):
            raise ValueError(f"on_error must be 'raise' or 'return', got {on_error!r}")
        return self._pipeline(iterable, options, None).results(raise_errors=on_error == "raise")

    def submit(self, prompt: Prompt, **options: Unpack[Options]) -> Request:
        """Start on one prompt and return at once."""
        return self._submitter.prepare(options, owner=self)(prompt)

    def log_probs(
        self,
        prompts: Prompt | Iterable[Prompt],
        targets: str | Sequence[int] | Iterable[str | Sequence[int]] | None = None,
        *,
        adapter: str | None = None,
    ) -> list[list[float]]:
        """For each prompt, the log-probabilities of its target's tokens, or else of its own tokens but the first.

        Encoder-decoder and prefix language models need targets.
        """
        contexts = as_prompts(prompts)
        endings = [None] * len(contexts) if targets is None else as_prompts(targets)
        if len(endings) != len(contexts):
            raise ValueError(f"log_probs needs one target for each prompt, got {len(endings)} for {len(contexts)}")
        pairs = list(zip(contexts, endings, strict=True))
        with ExitStack() as cleanup:
            handles = start_all(lambda pair: self._submitter.score(*pair, adapter), pairs, cleanup)
            return [handle.wait().sequences[0].log_probs for handle in handles]

    def tokenize(self, prompt: Prompt, **options: Unpack[Options]) -> list[int]:
        """The ids that `generate` would give the model for a prompt, even if they are more than it has positions."""
        return self._submitter.tokenize(prompt, options)

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """The text of ids that the model writes."""
        if self._spelling is None:
            raise ValueError("the model has no tokenizer, so it cannot decode token ids")
        tokens, size = as_ids(ids), self.info.vocab_size
        if (bad := next((id for id in tokens if not 0 <= id < size), None)) is not None:
            raise ValueError(f"cannot decode token id {bad}, outside the vocabulary of 0 to {size - 1}")
        detokenizer = Detokenizer(self._spelling, opens_text=True, skip_special_tokens=skip_special_tokens)
        return detokenizer.feed(tokens, final=True)

    def follow(self) -> None:
        """On a rank other than 0, in place of making the same calls: compute until rank 0's generator is gone."""
        self._engine.follow().wait()

    def _map(
        self, iterable: Iterable[Prompt], options: Options, on_done: Callable[[], object] | None
    ) -> Iterator[Result | Exception]:
        """`map` with on_error="return", which also calls `on_done`, from any thread, as each prompt finishes."""
        return self._pipeline(iterable, options, on_done).results(raise_errors=False)

    def _pipeline(self, iterable: Iterable[Prompt], options: Options, on_done: Callable[[], object] | None) -> Pipeline:
        prompts = iter([iterable] if isinstance(iterable, str) else iterable)
        submit = self._submitter.prepare(options, owner=self)
        return Pipeline(submit, prompts, self._map_window, in_lockstep=self._in_lockstep, on_done=on_done)

    def _encode(self, prompt: Prompt, options: Options) -> list[int]:
        return self._submitter.encode(prompt, options)
