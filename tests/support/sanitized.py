"""A pytest plugin for `make test-sanitizers`: no test passes on modules that were built without them."""

import importlib.util
from pathlib import Path

import pytest

from support.commands import ROOT


def compiled_modules():
    for root, package in (ROOT, "aiocoll"), (ROOT / "transports", "aiocoll_transports"):
        for source in (root / package).rglob("*.pyx"):
            yield ".".join(source.relative_to(root).with_suffix("").parts)


def pytest_sessionstart():
    libraries = [Path(importlib.util.find_spec(name).origin) for name in compiled_modules()]
    assert libraries
    for library in libraries:
        code = library.read_bytes()
        if b"__asan_report_" not in code or b"__ubsan_handle_" not in code:
            raise pytest.UsageError(f"{library} would be imported, and was not built with ASan and UBSan")
