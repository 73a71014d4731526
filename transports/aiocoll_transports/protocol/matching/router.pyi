from aiocoll_transports.engine.reactor import Reactor
from aiocoll_transports.protocol.wire.channel import Router

class Switchboard(Router):
    max_unmatched: int
    def __init__(self, reactor: Reactor, max_unmatched: int) -> None: ...
    def remove_scope(self, context: int) -> None: ...
