"""A pytest plugin for the sanitizers' targets: no test passes on modules that were built without them."""

import importlib.util
from pathlib import Path

import pytest

from support.commands import ROOT

# What instrumented code calls.
SYMBOLS = {"asan": [b"__asan_report_", b"__ubsan_handle_"], "tsan": [b"__tsan_read"]}


def compiled_modules():
    for root, package in (ROOT, "aiocoll"), (ROOT / "transports", "aiocoll_transports"):
        for source in (root / package).rglob("*.pyx"):
            yield ".".join(source.relative_to(root).with_suffix("").parts)


def pytest_addoption(parser):
    parser.addoption("--sanitizer", choices=list(SYMBOLS), default="asan")


def pytest_sessionstart(session):
    sanitizer = session.config.getoption("sanitizer")
    libraries = [Path(importlib.util.find_spec(name).origin) for name in compiled_modules()]
    assert libraries
    for library in libraries:
        code = library.read_bytes()
        if not all(symbol in code for symbol in SYMBOLS[sanitizer]):
            raise pytest.UsageError(f"{library} would be imported, and was not built with {sanitizer}")
