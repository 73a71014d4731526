"""`aiocoll store`: serves a store that outlives any rank."""

import asyncio
import os
import signal

import click

import aiocoll


@click.command()
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The port; 0 takes a free one.")
def store(host: str, port: int) -> None:
    """Serve a store and print its URL.

    It runs until Ctrl-C or SIGTERM. It takes its token from AIOCOLL_TOKEN and its certificates from
    AIOCOLL_TLS, as ranks do.
    """
    try:
        aiocoll.run(_serve(host, port))
    except (aiocoll.AiocollError, OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None


async def _serve(host: str, port: int) -> None:
    stopped = asyncio.Event()
    for signum in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(signum, stopped.set)
    async with aiocoll.serve_store(host, port) as server:
        if not any(os.environ.get(name, "").strip() for name in ("AIOCOLL_TOKEN", "AIOCOLL_TLS")):
            click.echo(
                "aiocoll: AIOCOLL_TOKEN is not set, so whoever reaches this store can use it", err=True
            )
        click.echo(server.url)
        await stopped.wait()
