from aiocoll_transports.protocol.link import Link

class InprocLink(Link):
    @staticmethod
    def pair() -> tuple[InprocLink, InprocLink]: ...
    @staticmethod
    def loopback() -> InprocLink: ...
