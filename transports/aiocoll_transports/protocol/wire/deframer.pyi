from aiocoll_transports.protocol.wire.link import Link

class Deframer:
    def feed(self, link: Link, data: bytes) -> None: ...
