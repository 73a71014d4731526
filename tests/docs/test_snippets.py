"""Runs the manual's Python.

A snippet that awaits outside a function may take `aiocoll`, `asyncio` and `np` as imported. One that cannot
stand alone has the line `<!-- fragment -->` above it, and is only compiled and searched for unknown calls.
So is a file for the reader to save, which test_tutorial.py runs.
"""

import ast
import importlib.util

import pytest

import aiocoll
from support.manual import PAGES
from support.snippets import MARK, programs, run_programs, snippets


def unknown_calls(page):
    for snippet in snippets(page):
        compile(snippet.source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        for node in ast.walk(ast.parse(snippet.source)):
            match node:
                case ast.Attribute(ast.Name("ctx"), name) if not hasattr(aiocoll.Context, name):
                    yield f"ctx.{name}"
                case ast.Attribute(ast.Name("aiocoll"), name) if not hasattr(aiocoll, name):
                    if not importlib.util.find_spec(f"aiocoll.{name}"):
                        yield f"aiocoll.{name}"


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_snippets_compile_and_name_real_calls(page):
    assert list(unknown_calls(page)) == []


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(programs, PAGES)), ids=lambda page: page.name)
def test_snippets_run(page, tmp_path):
    done = run_programs(page, tmp_path)
    lacking = done.stderr.partition("ModuleNotFoundError: No module named ")[2].strip()
    if lacking and "aiocoll" not in lacking:
        pytest.skip(f"{page.name} needs {lacking}")
    assert done.returncode == 0, f"{done.stderr}\nIf the snippet cannot stand alone, put {MARK} above it."


def test_bad_snippets_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        f"{MARK}\n```python\nawait ctx.allreduse(aiocoll.Replica, aiocoll.testing)\n```\n"
        "```python\nawait asyncio.sleep(0)\n1 / 0\n```\n"
    )
    assert list(unknown_calls(page)) == ["ctx.allreduse", "aiocoll.Replica"]
    complaint = run_programs(page, tmp_path).stderr
    assert 'page.md", line 7' in complaint
    assert "ZeroDivisionError" in complaint
