"""Opens the store that a URL's scheme stands for."""

from collections.abc import Callable
from functools import partial

from aiocoll._settings import Settings
from aiocoll._stores.client import StoreClient
from aiocoll._stores.embedded import EmbeddedStore
from aiocoll._stores.url import StoreUrl, file_directory, split_url, tcp_address
from aiocoll_transports.net.credentials import Credentials

Opener = Callable[[Credentials, Settings], StoreClient]


# Each imports its store when it is first used, which keeps `import aiocoll` light.
def _tcp(url: StoreUrl) -> Opener:
    return partial(EmbeddedStore, tcp_address(url))


def _file(url: StoreUrl) -> Opener:
    from aiocoll._stores.file import FileStore

    directory = file_directory(url)
    return lambda credentials, settings: FileStore(directory)


def _redis(url: StoreUrl) -> Opener:
    from aiocoll._stores.redis import RedisStore
    from aiocoll._stores.redis_url import redis_server

    server = redis_server(url)
    return lambda credentials, settings: RedisStore(server, settings.liveness_timeout)


def _mpi(url: StoreUrl) -> Opener:
    from aiocoll._stores.mpi import MpiStore

    if url.rest.strip("/"):
        raise url.problem("takes nothing after mpi://; tell groups apart by name=")
    return lambda credentials, settings: MpiStore()


def _torch(url: StoreUrl) -> Opener:
    from aiocoll._stores.torchrun import TorchrunStore

    address = tcp_address(url)
    return lambda credentials, settings: TorchrunStore(address, settings.liveness_timeout)


SCHEMES = {"tcp": _tcp, "file": _file, "redis": _redis, "rediss": _redis, "mpi": _mpi, "torch": _torch}


def parse_url(text: str) -> Opener:
    """A way to open the store that `text` names. Raises ValueError for a bad URL."""
    url = split_url(text)
    if url.scheme not in SCHEMES:
        known = ", ".join(f"{scheme}://" for scheme in SCHEMES)
        raise url.problem(f"has an unknown scheme; use {known} or a Store object")
    return SCHEMES[url.scheme](url)


def open_store(text: str, credentials: Credentials, settings: Settings) -> StoreClient:
    """The store that `text` names, not yet connected."""
    return parse_url(text)(credentials, settings)
