"""The flags of `plait generate`, and which of them go together."""

from pathlib import Path
from typing import Annotated

import typer

from plait.cli import _flags
from plait.cli._files import refuse_overwriting
from plait.cli._flags import flag, flag_of
from plait.cli._generate.job import Files, Job
from plait.cli._generate.options import given_options, prompt_maker
from plait.cli._generate.output import refuse_model_files
from plait.cli._loading import Loader
from plait.generate._options import FORMAT_OPTIONS

_LENGTH, _SAMPLING, _SCORES = "Length", "Sampling (with --do-sample, or a model that samples)", "Scores"
_BEAMS, _SOURCE, _CHAT, _FORMAT = "Beam search", "Translating and summarising", "Chat", "Structured output"


def generate(
    context: typer.Context,
    model: _flags.Model,
    prompts: Annotated[
        list[str] | None, typer.Argument(metavar="PROMPT", help="Without any, the lines of --input or stdin.")
    ] = None,
    *,
    input: Annotated[Path | None, flag(None, "FILE", "Prompts: one a line, or a table.", "--input", "-i")] = None,
    output: Annotated[Path | None, flag(None, "FILE", "Write here instead of stdout.", "--output", "-o")] = None,
    column: Annotated[
        str | None, flag(None, "NAME", "Answer this column of a CSV, TSV or JSONL input, and keep the others.")
    ] = None,
    output_column: Annotated[str | None, flag(None, "NAME", "The new column's name. By default, output.")] = None,
    whole: Annotated[bool, flag(None, None, "The whole input is one prompt.", "--whole")] = False,
    encoding: _flags.Encoding = None,
    resume: Annotated[
        bool, flag(None, None, "Keep the lines that --output has, and go on from there.", "--resume")
    ] = False,
    retry_failed: Annotated[
        bool, flag(None, None, "Answer the lines that failed in --output, and replace it.", "--retry-failed")
    ] = False,
    as_json: _flags.Json = False,
    top_logprobs: Annotated[int | None, flag(None, "N", "With --json, the N likeliest tokens at each step.")] = None,
    prompt_logprobs: Annotated[
        bool | None, flag(None, None, "With --json, the prompt's log-probabilities.", "--prompt-logprobs")
    ] = None,
    json_schema: Annotated[Path | None, flag(_FORMAT, "FILE", "Write JSON that is valid under this schema.")] = None,
    regex: Annotated[str | None, flag(_FORMAT, "PATTERN", "Write text that matches this as a whole.")] = None,
    choices: Annotated[list[str] | None, flag(_FORMAT, "TEXT", "Write one of these texts; repeatable.")] = None,
    grammar: Annotated[Path | None, flag(_FORMAT, "FILE", "Write text that this Lark grammar accepts.")] = None,
    chat: Annotated[bool, flag(_CHAT, None, "Send each prompt as a user's chat message.", "--chat")] = False,
    system: Annotated[str | None, flag(_CHAT, "TEXT", "A system message; implies --chat.")] = None,
    tools: Annotated[Path | None, flag(_CHAT, "FILE", "A JSON list of the tools on offer; implies --chat.")] = None,
    tool_choice: Annotated[str | None, flag(_CHAT, "NAME", "auto, none, required, or the tool to call.")] = None,
    parallel_tool_calls: Annotated[bool | None, flag(_CHAT, None, "Allow several calls in one answer.")] = None,
    continue_final_message: Annotated[
        bool | None, flag(_CHAT, None, "Go on with the last message.", "--continue-final-message")
    ] = None,
    sanitize_control_tokens: Annotated[
        bool | None, flag(_CHAT, None, "Keep a control token's spelling in a message as text.")
    ] = None,
    skip_special_tokens: Annotated[bool | None, flag(None, None, "Leave special tokens out of the text.")] = None,
    chat_template_kwargs: Annotated[str | None, flag(_CHAT, "JSON", "Variables for the chat template.")] = None,
    token_type_ids: Annotated[str | None, flag(None, "JSON", "For a prefix model: each prompt token's type.")] = None,
    role_ids: Annotated[str | None, flag(None, "JSON", "For a prefix model: each prompt token's role.")] = None,
    revision: _flags.Revision = None,
    adapter: _flags.Adapter = None,
    draft_model: _flags.DraftModel = None,
    weight_dtype: _flags.WeightDtype = "auto",
    kv_dtype: _flags.KvDtype = "auto",
    kv_memory: _flags.KvMemory = None,
    device: _flags.Device = "cpu",
    threads: _flags.Threads = None,
    ranks: _flags.Ranks = None,
    max_batch_size: _flags.MaxBatchSize = 64,
    prefill_chunk: _flags.PrefillChunk = 512,
    # The rest, and those above that are its options too, reach the generator by name, through the context.
    prefix: Annotated[str | None, flag(_SOURCE, "TEXT", "Put before each prompt, as T5's task is.")] = None,
    sentences: Annotated[
        bool | None, flag(_SOURCE, None, "Answer each sentence alone, and keep the spacing.", "--sentences")
    ] = None,
    source_lang: Annotated[
        str | None, flag(_SOURCE, "CODE", "For --sentences, such as de (by default en); or the model's, as en_XX.")
    ] = None,
    target_lang: Annotated[str | None, flag(_SOURCE, "CODE", "Such as deu_Latn, de or de_DE.")] = None,
    truncate: Annotated[bool | None, flag(_SOURCE, None, "Cut a source that is too long.", "--truncate")] = None,
    decoder_input_ids: Annotated[str | None, flag(_SOURCE, "JSON", "Ids that each output goes on from.")] = None,
    decoder_start_token_id: Annotated[int | None, flag(_SOURCE, "ID", "The decoder's first token.")] = None,
    prompt_lookup_num_tokens: Annotated[
        int | None, flag(_SOURCE, "N", "Guess up to N tokens a step from the prompt.")
    ] = None,
    num_assistant_tokens: Annotated[
        int | None, flag(_SOURCE, "N", "With --draft-model, guess N tokens a step, not as many as pay.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, flag(_LENGTH, "N", "Stop after N tokens (512 unless the model says).")
    ] = None,
    min_new_tokens: Annotated[int | None, flag(_LENGTH, "N", "Ban EOS for the first N tokens.")] = None,
    max_length: Annotated[int | None, flag(_LENGTH, "N", "As --max-new-tokens, counting the prompt.")] = None,
    min_length: Annotated[int | None, flag(_LENGTH, "N", "As --min-new-tokens, counting the prompt.")] = None,
    rel_len: Annotated[bool | None, flag(_LENGTH, None, "Add the prompt's length to the limit.")] = None,
    stop_strings: Annotated[
        list[str] | None, flag(_LENGTH, "TEXT", "Stop after this text; repeatable.", "--stop-strings", "--stop")
    ] = None,
    eos_token_id: Annotated[list[int] | None, flag(_LENGTH, "ID", "Stop after this token; repeatable.")] = None,
    do_sample: Annotated[bool | None, flag(_SAMPLING, None, "Draw tokens at random, or take the best.")] = None,
    temperature: Annotated[float | None, flag(_SAMPLING, "X", "Divide the scores by X.")] = None,
    top_k: Annotated[int | None, flag(_SAMPLING, "N", "Draw from the N best tokens; 0 for all.")] = None,
    top_p: Annotated[float | None, flag(_SAMPLING, "P", "Draw from the best tokens that hold mass P.")] = None,
    min_p: Annotated[float | None, flag(_SAMPLING, "P", "Drop tokens below P times the best one.")] = None,
    seed: Annotated[int | None, flag(_SAMPLING, "N", "Make the draws repeatable.")] = None,
    num_beams: Annotated[int | None, flag(_BEAMS, "N", "Follow the N best sequences.")] = None,
    num_return_sequences: Annotated[int | None, flag(_BEAMS, "N", "Best beams, or samples; needs --json.")] = None,
    length_penalty: Annotated[float | None, flag(_BEAMS, "X", "Divide scores by length^X.")] = None,
    length_penalty_alpha: Annotated[float | None, flag(_BEAMS, "X", "Or by ((5 + length) / 6)^X.")] = None,
    diversity_rate: Annotated[float | None, flag(_BEAMS, "X", "Discourage beams with the same parent.")] = None,
    early_stopping: Annotated[bool | None, flag(_BEAMS, None, "End as soon as N sequences have.")] = None,
    never_stop_early: Annotated[
        bool, flag(_BEAMS, None, "Go on while any beam could win.", "--never-stop-early")
    ] = False,
    repetition_penalty: Annotated[float | None, flag(_SCORES, "X", "Above 1, discourage seen tokens.")] = None,
    encoder_repetition_penalty: Annotated[float | None, flag(_SCORES, "X", "Above 1, favour the prompt's.")] = None,
    presence_penalty: Annotated[float | None, flag(_SCORES, "X", "Subtract X from each seen token.")] = None,
    output_presence_penalty: Annotated[float | None, flag(_SCORES, "X", "The same, for the output's alone.")] = None,
    frequency_penalty: Annotated[float | None, flag(_SCORES, "X", "Subtract X for each use in the output.")] = None,
    no_repeat_ngram_size: Annotated[int | None, flag(_SCORES, "N", "Never repeat N tokens in a row.")] = None,
    encoder_no_repeat_ngram_size: Annotated[int | None, flag(_SCORES, "N", "Never copy N from the prompt.")] = None,
    bad_words_ids: Annotated[str | None, flag(_SCORES, "JSON", "Banned sequences, as in [[5], [7, 8]].")] = None,
    sequence_bias: Annotated[str | None, flag(_SCORES, "JSON", "Added scores, as in [[[7, 8], -2.5]].")] = None,
    suppress_tokens: Annotated[list[int] | None, flag(_SCORES, "ID", "Ban this token; repeatable.")] = None,
    begin_suppress_tokens: Annotated[list[int] | None, flag(_SCORES, "ID", "Ban it as the first; repeatable.")] = None,
    forced_bos_token_id: Annotated[int | None, flag(_SCORES, "ID", "Force this after a one-token prompt.")] = None,
    forced_eos_token_id: Annotated[int | None, flag(_SCORES, "ID", "Force this at the length limit.")] = None,
    renormalize_logits: Annotated[bool | None, flag(_SCORES, None, "Score by the processed distribution.")] = None,
) -> None:
    """Continue, answer, translate or summarise prompts.

    A single PROMPT streams. Otherwise each prompt gets one line of output, in order, with newlines escaped.
    With --column, the output is the input with a column added.

    Options that are not given come from the model's generation_config.json.
    """
    _check_flags(context)
    loader = Loader(context)
    if loader.is_follower:
        return loader.follow()

    options = given_options(context)  # Rank 0 alone reads their files, which may be pipes.
    input, output = (None if str(path) == "-" else path for path in (input, output))
    for name, file in {"--tools": tools, "--json-schema": json_schema, "--grammar": grammar}.items():
        if file:
            refuse_overwriting(output, file.stat(), name)
    is_chat = chat or tools is not None or system is not None
    files = Files(
        prompts=prompts or [],
        input=input,
        output=output,
        encoding=encoding,
        column=column,
        output_column=output_column,
        whole=whole,
        as_json=as_json,
        resume=resume,
        retry_failed=retry_failed,
    )
    job = Job(files, options, is_chat=is_chat)
    for folder in filter(None, loader.located):
        refuse_model_files(output, folder)
    tally = job.run(loader.load(), prompt_maker(chat=is_chat, system=system))
    tally.report()
    if tally.failed:
        raise typer.Exit(1)


def _check_flags(context: typer.Context) -> None:
    flags = context.params
    for name in ("input", "column", "whole", "encoding"):
        if flags["prompts"] and flags[name]:
            context.fail(f"give prompts as arguments or with --{name}, not both")
    for name in ("column", "output_column"):
        if flags[name] is not None and not flags[name].strip():
            context.fail(f"{flag_of(name)} needs a name")
    if flags["whole"] and flags["column"]:
        context.fail("--whole conflicts with --column")
    if flags["output_column"] and (not flags["column"] or flags["as_json"]):
        context.fail("--output-column needs --column, without --json")
    if (flags["num_return_sequences"] or 1) > 1 and not flags["as_json"]:
        context.fail("--num-return-sequences needs --json, since plain output has one line for each prompt")
    for name in ("top_logprobs", "prompt_logprobs"):
        if flags[name] and not flags["as_json"]:
            context.fail(f"{flag_of(name)} needs --json, since plain output has only the text")
    if len(formats := [name for name in FORMAT_OPTIONS if flags[name] not in (None, ())]) > 1:
        context.fail(f"{flag_of(formats[0])} conflicts with {flag_of(formats[1])}")
    for name in ("tool_choice", "parallel_tool_calls"):
        if flags[name] is not None and flags["tools"] is None:
            context.fail(f"{flag_of(name)} needs --tools")
    for name in ("--resume", "--retry-failed"):
        if flags[name[2:].replace("-", "_")]:
            if flags["prompts"] or flags["whole"] or flags["output"] is None:
                context.fail(f"{name} needs an --output file, and lines or rows from --input or stdin")
            output = Path(flags["output"])
            if str(output) == "-" or (output.exists() and not output.is_file()):
                raise ValueError(f"{name} needs --output to be a regular file, got {output}")
    if flags["retry_failed"] and not Path(flags["output"]).exists():
        raise ValueError(f"--retry-failed needs the output of an earlier run, but there is no {flags['output']}")
