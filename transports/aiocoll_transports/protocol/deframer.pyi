from aiocoll_transports.protocol.link import Link

class Deframer:
    def feed(self, link: Link, data: bytes) -> None: ...
