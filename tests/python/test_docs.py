"""The examples in the README and the docs run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from processes import TIMEOUT, run_python

ROOT = Path(__file__).parents[2]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if page.exists()]
HUB_NAME = re.compile(r"(?:HuggingFaceTB|openai-community|distilbert|google-t5|google)/[\w.-]+")
# Set-up, builds and benchmarks against peers have checks of their own.
COMMAND = re.compile(r"(\w+=\S+ )*(plait |scripts/plait (generate|info|bench comm)|printf )")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line.replace("scripts/plait", "plait") for line in lines if COMMAND.match(line)]


@pytest.fixture
def prepare(hub_model, tmp_path, monkeypatch):
    """Move to an empty folder, with the models that an example names at hand."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    return lambda example: [hub_model(name) for name in HUB_NAME.findall(example)]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples(prepare, page):
    program = "\n".join(blocks(page, "python"))
    prepare(program)
    assert run_python(program)


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands(prepare, page):
    for command in commands(page):
        prepare(command)
        shell = ["bash", "-o", "pipefail", "-c", command]
        process = subprocess.run(shell, input="", capture_output=True, text=True, timeout=TIMEOUT, check=False)
        assert process.returncode == 0, f"{command}\n{process.stderr}"
