"""Holds the Cython sources to the import contracts in pyproject.toml; import-linter reads only Python."""

import importlib.util
import itertools
import re
import tomllib

import pytest

from support.commands import ROOT

IMPORT = re.compile(r"^[ \t]*(?:from +(\S+) +)?c?import +(\([^)]*\)|.*)", re.MULTILINE)


def forbidden_pairs():
    for contract in tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]:
        if contract["type"] == "forbidden":
            yield from itertools.product(contract["source_modules"], contract["forbidden_modules"])
        elif contract["type"] == "layers":
            for container in contract["containers"]:
                yield from upward_pairs(container, contract["layers"])


def upward_pairs(container, layers):
    above = []
    for layer in layers:
        members = [f"{container}.{name}" for name in re.findall(r"\w+", layer)]
        yield from itertools.product(members, above)
        if "|" in layer:
            yield from itertools.permutations(members, 2)
        above += members


def imports(module, source):
    for origin, names in IMPORT.findall(re.sub("#.*", "", source)):
        base = importlib.util.resolve_name(origin, module.rpartition(".")[0]) + "." if origin else ""
        yield from (base + name for name in re.findall(r"(?:^|[(,])\s*([\w.*]+)", names))


def violations(module, source):
    banned = tuple(
        f"{target}." for owner, target in forbidden_pairs() if f"{module}.".startswith(f"{owner}.")
    )
    return [name for name in imports(module, source) if f"{name}.".startswith(banned)]


def test_cython_sources_keep_the_contracts():
    found = {
        path: violations(".".join(path.relative_to(root).with_suffix("").parts), path.read_text())
        for root, package in [(ROOT, "aiocoll"), (ROOT / "transports", "aiocoll_transports")]
        for pattern in ("*.pyx", "*.px[di]")
        for path in (root / package).rglob(pattern)
    }
    assert found
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "line",
    [
        "import os, aiocoll as top",
        "from aiocoll_transports.tcp.link cimport TcpLink",
        "    cimport aiocoll_transports.shm.link",
        "from aiocoll_transports import (\n    errors,  # fine\n    tcp,\n)",
        "from ...inproc cimport link",
    ],
)
def test_an_import_against_the_direction_is_found(line):
    assert len(violations("aiocoll_transports.protocol.wire.channel", line)) == 1
