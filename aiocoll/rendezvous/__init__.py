"""How ranks find each other: through a store of keys and values that all of them can reach."""

from aiocoll.rendezvous._server import StoreServer, serve_store
from aiocoll.rendezvous._store import Store

__all__ = ["Store", "StoreServer", "serve_store"]
