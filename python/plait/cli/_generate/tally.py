"""What a run has produced, and what it has lost on the way."""

import time

from plait.cli._generate.rows import Row
from plait.cli._terminal import counted, report
from plait.generate import Result
from plait.generate._lengths import TOKENISED_WHOLE

_PLACES_SHOWN = 10


class Places:
    """The rows with one kind of loss, and its total amount."""

    def __init__(self) -> None:
        self.count = self.amount = 0
        self._first: list[str] = []

    def add(self, place: str, amount: int = 1) -> None:
        if amount:
            self.count, self.amount = self.count + 1, self.amount + amount
            if len(self._first) < _PLACES_SHOWN:
                self._first.append(place)

    def __str__(self) -> str:
        others = self.count - len(self._first)
        return ", ".join(self._first) + (f" and {others:,} more" if others else "")


class Tally:
    def __init__(self, *, is_table: bool) -> None:
        self.failed = 0
        self._outputs = self._tokens = 0
        self._truncated, self._unknown, self._unsplit, self._empty = Places(), Places(), Places(), Places()
        self._cut, self._too_wide = Places(), Places()
        self._is_table, self._is_estimate = is_table, False
        self._started = time.perf_counter()

    def add(self, row: Row, result: Result | None) -> None:
        """Count a row, and report its problem if it has one."""
        self._too_wide.add(row.place, row.has_extra_cells)
        if row.problem:
            self.failed += 1
            report(f"plait: {row.place}: {row.problem}")
        if result:
            self._truncated.add(row.place, result.truncated_tokens)
            self._unknown.add(row.place, result.unknown_characters)
            self._unsplit.add(row.place, result.unsplit_sentences)
            self._empty.add(row.place, result.empty_sentences)
            self._cut.add(row.place, sum(sequence.finish_reason == "length" for sequence in result.sequences))
            self._is_estimate |= result.truncated_tokens > 0 and row.length > TOKENISED_WHOLE
            self._outputs += len(result.sequences)
            self._tokens += sum(len(sequence.tokens) for sequence in result.sequences)

    def report(self) -> None:
        """One line for each kind of loss, and then the summary."""
        if (wide := self._too_wide).count:
            report(
                f"{counted(wide.count, 'row')} had more cells than the header ({wide}); all are kept, "
                "but a text that holds the separator needs quotes to be read whole"
            )
        if (cut := self._truncated).count:
            about = "about " if self._is_estimate else ""
            report(f"--truncate cut {counted(cut.count, 'source')}, by {about}{counted(cut.amount, 'token')} ({cut})")
        if (unknown := self._unknown).count:
            report(f"{counted(unknown.amount, 'character')} became the model's unknown token ({unknown})")
        if (unsplit := self._unsplit).count:
            report(
                f"{counted(unsplit.count, 'source')} had several sentences, {unsplit.amount:,} in all ({unsplit}); "
                "a translation model may drop some, unless you add --sentences"
            )
        if (empty := self._empty).count:
            report(f"{counted(empty.amount, 'sentence')} got an empty translation ({empty})")
        # In other modes, a model that goes on with a text usually ends this way.
        if (short := self._cut).count and self._is_table:
            report(f"{counted(short.count, 'row')} ended at the length limit ({short}); --max-new-tokens raises it")
        seconds, unit = time.perf_counter() - self._started, "token" if self._tokens == 1 else "tokens"
        report(
            f"{self._tokens} {unit} in {seconds:.2f} s ({self._tokens / seconds:.1f} tokens/s); "
            f"{self._cut.amount} of {self._outputs} outputs cut by the length limit"
            + (f"; {self.failed} failed" if self.failed else "")
        )
