"""`plait generate`: its flags, and the order of its steps."""

import json
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from plait import _native
from plait.cli import _flags
from plait.cli._answers import Tally, answer_lines, stream, write_line
from plait.cli._flags import flag
from plait.cli._lines import Line, count_lines, open_input, open_output, read_lines, refuse_same_file
from plait.cli._ranks import ranks_of_command
from plait.cli._resume import Finished, skip_answered
from plait.cli._terminal import progress_bar, report
from plait.generate import Generator, Options, Prompt
from plait.generate._locate import locate

_LENGTH, _SAMPLING, _SCORES = "Length", "Sampling (with --do-sample, or a model that samples)", "Scores"
_BEAMS, _SOURCE = "Beam search", "Translating and summarising"


def generate(
    context: typer.Context,
    model: _flags.Model,
    prompts: Annotated[
        list[str] | None, typer.Argument(metavar="PROMPT", help="Without any, the lines of --input or stdin.")
    ] = None,
    *,
    input: Annotated[Path | None, flag(None, "FILE", "Prompts in UTF-8, one a line.", "--input", "-i")] = None,
    output: Annotated[Path | None, flag(None, "FILE", "Write here instead of stdout.", "--output", "-o")] = None,
    resume: Annotated[
        bool, flag(None, None, "Keep the lines that --output has, and go on from there.", "--resume")
    ] = False,
    as_json: _flags.Json = False,
    chat: Annotated[bool, flag(None, None, "Send each prompt as a user's chat message.", "--chat")] = False,
    system: Annotated[str | None, flag(None, "TEXT", "A system message; implies --chat.")] = None,
    chat_template_kwargs: Annotated[str | None, flag(None, "JSON", "Variables for the chat template.")] = None,
    token_type_ids: Annotated[str | None, flag(None, "JSON", "For a prefix model: each prompt token's type.")] = None,
    role_ids: Annotated[str | None, flag(None, "JSON", "For a prefix model: each prompt token's role.")] = None,
    revision: _flags.Revision = None,
    weight_dtype: _flags.WeightDtype = "auto",
    kv_dtype: _flags.KvDtype = "auto",
    kv_memory: _flags.KvMemory = None,
    device: _flags.Device = "cpu",
    threads: _flags.Threads = None,
    ranks: _flags.Ranks = None,
    max_batch_size: _flags.MaxBatchSize = 64,
    prefill_chunk: _flags.PrefillChunk = 512,
    # The rest, and those that take JSON, reach the generator by name, through the context.
    prefix: Annotated[str | None, flag(_SOURCE, "TEXT", "Put before each prompt, as T5's task is.")] = None,
    source_lang: Annotated[str | None, flag(_SOURCE, "CODE", "For mBART, such as en_XX.")] = None,
    target_lang: Annotated[str | None, flag(_SOURCE, "CODE", "For mBART, such as de_DE.")] = None,
    truncate: Annotated[bool | None, flag(_SOURCE, None, "Cut a source that is too long.", "--truncate")] = None,
    decoder_input_ids: Annotated[str | None, flag(_SOURCE, "JSON", "Ids that each output goes on from.")] = None,
    decoder_start_token_id: Annotated[int | None, flag(_SOURCE, "ID", "The decoder's first token.")] = None,
    prompt_lookup_num_tokens: Annotated[
        int | None, flag(_SOURCE, "N", "Guess up to N tokens a step from the prompt.")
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

    Options that are not given come from the model's generation_config.json.
    """
    if prompts and input:
        context.fail("give prompts as arguments or with --input, not both")
    if (num_return_sequences or 1) > 1 and not as_json:
        context.fail("--num-return-sequences needs --json, since plain output has one line for each prompt")
    if resume and (prompts or output is None):
        context.fail("--resume needs an --output file, and prompts from --input or stdin")
    options = _given_options(context)
    folder = locate(model, revision) if ranks else model  # once, before other ranks start
    is_split = (ranks or 1) > 1 or _native.Launch().size > 1
    comm = context.with_resource(ranks_of_command(ranks, default=1)) if is_split else None
    load = partial(
        Generator,
        folder,
        revision=None if ranks else revision,
        weight_dtype=weight_dtype,
        kv_dtype=kv_dtype,
        kv_memory=kv_memory,
        device=device,
        threads=threads,
        max_batch_size=max_batch_size,
        prefill_chunk=prefill_chunk,
        comm=comm,
    )
    if comm and comm.rank > 0:
        return load().follow()

    to_prompt = _chat_prompt(system) if chat or system is not None else str
    source = None if prompts else open_input(input)
    if source:
        refuse_same_file(source, output)
    arguments = [
        Line(f"prompt {number}", text if text.strip() else None) for number, text in enumerate(prompts or [], 1)
    ]
    lines = read_lines(source) if source else iter(arguments)
    finished = skip_answered(lines, output, as_json=as_json) if resume and output else Finished()

    with progress_bar("Loading") as show:
        generator = load(on_progress=show)
    generator._in_lockstep = False  # Other ranks only follow, and input may be typed.
    # A missing tokenizer or chat template is one error, not one for every line.
    generator._encode(to_prompt("Hello"), options)

    # Each branch opens the output last, so that a run that cannot start leaves it as it was.
    tally = Tally()
    if prompts and len(prompts) == 1 and not as_json and (prompts[0].strip() or not prefix):
        request = generator.submit(to_prompt(prompts[0]), **options)
        with open_output(output) as file:
            stream(request, file, tally)
    else:
        typed = source is not None and source.isatty()
        if typed:
            report("Type a prompt on each line, and Ctrl-D to end.")
        answers = answer_lines(generator, lines, to_prompt, options)
        with closing(answers), open_output(output, keep=finished.size) as file:
            wanted = sys.stderr.isatty() and not (typed or file.isatty())  # a bar would cross the text on the screen
            with progress_bar("Generating", wanted=wanted) as show:
                total = len(arguments) or (count_lines(input) if wanted else None)
                show(finished.lines, total)
                for done, (line, result) in enumerate(answers, finished.lines + 1):
                    write_line(line, result, file, tally, as_json=as_json)
                    show(done, total)
    report(str(tally))
    if tally.failed:
        raise typer.Exit(1)


def _given_options(context: typer.Context) -> Options:
    """The generation options that the command line sets."""
    given: dict[str, Any] = {
        name: value
        for name, value in context.params.items()
        if name in Options.__annotations__ and value not in (None, ())
    }
    for name in given.keys() & {each.name for each in context.command.params if each.metavar == "JSON"}:
        try:
            given[name] = json.loads(given[name])
        except (ValueError, RecursionError) as error:
            context.fail(f"--{name.replace('_', '-')} is not valid JSON: {error}")
    if context.params["never_stop_early"]:
        if "early_stopping" in given:
            context.fail("--never-stop-early conflicts with --early-stopping and --no-early-stopping")
        given["early_stopping"] = "never"
    return cast(Options, given)


def _chat_prompt(system: str | None) -> Callable[[str], Prompt]:
    opening = [] if system is None else [{"role": "system", "content": system}]
    return lambda text: [*opening, {"role": "user", "content": text}]
