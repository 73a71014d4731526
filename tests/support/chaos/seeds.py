"""Which seeds to play, as the environment says, and the command that repeats one."""

import os
import shlex
from collections import Counter
from dataclasses import dataclass

import pytest

FIRST = "CHAOS_FIRST_SEED"


def _read(variable, default, least):
    text = os.getenv(variable) or str(default)
    if not text.isdecimal() or int(text) < least:
        raise ValueError(f"{variable}={text} is not a whole number of at least {least}")
    return int(text)


@dataclass(frozen=True)
class Seeds:
    """`variable` says how many seeds `test` plays. Unset, all but the first batch of `default` are slow."""

    test: str
    variable: str
    default: int
    batch: int

    def batches(self):
        first = _read(FIRST, 0, 0)
        seeds = range(first, first + _read(self.variable, self.default, 1))
        for start in range(0, len(seeds), self.batch):
            batch = seeds[start : start + self.batch]
            marks = [pytest.mark.slow] if start and not os.getenv(self.variable) else []
            yield pytest.param(batch, marks=marks, id=f"{batch[0]}-{batch[-1]}")

    def command(self, seed):
        settings = {name: value for name, value in os.environ.items() if name.startswith("AIOCOLL_")}
        variables = settings | {FIRST: str(seed), self.variable: "1"}
        assignments = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
        return f'{assignments} make test ARGS="-k {self.test}"'

    def check(self, batch, play):
        """`play(seed)` returns a verdict. Returns the outcomes of the batch, and prints them for `-rP`."""
        outcomes = Counter()
        for seed in batch:
            try:
                verdict = play(seed)
                if verdict.violations:
                    found = "\n\n".join(f"[{check}] {text}" for check, text in verdict.violations[:10])
                    raise AssertionError(found)
            except BaseException as error:
                error.add_note(f"Seed {seed} failed. To repeat it:\n{self.command(seed)}")
                raise
            outcomes += verdict.outcomes
        print(dict(outcomes.most_common()))
        return outcomes


SIMULATED = Seeds("test_simulated_chaos", "CHAOS_SEEDS", default=200, batch=50)
PROCESSES = Seeds("test_chaos_on_processes", "CHAOS_PROCESS_SEEDS", default=40, batch=4)
