"""Finding and running the Python on a page of the manual."""

import json
import re
import subprocess
import sys
from typing import NamedTuple

from support.manual import blocks

MARK = "<!-- fragment -->"
RUNNER = """\
import ast, asyncio, inspect, json, sys
import aiocoll, numpy

for source in json.load(sys.stdin):
    code = compile(source, sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if code.co_flags & inspect.CO_COROUTINE:
        asyncio.run(eval(code, {"aiocoll": aiocoll, "asyncio": asyncio, "np": numpy}))
    else:
        exec(code, {"__name__": "__main__"})
"""


class Snippet(NamedTuple):
    source: str
    """Padded, so that its line numbers are the page's."""
    is_fragment: bool


def file_name(found, index):
    """The name under which the paragraph before this block says to save it, if it does."""
    match = index > 1 and re.search(r"Save this as `(.+?)`", found[index - 2].content)
    return match[1] if match else None


def snippets(page):
    found = blocks(page)
    return [
        Snippet(
            "\n" * (block.map[0] + 1) + block.content,
            (index > 0 and MARK in found[index - 1].content) or bool(file_name(found, index)),
        )
        for index, block in enumerate(found)
        if block.type == "fence" and block.info.lower().split()[:1] in (["python"], ["py"], ["python3"])
    ]


def programs(page):
    return [snippet.source for snippet in snippets(page) if not snippet.is_fragment]


def run_programs(page, folder):
    command = [sys.executable, "-c", RUNNER, page]
    return subprocess.run(
        command, input=json.dumps(programs(page)), cwd=folder, text=True, capture_output=True
    )
