"""The errors, by whose fault they are.

AiocollError                    something outside the caller's code, or between ranks
├── CollectiveTimeoutError      also a TimeoutError
├── PeerLostError               also a ConnectionError
├── AbortedError
├── MismatchError
├── RendezvousError
├── TransportError
│   └── DataLostError
├── DeviceError
└── ClosedError
TypeError, ValueError           the caller's mistake, raised by the call itself
InternalError                   a bug in aiocoll
"""

from collections.abc import Iterable


class AiocollError(Exception):
    """The base of the errors that come from other ranks, the network or a device, not from a bad argument."""


class CollectiveTimeoutError(AiocollError, TimeoutError):
    """A call ran out of time. `missing` lists the ranks that had not made it, or did not answer."""

    def __init__(self, message: str, missing: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing = sorted(missing)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.args, self.__dict__


class PeerLostError(AiocollError, ConnectionError):
    """The call needs ranks that died, left or cannot be reached. `ranks` lists them."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.args, self.__dict__


class AbortedError(AiocollError):
    """Another rank cancelled the call or failed in it. The attribute `rank` says which."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class MismatchError(AiocollError):
    """Ranks made different calls. The text shows both."""


class RendezvousError(AiocollError):
    """The group could not be formed."""


class TransportError(AiocollError):
    """A transport cannot be used, or a peer broke the protocol or went past a limit."""


class DataLostError(TransportError):
    """A connection broke while it carried this call's data from `rank`. No rank is lost, so try again."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class DeviceError(AiocollError):
    """A GPU has failed or is out of memory, or CUDA cannot be used here."""


class ClosedError(AiocollError):
    """The context has been closed, or belongs to the parent of this forked process."""


class InternalError(AssertionError):
    """An invariant of aiocoll is broken: a bug in the library."""
