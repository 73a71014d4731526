"""One rank of one contender: the measuring loop that all share. `race.py` starts it."""

import json
import sys
from itertools import islice
from pathlib import Path
from time import perf_counter

from cases import CASES
from contenders import CONTENDERS

CELL_SECONDS, MIN_CALLS = 0.15, 3


async def make(library, call):
    return await call() if library.awaited else call()


async def time_steps(library, steps):
    """The seconds that they take, and what the last call returned."""
    start = perf_counter()
    if library.awaited:
        for data, fresh, call, _ in steps:
            data[:] = fresh
            returned = await call()
    else:
        for data, fresh, call, _ in steps:
            data[:] = fresh
            returned = call()
    return perf_counter() - start, returned


async def measure(library, name, nbytes, iterations):
    """This rank's mean seconds for a step, beyond any lateness that the case puts in."""
    case = CASES[name]
    supply, line_up = case.steps(library, nbytes), library.bind("allreduce", library.zeros(1))

    async def run(count):
        steps = list(islice(supply, count))
        for _ in range(2):  # the second finds every rank awake
            await make(library, line_up)
        seconds, returned = await time_steps(library, steps)
        await make(library, line_up)  # checking must not take a core from a rank still timing
        if not steps[-1].check(returned):
            raise SystemExit(f"{name} of {nbytes} bytes returned a wrong result on rank {library.rank}")
        return seconds / len(steps)

    with case.surroundings():
        await run(1)  # the first call dials, and pages memory in
        pace = library.zeros(1) + await run(max(1, iterations // 200))
        await make(library, library.bind("allreduce", pace))  # the same on all ranks
        iterations = min(iterations, max(MIN_CALLS, int(CELL_SECONDS * library.size / float(pace[0]))))
        if iterations >= 4:
            await run(iterations // 4)
        return await run(iterations) - case.lateness


async def measure_all(library, plan):
    return [await measure(library, *cell) for cell in plan]


def start(program):
    """Be one rank of the contender named on the command line, and leave `program`'s result in a file."""
    name, folder = sys.argv[1], Path(sys.argv[2])
    library = CONTENDERS[name]

    async def main():
        async with library.join(folder):
            result = await program(library, json.loads((folder / "plan.json").read_text()))
        (folder / f"rank-{library.rank}.json").write_text(json.dumps(result))

    library.run(main())


if __name__ == "__main__":
    start(measure_all)
