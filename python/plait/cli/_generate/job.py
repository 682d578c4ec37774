"""The files of one run, and the order of its steps. Every check that can come before opening the output does."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import TextIO

from plait._delimited import MAX_TITLE_LINES, Reader
from plait._text_files import TextFile
from plait.cli._files import refuse_overwriting
from plait.cli._generate.answers import answer_rows, stream, with_progress, write
from plait.cli._generate.json_lines import JsonLines
from plait.cli._generate.lines import Given, Lines, PlainLines, Records, read_whole
from plait.cli._generate.output import open_output, replacing, separators_of, suffix_of
from plait.cli._generate.restriction import Restriction
from plait.cli._generate.resume import EarlierOutput, Finished
from plait.cli._generate.rows import MAX_ROW_LENGTH, Chat, Layout, Row, Source
from plait.cli._generate.table import Table
from plait.cli._generate.tally import Tally
from plait.cli._terminal import progress_bar, report
from plait.generate import Generator, Options, Prompt

_JSON_LINES = (".jsonl", ".ndjson")
_NOT_TEXT = (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".zip", ".bz2", ".xz", ".zst")


@dataclass(frozen=True, kw_only=True)
class Files:
    """The flags that concern input and output. A path of None is stdin or stdout."""

    prompts: list[str]
    input: Path | None
    output: Path | None
    encoding: str | None
    column: str | None
    output_column: str | None
    whole: bool
    as_json: bool
    resume: bool
    retry_failed: bool


class Job:
    """Making one reads the start of the input, and any earlier output, which is quicker than loading a model."""

    def __init__(self, files: Files, options: Options, *, is_chat: bool = False) -> None:
        self._files, self._options, self._restriction = files, options, Restriction(options)
        self._is_typed = not files.prompts and files.input is None and os.isatty(0)
        self._source = _open_source(files)
        self._layout = self._choose_layout(is_chat)
        self._finished, self._rows = Finished(), self._read_rows()
        if files.output and (files.retry_failed or (files.resume and files.output.exists())):
            earlier = EarlierOutput(files.output, self._layout)
            if not files.retry_failed:
                self._finished, self._rows = earlier.skip_answered(self._rows)
            else:
                if self._source.can_reread:
                    report(f"Rows to answer: {earlier.count_unanswered(self._read_rows()):,}")
                self._rows = earlier.with_answers(self._rows)

    def run(self, generator: Generator, to_prompt: Callable[[str | Chat], Prompt]) -> Tally:
        options = self._options
        self._try_a_prompt(generator, to_prompt, options)
        files, tally = self._files, Tally(is_table=self._files.column is not None)
        if (only := self._streamed_row(options)) and only.prompt is not None:
            request = generator.submit(to_prompt(only.prompt), **options)
            bar = progress_bar("Generating", wanted=files.whole and self._has_room_for_bar())
            with bar as show, self._open_output() as output:
                pieces = with_progress(request, show, self._restriction.chunks(request))
                stream(pieces, only, output, separators_of(files.output), is_document=files.whole)
            result = request.result()
            tally.add(self._restriction.checked(only, result), result)
        else:
            self._answer_rows(generator, to_prompt, options, tally)
        return tally

    def _choose_layout(self, is_chat: bool) -> Layout:
        if self._files.as_json:
            return Records(self._options, is_chat=is_chat or self._source.first_chat is not None)
        if isinstance(self._source, JsonLines | Table):
            _refuse_other_kind(self._source, self._files.output)
            return self._source
        return PlainLines(separators_of(self._files.output), is_json=self._restriction.is_json)

    def _read_rows(self) -> Iterator[Row]:
        rows = self._source.rows()
        if self._files.as_json:
            return (row._replace(before="", after="\n", answer=None) for row in rows)
        return rows

    def _try_a_prompt(self, generator: Generator, to_prompt: Callable[[str | Chat], Prompt], options: Options) -> None:
        """A missing tokenizer or chat template is one error, not one for every row."""
        if not self._source.first_chat:
            generator._encode(to_prompt("Hello"), options)
            return
        try:
            generator._encode(to_prompt(self._source.first_chat), options)
        except (ValueError, TypeError):  # The fault may be that row's alone.
            generator._encode(to_prompt([{"role": "user", "content": "Hello"}]), options)

    def _streamed_row(self, options: Options) -> Row | None:
        files = self._files
        if files.as_json or not (files.whole or len(files.prompts) == 1):
            return None
        row = next(self._source.rows())
        # A model may go on from nothing, but a prefix or a splitter needs some text.
        if files.prompts and not (options.get("prefix") or options.get("sentences")):
            return row._replace(prompt=files.prompts[0])
        return row

    def _answer_rows(
        self, generator: Generator, to_prompt: Callable[[str | Chat], Prompt], options: Options, tally: Tally
    ) -> None:
        if self._is_typed and isinstance(self._source, Lines):
            report("Type a prompt on each line, and Ctrl-D to end.")
        wanted = self._has_room_for_bar()
        with progress_bar("Generating", wanted=wanted) as show:
            total, done = self._source.count() if wanted else None, count(self._finished.rows)

            def advance() -> None:
                show(next(done), total)

            answers = answer_rows(generator, self._rows, to_prompt, options, advance if wanted else None)
            with closing(answers), self._open_output() as output:
                advance()
                if not self._finished.size:
                    write(self._layout.opening, output)
                for row, result in answers:
                    row = self._restriction.checked(row, result)
                    tally.add(row, result)
                    if result and not self._files.as_json:
                        result = None if row.problem else self._restriction.answer_alone(result)
                    answer = self._layout.spell(row, result) if row.answer is None else row.answer
                    write(row.before + answer + row.after, output)

    def _has_room_for_bar(self) -> bool:
        """A bar would cross any prompts or answers on the screen."""
        return sys.stderr.isatty() and not (self._is_typed or (self._files.output is None and os.isatty(1)))

    def _open_output(self) -> AbstractContextManager[TextIO]:
        if self._files.retry_failed and self._files.output:
            return replacing(self._files.output, self._layout.encoding)
        return open_output(self._files.output, self._layout.encoding, keep=self._finished.size)


def _open_source(files: Files) -> Source:
    if files.prompts:
        numbered = enumerate(files.prompts, 1)
        rows = [Row(f"prompt {number}", text if text.strip() else None, length=len(text)) for number, text in numbered]
        return Given(rows)
    file = TextFile(files.input, files.encoding)
    refuse_overwriting(files.output, file.status, "the input")
    if files.whole:
        return Given([read_whole(file)])
    if files.column is None:
        if separators_of(file.path) or suffix_of(file.path) in _JSON_LINES:
            report(f"Each line of {file.name} is one prompt; to answer one column and keep the others, give --column")
        return Lines(file)

    reader = Reader(file, MAX_ROW_LENGTH)
    first = next(filter(str.strip, islice(reader.peek(), MAX_TITLE_LINES)), "").lstrip()
    if re.match(r'\[\s*($|\{".*,\s*$)', first):
        raise ValueError(f"{file.name} is a JSON array; JSONL has one object on each line, with no commas between")
    is_json = suffix_of(file.path) in (*_JSON_LINES, ".json") or first.startswith(('{"', '{ "', '[{"'))
    return (JsonLines if is_json else Table)(file, reader, files.column, files.output_column)


def _refuse_other_kind(source: JsonLines | Table, output: Path | None) -> None:
    """A file whose name belies its kind would not open."""
    wrong: tuple[str, ...]
    if isinstance(source, JsonLines):
        kind, wrong = "JSONL", (".csv", ".tsv")
    else:
        kind, wrong = ("TSV", _JSON_LINES) if source.separator == "\t" else ("CSV", (*_JSON_LINES, ".tsv"))
    if suffix_of(output) in (*wrong, *_NOT_TEXT):
        raise ValueError(
            f"the input is {kind}, so the output is too, uncompressed, but it is named {output}; "
            f"end it in .{kind.lower()}"
        )
