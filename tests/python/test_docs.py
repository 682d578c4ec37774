"""The examples in the README and the docs run, and their links lead somewhere."""

import os
import re
import sys
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

import pytest

from manual import PAGES, ROOT, SERVER_URL, blocks, commands, rec_serve_arguments, run_command, serve_arguments
from plait import _native
from processes import run_python
from serve.servers import serving

HUB_NAME = re.compile(r"(?:HuggingFaceTB|openai-community|distilbert|google-t5|google)/[\w.-]+")
# scripts/release-check installs, builds, and has the large clients.
RELEASE_CHECKED = ("pip install ", "cmake ", "lm_eval ", "from langchain")


def quick(examples):
    return [example for example in examples if not example.startswith(RELEASE_CHECKED)]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """The file and the anchor of each link or image within the project."""
    text = re.sub(r"`[^`]*`", "", prose(page))
    targets = [target.partition("#") for target in re.findall(r"\]\(([^)]+)\)", text) if "://" not in target]
    return [((page.parent / file).resolve() if file else page, anchor) for file, _, anchor in targets]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def prepare(hub_model, tmp_path, monkeypatch):
    """Move to an empty folder, with the models that an example names at hand."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    return lambda example: [hub_model(name) for name in HUB_NAME.findall(example)]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples(prepare, page):
    program = "\n".join(quick(blocks(page, "python")))
    prepare(program)
    with ExitStack() as servers:
        if SERVER_URL in program:
            server = servers.enter_context(serving(*serve_arguments(commands(page)[0])))
            program = program.replace(SERVER_URL, server.url)
        assert run_python(program)


@pytest.mark.parametrize("page", [page for page in PAGES if quick(commands(page))], ids=lambda page: page.name)
def test_commands(prepare, page):
    with ExitStack() as servers:
        url = ""
        for command in quick(commands(page)):
            prepare(command)
            if arguments := serve_arguments(command):
                url = servers.enter_context(serving(*arguments)).url
            elif arguments := rec_serve_arguments(command):
                url = servers.enter_context(serving(*arguments, command=("rec", "serve"))).url
            else:
                run_command(command.replace(SERVER_URL, url))


def test_links_lead_to_files_and_headings():
    broken = [
        (page.name, file.name, anchor)
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {file for file, _ in links(ROOT / "README.md")} == {ROOT / "README.md"}


def test_the_table_of_families_is_the_registry():
    table = prose(ROOT / "docs/models.md").split("## Families")[1].split("##")[0]
    listed = [
        name
        for row in re.findall(r"^\|.*", table, re.MULTILINE)[2:]
        for name in re.findall(r"`(\w+)`", row.split("|")[2])
    ]
    assert sorted(listed) == _native.system_info()["families"]


@pytest.mark.parametrize("strand", ["speed", "quantised"])
def test_the_charts_and_their_tables_are_those_of_the_stored_run(monkeypatch, strand):
    monkeypatch.syspath_prepend(ROOT)
    files = import_module(f"bench.{strand}.report").published()
    assert files == {path: path.read_text() for path in files}


def test_the_excerpts_in_the_walk_throughs_are_from_the_sources():
    excerpts = blocks(ROOT / "docs/internals.md", "cpp")
    assert excerpts
    for excerpt in excerpts:
        heading, code = excerpt.split("\n", 1)
        source = " ".join((ROOT / heading.removeprefix("// ")).read_text().split())
        assert [part for part in code.split("// ...") if " ".join(part.split()) not in source] == []
