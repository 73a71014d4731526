"""Holds the table of steps and bytes in the docs to what is counted on the simulated network."""

import asyncio
import math
import re

import numpy as np
import pytest

import aiocoll.algorithms
from aiocoll.testing import Network
from support.commands import ROOT

STEP = 1e-3
S = 16 * 16 * 8


def read_table():
    text = (ROOT / "docs" / "algorithms.md").read_text()
    section = text.partition("## Steps and bytes")[2].partition("\n## ")[0]
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in section.splitlines()]
    return {(row[0], row[1]): row[2:] for row in [row for row in rows if row][2:]}


TABLE = read_table()


def evaluate(formula, **values):
    expression = formula.removeprefix("≤").replace("−", "-").replace("·", "*")
    return pytest.approx(eval(expression, {"lg": math.log2, "S": S, **values}))


def check(counted, formula, **values):
    stated = evaluate(formula, **values)
    assert counted == stated or (formula.startswith("≤") and 0 < counted < stated.expected), formula


def start(ctx, collective, **options):
    buf = np.ones(S // 8)
    if collective == "barrier":
        return ctx.barrier(**options)
    if collective == "scatter":
        buf = np.ones((ctx.size, S // 8)) if ctx.rank == 0 else None
    elif collective == "alltoall":
        buf = buf.reshape(ctx.size, -1)
    return getattr(ctx, collective)(buf, **options)


def count(collective, size, hosts, **options):
    """Steps, and the network. Only latency takes time, so the time taken is the longest chain of messages."""
    network = Network(latency=STEP, bandwidth=math.inf)

    async def fn(ctx):
        ctx._comm.link_to_all()
        await asyncio.sleep(1)
        await start(ctx, collective, **options)

    network.run(fn, size, hosts=hosts)
    return (network.elapsed - 1) / STEP, network


def test_the_table_has_every_algorithm():
    collectives = {collective for collective, _ in TABLE}
    assert collectives >= {"allreduce", "reduce_scatter", "allgather", "broadcast", "barrier"}
    assert set(TABLE) == {(each, name) for each in collectives for name in aiocoll.algorithms.names(each)}


@pytest.mark.parametrize(("size", "host_count"), [(4, 2), (16, 4)])
@pytest.mark.parametrize(("collective", "name"), TABLE)
def test_steps_and_bytes(collective, name, size, host_count):
    steps, most_bytes, _ = TABLE[collective, name]
    if collective == "scatter":  # the call tells the shape down a tree meanwhile, which the table leaves out
        steps = f"max({steps}, lg(P))"
    few = 16 if name == "shared_two_shot" or collective in ("broadcast", "reduce") else 8
    for base in (2, 4) if name == "bcube" else (None,):
        options = {"base": base} if base else {}
        hosts = [rank % host_count for rank in range(size)]
        counted, network = count(collective, size, hosts, algorithm=name, **options)
        check(counted, steps, P=size, H=host_count, B=base, L=1 if size <= few else 2)
        sent = max(network.traffic(rank).bytes for rank in range(size))
        check(sent // S * S if collective == "scatter" else sent, most_bytes, P=size)


@pytest.mark.parametrize("hosts", ["aaaabbbb", "abcdabcd", "aabbbbb", "abbcccdddd"])
def test_bytes_that_leave_each_host(hosts):
    formula = re.search(r"(\S+) leaves each host", TABLE["allreduce", "hierarchical"][2])[1]
    _, network = count("allreduce", len(hosts), hosts, algorithm="hierarchical")
    for host in set(hosts):
        ranks = [rank for rank, each in enumerate(hosts) if each == host]
        check(network.traffic(ranks, between_hosts=True).bytes, formula, H=len(set(hosts)))
