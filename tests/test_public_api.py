"""What is public must keep working for good, so a change to it must be made on purpose.

After adding to it, write the new list with `python tests/test_public_api.py`. No line may go or change,
except to gain an optional argument.
"""

import dataclasses
import importlib
import inspect
import pickle
import pkgutil
import re
from importlib.util import find_spec
from pathlib import Path
from typing import get_origin

import click
import pytest

import aiocoll
import aiocoll.testing
from aiocoll._settings import Settings
from aiocoll.cli import main

PINNED = Path(__file__).with_name("public_api.txt")
INTERNAL = {"cli"}
# The module of each of these needs the library of the same name.
INTEGRATIONS = {"dask", "ray", "torch", "torchft"}
# make test-torch has this library.
CHECKED_ELSEWHERE = "aiocoll.torchft"
MADE_BY_USERS = {"CompressionState", "Network", "ProcessGroupAiocoll", "Replicas", "Residual"}


def public_modules():
    names = [module.name for module in pkgutil.iter_modules(aiocoll.__path__)]
    return ["aiocoll"] + [f"aiocoll.{name}" for name in names if name[0] != "_" and name not in INTERNAL]


def signature(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return "(…)"
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return re.sub(r"<module '(\w+)'.*?>", r"\1", str(inspect.Signature(bare)))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + signature(value) * (callable(value) and not get_origin(value))
        return
    bases = [base.__name__ for base in value.__mro__[1:-1] if issubclass(value, BaseException | tuple)]
    bases = [base for base in bases if not base.startswith("_") and base != "Generic"]
    yield f"class {name}({', '.join(bases)})"
    own = [base for base in value.__mro__ if base.__module__.startswith("aiocoll")]
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    for member in sorted({*fields, *(member for base in own for member in vars(base))}):
        attribute = getattr(value, member, None)
        if member[0] != "_" or (member == "__init__" and value.__name__ in MADE_BY_USERS):
            yield f"{name}.{member}{signature(attribute) * inspect.isroutine(attribute)}"


def describe_module(name):
    if name == "command line":
        context = click.Context(main)
        for command in main.list_commands(context):
            for parameter in main.get_command(context, command).params:
                yield f"aiocoll {command} {' '.join(parameter.opts)}"
        yield from (f"AIOCOLL_{field.name.upper()}" for field in dataclasses.fields(Settings))
        return
    module = importlib.import_module(name)
    for member in sorted(module.__all__):
        yield from describe(f"{name}.{member}", getattr(module, member))


SECTIONS = [*public_modules(), "command line"]


def pinned():
    sections = (section.strip().splitlines() for section in PINNED.read_text().split("# ")[1:])
    return {title: lines for title, *lines in sections}


def test_no_public_module_has_come_or_gone():
    assert list(pinned()) == SECTIONS


@pytest.mark.parametrize("section", [section for section in SECTIONS if section != CHECKED_ELSEWHERE])
def test_public_names_and_signatures(section):
    if (library := section.removeprefix("aiocoll.")) in INTEGRATIONS:
        pytest.importorskip(library)
    assert list(describe_module(section)) == pinned()[section]


@pytest.mark.parametrize(
    "value",
    [
        aiocoll.Message([1], 0),
        aiocoll.Ragged([1], (1,)),
        aiocoll.Traffic(bytes_sent=1, bytes_received=2),
        aiocoll.CallStats(bytes_sent=1, bytes_received=2, calls=3, failures=0),
        aiocoll.Replicas([b"a"]),
        aiocoll.PeerLostError("lost", [1]),
        aiocoll.DataLostError("lost", 1),
        aiocoll.InternalError("broken"),
        aiocoll.testing.Traffic(1, 2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_pickles_name_no_private_module(value):
    pickled = pickle.dumps(value)
    assert b"aiocoll._" not in pickled
    assert b"aiocoll.testing._" not in pickled
    assert b"aiocoll_transports" not in pickled
    assert repr(pickle.loads(pickled)) == repr(value)


if __name__ == "__main__":
    sections = {
        name: pinned()[name]
        if name == CHECKED_ELSEWHERE and not find_spec("torchft")
        else describe_module(name)
        for name in SECTIONS
    }
    PINNED.write_text("\n".join("\n".join([f"# {name}", *lines, ""]) for name, lines in sections.items()))
