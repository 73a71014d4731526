"""`torch://host:port` stores: a client of the TCPStore that torchrun's agent serves at MASTER_PORT."""

import asyncio
import datetime
import importlib.util
from functools import partial
from typing import Any

from aiocoll._stores.client import StoreClient, route_to
from aiocoll._stores.serial_executor import SerialExecutor
from aiocoll._stores.torch_store import TorchStore
from aiocoll._stores.wire import StoreRequest, Verb
from aiocoll_transports.errors import RendezvousError
from aiocoll_transports.net.sockets import TcpAddress


class TorchrunStore(StoreClient):
    advice = "torchrun's agent should serve it; check that MASTER_ADDR leads to that host"

    def __init__(self, address: TcpAddress, liveness_timeout: float) -> None:
        super().__init__()
        self._address = address
        self._timeout = datetime.timedelta(seconds=liveness_timeout)
        self._executor = SerialExecutor()
        self._dialling = asyncio.Lock()
        self._client: TorchStore | None = None
        if not importlib.util.find_spec("torch"):
            raise RendezvousError(f"store={str(self)!r} needs torch: install it, or give another store=")

    def __str__(self) -> str:
        return f"torch://{self._address}"

    async def route(self) -> str:
        route = await self._reach(partial(route_to, self._address))  # torch's own wait cannot be cancelled
        async with self._dialling:
            self._client = self._client or TorchStore(
                await self._reach(partial(self._executor.run, self._dial))
            )
        return route

    async def close(self) -> None:
        await super().close()
        if self._client:
            self._client.release()

    async def _perform(self, request: StoreRequest) -> bytes | None:
        if self._client is None:
            await self.route()
        assert self._client
        verb, key, value, expected = request
        if verb == Verb.SET:
            await self._client.set(key, value)
        elif verb == Verb.DELETE:
            await self._client.delete(key)
        elif verb == Verb.GET:
            return await self._client.compare_set(key, b"", b"")
        else:
            return await self._client.compare_set(key, expected, value)
        return None

    def _dial(self) -> Any:
        distributed = importlib.import_module("torch.distributed")
        try:
            return distributed.TCPStore(*self._address, is_master=False, timeout=self._timeout)
        except RuntimeError as error:
            raise OSError(str(error).partition("\n")[0]) from None
