"""Engines that are timed by their own programs, which must take llama.cpp's arguments."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

from bench import cpu
from bench.quantised.files import PROGRAMS
from bench.speed import works
from bench.worker import BenchError

# A row of llama-batched-bench's table: prompt, new tokens, streams, cache, and seconds and rate of each phase.
_ROW = re.compile(r"^\|\s*(\d+) \|\s*\d+ \|\s*(\d+) \|\s*\d+ \|[^|]+\|([^|]+)\|[^|]+\|([^|]+)\|", re.MULTILINE)


class Peer(NamedTuple):
    """One setting of an engine. Each command is a program's path, with any flags of its own."""

    name: str
    bench: str
    """A llama-bench."""
    batched: str = ""
    """A llama-batched-bench. Without one, long contexts and streams are not timed."""

    def measure(self, model: Path) -> works.Figures:
        short = works.CONTEXTS[0]
        out, _, peak = _run(self.bench, model, f"-p {short} -n {works.DECODED} -r 1 -o json")
        figures = {works.prefill(short) if run["n_prompt"] else works.EMPTY: run["avg_ts"] for run in json.loads(out)}
        figures[works.MEMORY] = peak / 1e6
        if not self.batched:
            return figures
        for prompts, streams in ((",".join(map(str, works.CONTEXTS)), 1), (works.STREAM_PROMPT, works.STREAMS)):
            out, log, _ = _run(self.batched, model, f"-c 4096 -npp {prompts} -ntg {works.DECODED} -npl {streams}")
            if not (rows := _ROW.findall(out + log)):
                raise BenchError(f"{self.batched} printed no table:\n{log[-2000:]}")
            for prompt, _, prefill, decode in rows:
                figures[works.BATCH if streams > 1 else works.decode_at(int(prompt))] = float(decode)
                if streams == 1:
                    figures.setdefault(works.prefill(int(prompt)), float(prefill))
        return figures


def llama_cpp() -> list[Peer]:
    """Flash attention suits its prefill and not its decoding. A mapped file would count beside the repacked weights."""
    bench, batched = (shlex.quote(str(PROGRAMS / name)) for name in ("llama-bench", "llama-batched-bench"))
    return [
        Peer("llama.cpp", f"{bench} {flags}", f"{batched} {flags}") for flags in ("-fa on -lm none", "-fa off -lm none")
    ]


def _run(command: str, model: Path, arguments: str) -> tuple[str, str, int]:
    """Its output, its log, and the most bytes that it had resident."""
    words = [*shlex.split(command), "-m", str(model), "-t", str(cpu.physical_cores()), *arguments.split()]
    words[0] = os.path.abspath(words[0])
    # Some write a log into the folder that they run in.
    with (
        TemporaryFile("w+", errors="replace") as out,
        TemporaryFile("w+", errors="replace") as log,
        TemporaryDirectory() as folder,
    ):
        try:
            process = subprocess.Popen(words, stdout=out, stderr=log, cwd=folder)
        except OSError as error:
            raise BenchError(f"cannot run {words[0]}: {error.strerror}") from error
        _, process.returncode, usage = os.wait4(process.pid, 0)
        out.seek(0)
        log.seek(0)
        if process.returncode:
            raise BenchError(f"{words[0]} failed:\n{log.read()[-2000:]}")
        return out.read(), log.read(), 1024 * usage.ru_maxrss
