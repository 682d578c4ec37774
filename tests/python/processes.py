"""Running the command line and Python programs as a user would."""

import os
import subprocess
import sys

PLAIT = [sys.executable, "-m", "plait"]
TIMEOUT = 120


def run_plait(*arguments, input=b"", env=None, **streams):
    """The finished command, with the streams that it wrote decoded."""
    return _run([*PLAIT, *map(str, arguments)], input, env, streams)


def run_python(program, *arguments, env=None):
    """What a program printed. It must succeed."""
    process = _run([sys.executable, "-c", program, *map(str, arguments)], b"", env, {})
    assert process.returncode == 0, process.stderr
    return process.stdout


def error_line(process):
    """The only thing that a failed command wrote."""
    assert process.returncode in (1, 2), process.stderr
    assert not process.stdout
    (line,) = process.stderr.splitlines()
    assert line.startswith("plait: ")
    return line


def _run(command, input, env, streams):
    source = {} if "stdin" in streams else {"input": input}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | source | streams
    process = subprocess.run(command, env=os.environ | (env or {}), timeout=TIMEOUT, check=False, **streams)
    process.stdout, process.stderr = ((stream or b"").decode() for stream in (process.stdout, process.stderr))
    return process
