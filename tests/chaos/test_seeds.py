"""The commands in the manual, and the one that a failure prints, play the seeds that they name."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from support.chaos import processes, simulated
from support.chaos.planted import PLANTS, planted
from support.chaos.seeds import PROCESSES, SIMULATED
from support.commands import ROOT
from support.manual import PAGES

COMMANDS = sorted(
    {line for page in PAGES for line in re.findall(r"^(?:\w+=\S+ )*CHAOS_.*", page.read_text(), re.M)}
)
SUITES = {seeds.test: seeds for seeds in (SIMULATED, PROCESSES)}


def seeds_played(command):
    """By test, those that pytest selects when it is started as `make` would start it."""
    words = shlex.split(command, comments=True)
    make = words.index("make")
    inherited = {k: v for k, v in os.environ.items() if not re.match(r"CHAOS_|MAKE|(CI|SLOW|ARGS)$", k)}
    options = {
        "env": inherited | dict(word.split("=", 1) for word in words[:make]),
        "cwd": ROOT,
        "text": True,
    }
    recipe = subprocess.check_output([*words[make:], "--dry-run"], **options)
    _, *args = shlex.split(recipe.splitlines()[-1])
    collect = [sys.executable, "-m", "pytest", *args, "--collect-only", "tests/chaos/test_chaos.py"]
    listing = subprocess.check_output(collect, **options)
    played = {}
    for test, first, last in re.findall(r"::(\w+)\[(\d+)-(\d+)]", listing):
        played.setdefault(test, []).extend(range(int(first), int(last) + 1))
    return played


def test_the_manual_shows_both_variables():
    assert all(any(f"{seeds.variable}=" in line for line in COMMANDS) for seeds in SUITES.values())


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_documented_command(command):
    (seeds,) = (seeds for seeds in SUITES.values() if f"{seeds.variable}=" in command)
    count = int(re.search(rf"{seeds.variable}=(\d+)", command)[1])
    assert seeds_played(command)[seeds.test] == list(range(count))


@pytest.mark.slow
@pytest.mark.parametrize("seeds", SUITES.values(), ids=SUITES)
def test_a_failure_prints_the_command_that_repeats_it(seeds, monkeypatch):
    monkeypatch.setenv("AIOCOLL_CHUNK_SIZE", "4 K")
    with planted("one_wrong_element"), pytest.raises(AssertionError, match=r"\[value]") as failure:
        seeds.check([123], lambda seed: simulated.play(PLANTS["one_wrong_element"].program))
    heading, command = failure.value.__notes__[-1].splitlines()
    assert heading.startswith("Seed 123 failed")
    assert "AIOCOLL_CHUNK_SIZE='4 K' " in command
    assert seeds_played(command) == {seeds.test: [123]}


@pytest.mark.parametrize("count", [1, 49, 50, 51, 1234])
def test_any_count_is_played_exactly(count, monkeypatch):
    monkeypatch.setenv("CHAOS_SEEDS", str(count))
    monkeypatch.setenv("CHAOS_FIRST_SEED", "7")
    batches = list(SIMULATED.batches())
    assert [seed for batch in batches for seed in batch.values[0]] == list(range(7, 7 + count))
    assert not any(batch.marks for batch in batches)


@pytest.mark.parametrize("count", ["0", "-3", "many"])
def test_a_bad_count_is_refused(count, monkeypatch):
    monkeypatch.setenv("CHAOS_SEEDS", count)
    with pytest.raises(ValueError, match=f"CHAOS_SEEDS={count} is not"):
        list(SIMULATED.batches())


@pytest.mark.slow
def test_a_variable_wins_over_the_settings_of_a_program(monkeypatch):
    monkeypatch.setenv("AIOCOLL_INTERFACE", "no-such-interface")
    with processes.supervisor() as play:
        (violation, *_) = play(PLANTS["one_wrong_element"].program).violations
    assert "no-such-interface" in violation.text
