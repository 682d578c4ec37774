"""The README and the docs, and the examples in them."""

import re
import shlex
import subprocess
from pathlib import Path

from processes import TIMEOUT

ROOT = Path(__file__).resolve().parents[2]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if page.exists()]
SERVER_URL = "http://127.0.0.1:8000"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    return "".join(blocks(page, "sh")).replace("\\\n", "").replace("scripts/plait", "plait").splitlines()


def serve_arguments(command):
    """What follows `plait serve`, if the command is that."""
    return _arguments_after(command, ["plait", "serve"])


def rec_serve_arguments(command):
    return _arguments_after(command, ["plait", "rec", "serve"])


def _arguments_after(command, start):
    words = shlex.split(command)
    is_that = len(words) > len(start) and [Path(words[0]).name, *words[1 : len(start)]] == start
    return words[len(start) :] if is_that else None


def run_command(command, timeout=TIMEOUT):
    shell = ["bash", "-o", "pipefail", "-c", command]
    process = subprocess.run(shell, input="", capture_output=True, text=True, timeout=timeout, check=False)
    assert process.returncode == 0, f"{command}\n{process.stderr}"
