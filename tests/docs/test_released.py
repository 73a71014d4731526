"""The snippets and the quick examples of the released commit still run unchanged."""

import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from support.commands import aiocoll_command
from support.snippets import programs, run_programs

pytestmark = pytest.mark.slow

# By `git archive`: its examples, and its pages that have Python in them. A clone may lack the commit.
RELEASE = Path(__file__).with_name("released-eb32906.tar.gz")


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(RELEASE) as files:
        for member in filter(tarfile.TarInfo.isfile, files):
            path = folder / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(files.extractfile(member).read())
    return folder


def test_snippets(release, tmp_path):
    """As one page, so that one interpreter runs them all."""
    page = tmp_path / "manual.md"
    page.write_text("\n".join(path.read_text() for path in sorted(release.rglob("*.md"))))
    assert len(programs(page)) == 10
    done = run_programs(page, tmp_path)
    assert done.returncode == 0, done.stderr


EXAMPLES = {
    "hello.py": (2, "", r"rank 1 of 2 has the sum \[1 3 5\]"),
    "two_contexts.py": (2, "", r"mean gradient: 0\.5"),
    "pipeline.py": (4, "", r"stage 1 on ranks \[1, 3\] saw \[40, 72, 104\]"),
    "experts.py": (2, "", "200 of its own 200 came back right"),
    "train_digits.py": (2, "--epochs 5", r"held-out accuracy 9\d"),
    "overlap.py": (2, "--epochs 5 --width 64 --depth 2", r"held-out accuracy 9\d"),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(release, name):
    ranks, flags, expected = EXAMPLES[name]
    done = aiocoll_command("run", "-n", ranks, release / "examples" / name, *flags.split())
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(expected, done.stdout), done.stdout


def test_the_example_of_tests(release):
    command = [sys.executable, "-m", "pytest", "-q", "examples/test_with_faults.py"]
    done = subprocess.run(command, cwd=release, capture_output=True, text=True)
    assert "16 passed" in done.stdout, done.stdout + done.stderr
    assert done.returncode == 0
