"""Blocking contexts of one group, all in this process."""

import concurrent.futures
import contextlib
import threading

import aiocoll.blocking
from support.net import free_port


def on_each(function, items):
    with concurrent.futures.ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


@contextlib.contextmanager
def group(size, **options):
    url = f"tcp://127.0.0.1:{free_port()}"
    ranks = on_each(lambda rank: aiocoll.blocking.connect(url, rank=rank, size=size, **options), range(size))
    try:
        yield ranks
    finally:
        on_each(aiocoll.blocking.Context.close, ranks)


def loop_threads():
    return [thread for thread in threading.enumerate() if thread.name == "aiocoll"]
