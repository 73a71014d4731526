"""What the flight recorder and tracing cost a 64 KiB allreduce, in interleaved rounds."""

import statistics
import tempfile

import click
from scaling import check_zero, opposites, rewrite_and_allreduce, timed

import aiocoll


async def costs(ctx, rounds):
    """One context is switched between the three states, so that all run on the same ring."""
    comm, buf = ctx._comm, opposites(ctx, 64 << 10)
    states = {
        "neither": (False, None),
        "recorder": (True, None),
        "recorder and tracing": (True, comm.tracer),
    }
    step, seconds = rewrite_and_allreduce(ctx, buf), {name: [] for name in states}
    for _ in range(rounds):
        for name, (comm.keeps_history, comm.tracer) in states.items():
            seconds[name].append(await timed(ctx, step, 1024))
    check_zero(buf)
    base = seconds.pop("neither")
    return {
        name: statistics.median(a / b for a, b in zip(each, base, strict=True))
        for name, each in seconds.items()
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--rounds", type=click.IntRange(1), default=101)
def main(rounds):
    with tempfile.TemporaryDirectory() as folder:
        for name, ratio in aiocoll.spawn(costs, 2, rounds, trace=folder)[0].items():
            click.echo(f"{name}: {ratio - 1:+.1%}")


if __name__ == "__main__":
    main()
