"""Programs and scripts written against a release keep working."""

import json
from pathlib import Path

import pytest

from processes import run_python
from released import surface

RECORDS = [json.loads(file.read_text()) for file in sorted(Path(__file__).parent.glob("*.json"))]


@pytest.mark.parametrize("package", sorted({package for record in RECORDS for package in record}))
def test_every_released_name_signature_and_flag_remains(package):
    if package == "plait.tensorflow":  # TensorFlow stays out of the process that runs PyTorch's tests.
        current = json.loads(run_python(Path(surface.__file__).read_text(), package))[package]
    else:
        current = surface.describe(package)
    assert [problem for record in RECORDS for problem in surface.breaks(record.get(package, {}), current)] == []


@pytest.mark.parametrize(
    ("parameters", "problem"),
    [
        ("a b=1 * c=2", None),
        ("a=0 b=1 c=2 * d=3 **kwargs", None),
        ("b=1 a * c=2", "argument 0 is no longer a"),
        ("a * b=1 c=2", "argument 1 is no longer b=1"),
        ("a b=1 * c=3", "c=2 is gone or has changed"),
        ("a b=1", "c=2 is gone or has changed"),
        ("a b=1 * c=2 d", "d is required"),
    ],
)
def test_which_changes_break_a_caller(parameters, problem):
    problems = surface.breaks({"f": ["a", "b=1", "*", "c=2"]}, {"f": parameters.split()})
    assert next(problems, None) == (problem and f"f: {problem}")


def test_only_a_commands_last_argument_may_come_to_take_several():
    old = {"f": ["ARGUMENT", "ARGUMENT", "*"]}
    assert not [*surface.breaks(old, {"f": ["ARGUMENT", "ARGUMENT...", "*"]})]
    assert [*surface.breaks(old, {"f": ["ARGUMENT...", "ARGUMENT", "*"]})]


def test_a_missing_name_breaks_a_caller():
    assert list(surface.breaks({"f": None}, {"g": None})) == ["f is gone"]
