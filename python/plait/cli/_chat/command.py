"""The flags of `plait chat`."""

from typing import Annotated

import typer

from plait.cli import _flags
from plait.cli._flags import flag
from plait.cli._generate.options import given_options
from plait.cli._loading import Loader

_SAMPLING, _ANSWERS = "Sampling (each of these turns it on)", "Answers"
_SAMPLING_OPTIONS = {"temperature", "top_k", "top_p", "min_p", "seed"}


def chat(
    context: typer.Context,
    model: _flags.Model,
    *,
    system: Annotated[str | None, flag(None, "TEXT", "A system message.")] = None,
    revision: _flags.Revision = None,
    adapter: _flags.Adapter = None,
    draft_model: _flags.DraftModel = None,
    weight_dtype: _flags.WeightDtype = "auto",
    kv_dtype: _flags.KvDtype = "auto",
    kv_memory: _flags.KvMemory = None,
    device: _flags.Device = "cpu",
    threads: _flags.Threads = None,
    ranks: _flags.Ranks = None,
    prefill_chunk: _flags.PrefillChunk = 512,
    # The rest reach the generator by name, through the context.
    do_sample: Annotated[bool | None, flag(_SAMPLING, None, "Draw tokens at random, or take the best.")] = None,
    temperature: Annotated[float | None, flag(_SAMPLING, "X", "Divide the scores by X.")] = None,
    top_k: Annotated[int | None, flag(_SAMPLING, "N", "Draw from the N best tokens; 0 for all.")] = None,
    top_p: Annotated[float | None, flag(_SAMPLING, "P", "Draw from the best tokens that hold mass P.")] = None,
    min_p: Annotated[float | None, flag(_SAMPLING, "P", "Drop tokens below P times the best one.")] = None,
    seed: Annotated[int | None, flag(_SAMPLING, "N", "Make the draws repeatable.")] = None,
    max_new_tokens: Annotated[int | None, flag(_ANSWERS, "N", "Cut each answer after N tokens.")] = None,
    repetition_penalty: Annotated[float | None, flag(_ANSWERS, "X", "Above 1, discourage seen tokens.")] = None,
    output_presence_penalty: Annotated[float | None, flag(_ANSWERS, "X", "Subtract X from an answer's tokens.")] = None,
    frequency_penalty: Annotated[float | None, flag(_ANSWERS, "X", "The same, for each use of one.")] = None,
    chat_template_kwargs: Annotated[str | None, flag(_ANSWERS, "JSON", "Variables for the chat template.")] = None,
) -> None:
    """Talk with a model. Type /help for the commands.

    If stdin is not a terminal, each of its lines is one message.

    Options that are not given come from the model's generation_config.json.
    """
    options = given_options(context)
    if options.keys() & _SAMPLING_OPTIONS:
        options.setdefault("do_sample", True)
    loader = Loader(context, keep_prefixes=True)
    if loader.is_follower:
        return loader.follow()

    from plait.cli._chat.conversation import Conversation
    from plait.cli._chat.loop import ChatLoop  # Other commands start sooner without Markdown and line editing.

    conversation = Conversation(loader.load(), options, system)
    if not ChatLoop(conversation).run(model):
        raise typer.Exit(1)
