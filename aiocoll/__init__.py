"""Collective communications for asyncio: `await ctx.allreduce(buf)`."""

import typing as _typing

from aiocoll import cuda
from aiocoll._collectives.messages import Message
from aiocoll._collectives.operators import Op
from aiocoll._collectives.ragged import Ragged
from aiocoll._collectives.replicas import Replicas
from aiocoll._collectives.residual import Residual
from aiocoll._collectives.stream import Stream
from aiocoll._collectives.wildcards import ANY, NOBODY
from aiocoll._connect import connect, local_group
from aiocoll._context import Context
from aiocoll._diagnostics.stats import CallStats, Stats, Traffic
from aiocoll._engine.operation import Operation
from aiocoll._launch.spawn import spawn
from aiocoll._reshard import ReshardPlan, ReshardReport, Shard
from aiocoll._run import run
from aiocoll._stores.store import Store
from aiocoll_transports.errors import (
    AbortedError,
    AiocollError,
    ClosedError,
    CollectiveTimeoutError,
    DataLostError,
    DeviceError,
    InternalError,
    MismatchError,
    PeerLostError,
    RendezvousError,
    TransportError,
)

if _typing.TYPE_CHECKING:
    from aiocoll._stores.server import StoreServer, serve_store
else:

    def __getattr__(name: str) -> object:
        if name in ("StoreServer", "serve_store"):  # loaded on use, to keep this import quick
            from aiocoll._stores import server

            return getattr(server, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__version__ = "0.1.0"

__all__ = [
    "ANY",
    "NOBODY",
    "AbortedError",
    "AiocollError",
    "CallStats",
    "ClosedError",
    "CollectiveTimeoutError",
    "Context",
    "DataLostError",
    "DeviceError",
    "InternalError",
    "Message",
    "MismatchError",
    "Op",
    "Operation",
    "PeerLostError",
    "Ragged",
    "RendezvousError",
    "Replicas",
    "ReshardPlan",
    "ReshardReport",
    "Residual",
    "Shard",
    "Stats",
    "Store",
    "StoreServer",
    "Stream",
    "Traffic",
    "TransportError",
    "connect",
    "cuda",
    "local_group",
    "run",
    "serve_store",
    "spawn",
]

# Tracebacks and users' pickles must not name private modules, which may move.
for _public in list(globals().values()):
    if isinstance(_public, type) and (
        issubclass(_public, Exception | tuple | Traffic) or _public in (Replicas, Residual)
    ):
        _public.__module__ = __name__
