"""Plait's public names, signatures and flags as plain data, and what one such record lacks of an earlier one.

To record a release: `python tests/python/released/surface.py > tests/python/released/COMMIT.json`.
"""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
import sys
import typing

import typer

import plait
from plait import _native
from plait.cli import _application

# Public methods return these, but no module exports them.
_RETURNED = {"Generator.info": _native.ModelInfo, "Generator.stats()": _native.Stats}
# Only Plait makes these, from private objects.
_HANDLES = {"Communicator", "History", "ModelInfo", "Pending", "Plan", "Received", "Request", "Stats", "Work"}
_PROTOCOLS = ("__call__", "__enter__", "__iter__", "__aiter__", "__len__", "__getitem__", "__contains__")


def packages():
    return ["plait", *(f"plait.{each.name}" for each in pkgutil.iter_modules(plait.__path__) if each.ispkg)]


def describe(package):
    """Each public name of a package, with its parameters if it is a function, and for the command line, its flags."""
    module, surface = importlib.import_module(package), {}
    exported = {name: getattr(module, name) for name in getattr(module, "__all__", ())}
    for name, value in (exported | (_RETURNED if package == "plait.generate" else {})).items():
        surface[name] = _parameters(value)
        if inspect.isclass(value):
            surface |= {f"{name}.{member}": parameters for member, parameters in _members(value)}
    if package == "plait.cli":
        surface |= _commands("plait", typer.main.get_command(_application()))
    return surface


def breaks(released, current):
    """What a program written against `released` would miss in `current`."""
    for name, parameters in released.items():
        if name not in current:
            yield f"{name} is gone"
        elif parameters is not None:
            yield from (f"{name}: {problem}" for problem in _changes(parameters, current[name] or []))


def _changes(old, new):
    """A parameter is a string such as "x", "x=1" or "*x", and those after "*" are passed by name."""
    (old_ordered, old_named), (new_ordered, new_named) = _split(old), _split(new)

    # A command's last argument may come to take several values.
    if old_ordered[-1:] == ["ARGUMENT"] and new_ordered == [*old_ordered[:-1], "ARGUMENT..."]:
        new_ordered = old_ordered

    def serves(now, before):
        return now == before or ("=" not in before and now.startswith(before + "="))

    for index, before in enumerate(old_ordered):
        if not any(serves(now, before) for now in new_ordered[index : index + 1]):
            yield f"argument {index} is no longer {before}"
    for before in old_named:
        if not any(serves(now, before) for now in new):
            yield f"{before} is gone or has changed"
    for now in new_ordered + new_named:
        if now not in old and "=" not in now and not now.startswith("*"):
            yield f"{now} is required"


def _split(parameters):
    cut = parameters.index("*") if "*" in parameters else len(parameters)
    return parameters[:cut], parameters[cut + 1 :]


def _parameters(value):
    if not inspect.isfunction(inspect.unwrap(getattr(value, "__func__", value))):
        return None
    ordered, named = [], []
    for each in inspect.signature(value).parameters.values():
        default = "" if each.default is each.empty else "=" + re.sub(r" at 0x\w+", "", repr(each.default))
        text = {each.VAR_POSITIONAL: "*args", each.VAR_KEYWORD: "**kwargs"}.get(each.kind, each.name + default)
        (named if each.kind >= each.KEYWORD_ONLY else ordered).append(text)
    return [*ordered, "*", *named] if named else ordered


def _members(kind):
    if typing.is_typeddict(kind):
        yield from ((key, None) for key in kind.__annotations__)
    if dataclasses.is_dataclass(kind):
        yield from ((field.name, None) for field in dataclasses.fields(kind))
    if issubclass(kind, tuple):  # Callers unpack it, so it cannot grow.
        yield f"({', '.join(kind._fields)})", None
    if issubclass(kind, Exception):
        yield from ((f"(is a {base.__name__})", None) for base in kind.__mro__[1:-1])
    protocols = _PROTOCOLS if kind.__name__ in _HANDLES else ("__init__", *_PROTOCOLS)
    for base in reversed(kind.__mro__):
        for name in vars(base) if base.__module__.startswith("plait") else ():
            if not name.startswith("_") or name in protocols:
                yield name, _parameters(getattr(kind, name))


def _commands(path, command):
    arguments, flags = [], []
    for each in command.params:
        shape = "!" * getattr(each, "is_flag", False) + "..." * (each.multiple or each.nargs < 0)
        shape += "" if each.required else f"={each.default!r}"
        if each.param_type_name == "argument":
            arguments.append("ARGUMENT" + shape)
        else:
            flags += [spelling + shape for spelling in (*each.opts, *each.secondary_opts)]
    surface = {path: [*arguments, "*", *flags]}
    for name, child in getattr(command, "commands", {}).items():
        surface |= _commands(f"{path} {name}", child)
    return surface


def _as_json(surfaces):
    """One name on each line."""
    blocks = []
    for package, surface in surfaces.items():
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(parameters)}" for name, parameters in surface.items())
        blocks.append(f"{json.dumps(package)}: {{\n{lines}\n}}")
    return "{\n" + ",\n".join(blocks) + "\n}"


if __name__ == "__main__":
    print(_as_json({package: describe(package) for package in sys.argv[1:] or packages()}))
