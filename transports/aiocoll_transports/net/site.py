"""Where a process listens for its peers, and the address that it gives them."""

import socket
from typing import NamedTuple, Self

from aiocoll_transports.net.sockets import (
    Endpoint,
    TcpAddress,
    listen_if_local,
    listen_on,
    local_address,
    resolve,
)


class Site(NamedTuple):
    endpoint: Endpoint
    advertised: str

    @classmethod
    async def choose(cls, route: str, advertise: str | None = None) -> Self:
        """Listen on `advertise` if that is one of this host's addresses, and otherwise on `route`.

        An advertised address that is not ours is taken to be forwarded to us, as behind a NAT.
        """
        endpoints = await resolve(TcpAddress(advertise, 0)) if advertise else []
        if any(endpoint.sockaddr[0] in ("0.0.0.0", "::") for endpoint in endpoints):
            raise ValueError(f"advertise={advertise!r} cannot be dialled; give one address of this host")
        if trial := listen_if_local(endpoints):
            with trial:
                route = advertise = local_address(trial).host
        return cls((await resolve(TcpAddress(route, 0)))[0], advertise or route)

    def listen(self) -> tuple[socket.socket, TcpAddress]:
        """A listening socket on a free port, and the address at which peers reach it."""
        sock = listen_on(self.endpoint)
        return sock, TcpAddress(self.advertised, sock.getsockname()[1])
