"""Races broadcast and allreduce against Gloo between two network namespaces, on links that are hard to fill.

\b
long     40 ms each way, added by a process that holds the frames back, and no limit on the rate
capped   1 Gbit/s, of which one TCP connection gets at most a quarter
clean    1 Gbit/s, to show what streams cost where they are not needed
free     no limit but the processors

It needs root, iproute2 and nftables. aiocoll runs with its default settings, and held to one stream.
"""

import json

import click
from hosts import Cluster, Layout, check_needs, race

from aiocoll.cli._types import SIZE

DELAY, MBITS = 0.04, 1000
LINKS = "long", "capped", "clean", "free"


def measure(link, collective, size, rounds, gloo):
    with Cluster(2, rate=f"{MBITS}mbit" if link == "clean" else None) as cluster:
        if link == "long":
            cluster.delay(1, DELAY)
        elif link == "capped":
            for host in cluster.hosts:
                cluster.cap_flows(host, MBITS, MBITS // 4)
        return race(cluster, Layout(2, 2, gloo=True, collective=collective, streams=(1,)), size, rounds, gloo)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("links", nargs=-1, type=click.Choice(LINKS))
@click.option("--size", type=SIZE, default="64MiB")
@click.option("--rounds", type=click.IntRange(1), default=5)
@click.option("--gloo/--no-gloo", default=True)
@click.option("--json", "report", type=click.File("w", lazy=False), help="Also write the seconds here.")
def main(links, size, rounds, gloo, report):
    check_needs(size, gloo)
    print(f"{size:,} bytes, median of {rounds}; each contender's time ÷ aiocoll's")
    figures = {}
    for link in links or LINKS:
        for collective in "broadcast", "allreduce":
            seconds = figures[f"{link} {collective}"] = measure(link, collective, size, rounds, gloo)
            for name, took in seconds.items():
                speed = f"{size / 2**20 / took:8.1f} MiB/s {took / seconds['aiocoll']:5.2f}×"
                print(f"{link:7}{collective:10}{name:14}{speed}", flush=True)
    if report:
        json.dump(figures, report, indent=1)


if __name__ == "__main__":
    main()
