"""Follows the tutorial as a reader does: saves its files, types its commands, and compares what they print.

A file is a block after a paragraph that says "Save this as `name`". A terminal is a `console` block.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import ROOT
from support.manual import blocks
from support.snippets import file_name

TUTORIAL = ROOT / "docs/tutorial.md"


def comparable(output):
    """Each rank's lines keep their order, but ranks mix. Times and algorithms depend on the machine."""
    lines = re.sub(r"(?<=passed) in [\d.]+s|(?<=algorithm=)\w+", "", output).splitlines()
    return sorted(lines, key=lambda line: re.match(r"(\[\d+\])?", line)[0])


def type_into_shell(commands, folder):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "COLUMNS": "80"}
    command = ["bash", "-c", "\n".join(["exec 2>&1", *commands])]
    return subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


def follow(page, folder):
    """Returns the commands that it ran."""
    typed, found = [], blocks(page)
    for index, block in enumerate(found):
        if block.info in ("python", "ini"):
            name = file_name(found, index)
            assert name, f"the block at line {block.map[0] + 1} is not a file to save"
            (folder / name).write_text(block.content)
        elif block.info == "console":
            prompt = re.compile(r"^\$ (.*)\n", re.MULTILINE)
            commands = prompt.findall(block.content)
            done = type_into_shell(commands, folder)
            assert comparable(done.stdout) == comparable(prompt.sub("", block.content)), done.stdout
            assert done.returncode == 0, f"{commands} failed"
            typed += commands
    return typed


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_the_tutorial_prints_what_it_shows(tmp_path):
    typed = follow(TUTORIAL, tmp_path)
    assert typed == re.findall(r"^\$ (.*)", TUTORIAL.read_text(), re.MULTILINE)

    # Its last exercise.
    code = tmp_path / "resilient.py"
    code.write_text(code.read_text().replace("await ctx.agree(total is not None)", "total is not None"))
    assert "assert 128 == 96" in type_into_shell([f"{typed[-1]} -x"], tmp_path).stdout


def follow_one_step(folder, code, shown, intro="Save this as `step.py`:"):
    page = folder / "page.md"
    page.write_text(f"{intro}\n\n```python\n{code}\n```\n\n```console\n$ python -S step.py\n{shown}\n```\n")
    return follow(page, folder)


def test_ranks_may_print_in_any_order(tmp_path):
    assert follow_one_step(tmp_path, r"print('[1] b\n[0] a')", "[0] a\n[1] b") == ["python -S step.py"]


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("print('[0] 1')", "[0] 2"),
        ("print('[0] 1')", "[0] 1\n[1] 1"),
        (r"print('[0] b\n[0] a')", "[0] a\n[0] b"),
        ("import warnings; print('a'); warnings.warn('b')", "a"),
        ("print('a'); raise SystemExit(1)", "a"),
    ],
    ids=["value", "lacking line", "order within a rank", "warning", "exit status"],
)
def test_a_wrong_step_is_found(tmp_path, code, shown):
    with pytest.raises(AssertionError):
        follow_one_step(tmp_path, code, shown)


def test_code_that_is_never_saved_is_found(tmp_path):
    with pytest.raises(AssertionError, match="line 3 is not a file"):
        follow_one_step(tmp_path, "print('a')", "a", intro="Look:")
