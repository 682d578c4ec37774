"""Running the prompts of `plait generate` and writing their answers."""

import time
from collections import abc, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import TextIO

from plait.cli._escape import json_line, one_line, printable
from plait.cli._lines import Line
from plait.cli._terminal import report
from plait.generate import Generator, Options, Prompt, Request, Result


@dataclass
class Tally:
    """What a run has produced so far."""

    outputs: int = 0
    tokens: int = 0
    cut: int = 0
    failed: int = 0
    started: float = field(default_factory=time.perf_counter)

    def add(self, result: Result) -> None:
        """Count a result's sequences."""
        for sequence in result.sequences:
            self.outputs += 1
            self.tokens += len(sequence.tokens)
            self.cut += sequence.finish_reason == "length"

    def __str__(self) -> str:
        seconds = time.perf_counter() - self.started
        return (
            f"{self.tokens} tokens in {seconds:.2f} s ({self.tokens / seconds:.1f} tokens/s); "
            f"{self.cut} of {self.outputs} outputs cut by the length limit"
            + (f"; {self.failed} failed" if self.failed else "")
        )


def stream(request: Request, output: TextIO, tally: Tally) -> None:
    """Write one answer as it comes, with its own line breaks."""
    try:
        for chunk in request:
            print(printable(chunk.text), end="", file=output, flush=True)
    finally:
        print(file=output, flush=True)
    tally.add(request.result())


def answer_lines(
    generator: Generator, lines: Iterable[Line], to_prompt: Callable[[str], Prompt], options: Options
) -> abc.Generator[tuple[Line, Result | None], None, None]:
    """Each line with its result, or with its problem filled in. Bad options raise here, before any line is read."""
    waiting: deque[Line] = deque()

    def prompts() -> Iterator[Prompt]:
        for line in lines:
            waiting.append(line._replace(text=None if line.text is None else ""))  # the text is not needed again
            yield [] if line.text is None else to_prompt(line.text)  # refused at once, but it holds the line's place

    def pair(outcome: Result | Exception) -> tuple[Line, Result | None]:
        line = waiting.popleft()
        if isinstance(outcome, Result):
            return line, outcome
        return line if line.text is None else line._replace(problem=str(outcome)), None

    return (pair(outcome) for outcome in generator.map(prompts(), on_error="return", **options))


def write_line(line: Line, result: Result | None, output: TextIO, tally: Tally, *, as_json: bool) -> None:
    """Write the one output line that an input line gets, and report its problem if it has one."""
    if line.problem:
        tally.failed += 1
        report(f"plait: {line.place}: {line.problem}")
    if result:
        tally.add(result)
    text = json_line(_record(result, line.problem)) if as_json else one_line(result.text if result else "")
    print(text, file=output, flush=True)


def _record(result: Result | None, problem: str | None) -> dict[str, object]:
    if result:
        return asdict(result) | {"error": None}
    empty: dict[str, object] = {"text": "", "tokens": [], "log_probs": [], "score": None, "finish_reason": None}
    return empty | {"sequences": [], "prompt_tokens": [], "error": problem}
