"""Lists the public names and the commands' flags: `python -m tests.surface > tests/surface.txt`."""

import importlib
import inspect
import re
import types

import typer.main

from popcnn.cli import app

PACKAGES = ("popcnn", *(f"popcnn.{name}" for name in ("bulk", "data", "integer", "nn", "vision")))
# Public too, though in no `__all__`: the first needs PyTorch, and methods return the others.
OTHERS = (
    "popcnn.from_torch",
    "popcnn.graph.preprocessing.Preprocessing",
    "popcnn.plan.summary.StageProfile",
    "popcnn.plan.summary.StageSummary",
    "popcnn.plan.summary.Summary",
)
_PROTOCOLS = ("__call__", "__getitem__", "__iter__", "__len__")


def listing():
    for package in PACKAGES:
        yield from _described(package, importlib.import_module(package))
    for path in OTHERS:
        module, _, name = path.rpartition(".")
        yield from _described(path, getattr(importlib.import_module(module), name))
    top = typer.main.get_command(app)
    yield from _flags("popcnn", top)
    for name, command in sorted(top.commands.items()):
        yield from _flags(f"popcnn {name}", command)


def _described(path, value):
    if isinstance(value, types.ModuleType):
        for name in sorted(value.__all__):
            yield from _described(f"{path}.{name}", getattr(value, name))
    elif isinstance(value, type) and issubclass(value, Exception):
        yield f"{path} derives from {' and '.join(base.__name__ for base in value.__bases__)}"
    elif isinstance(value, type):
        yield f"{path}{_signature(value)}"
        yield from _members(path, value)
    else:
        yield f"{path}{_signature(value)}" if callable(value) else f"{path} = {value!r}"


def _members(path, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("popcnn")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(x for x in names if not x.startswith("_") or x in _PROTOCOLS):
        member = getattr(kind, name, None)
        yield f"{path}.{name}{_signature(member) if callable(member) else ''}"


def _signature(function):
    """Without types, which are spelt differently in each version of Python."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature(
        [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    )


def _flags(name, command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    yield " ".join([f"$ {name}", *map(_argument, arguments)])
    options = (each for each in command.params if each not in arguments)
    for option in sorted(options, key=lambda each: each.opts):
        usage, _ = option.get_help_record(typer.Context(command))
        words = [re.sub(r"[][<>]", "", usage)]  # versions of Typer bracket choices differently
        if not option.is_flag:
            words += ["..."] if option.multiple else []
            words += ["(required)"] if option.required else []
            words += [] if option.default is None else [f"(default {option.default})"]
        yield f"$ {name} {' '.join(words)}"


def _argument(argument):
    text = argument.name.upper() + ("..." if argument.nargs < 0 else "")
    return text if argument.required else f"[{text}]"


if __name__ == "__main__":
    print(*listing(), sep="\n")
