"""What the protocol needs from whoever makes links, and what it offers in return."""

from typing import TYPE_CHECKING, Protocol

from aiocoll_transports.errors import TransportError

if TYPE_CHECKING:
    from aiocoll_transports.protocol.wire.link import Link


class ShortageError(TransportError):
    """One end of a dial is out of descriptors or memory. That may pass, and says nothing of the peer."""


class LinkOwner(Protocol):
    """Takes the links that a connector makes. Members are named by their permanent id."""

    def admits(self, member: int) -> bool:
        """Whether a link from `member` is welcome: it has no working one, and has not been given up."""

    def may_admit_later(self, member: int) -> bool:
        """Whether its link seems to work, but could be resumed if that turns out to be wrong."""

    def attach(self, member: int, link: "Link") -> None:
        """Take over the one link to `member`, whichever side dialled."""

    def dial_failed(self, member: int, error: Exception) -> None:
        """No link will come. The text of `error` says why.

        ConnectionRefusedError: the member is no longer there, or does not admit us.
        ShortageError: dialling again may work.
        Any other TransportError: it is there, but the transport that was asked for cannot be set up.
        Any other OSError: it cannot be reached.
        """

    def on_measured(self, member: int, nbytes: float, is_in_use: bool) -> None:
        """So many bytes should be in flight to fill this link: by what it has carried, or else as a guess."""


class Connector(Protocol):
    """Makes links on demand, and accepts those that others dial."""

    def start(self, owner: LinkOwner) -> None:
        """Begin to hand links to `owner`. Members that dialled earlier have been kept waiting."""

    def dial(self, member: int) -> None:
        """Begin to make a link. Ends, on a later turn of the loop, in `attach` or `dial_failed`."""

    def can_redial(self, member: int) -> bool:
        """Whether its link is of a kind that may break while both members live."""

    def redial(self, member: int) -> None:
        """Close a link that has broken, and `dial` until the member has been silent for too long."""

    def forget(self, member: int) -> None:
        """It has been given up. Stop dialling it, and refuse it if it is waiting."""

    def knows(self, member: int) -> bool:
        """Whether `member` can be dialled at all."""

    def route(self, member: int) -> str:
        """The transport that a link to `member` is expected to use."""

    async def has_exited(self, member: int) -> bool:
        """Whether `member` is known to be gone for good, rather than merely out of reach."""

    async def can_reach(self, member: int) -> bool:
        """Whether its host answers within a few seconds, whatever its process is doing."""

    def close(self) -> None:
        """Stop listening and dialling, at once. Links already attached are their owner's."""

    async def wait_closed(self) -> None:
        """Wait until `close` has left no task or descriptor behind."""
