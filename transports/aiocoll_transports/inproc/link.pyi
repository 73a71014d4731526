from typing import final

from aiocoll_transports.protocol.wire.link import Link

@final
class InprocLink(Link):
    @staticmethod
    def pair() -> tuple[InprocLink, InprocLink]: ...
    @staticmethod
    def loopback() -> InprocLink: ...
