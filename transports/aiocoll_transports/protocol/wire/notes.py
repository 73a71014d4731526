"""What peers tell each other apart from data. Notes are rare, need no credit, and go before data."""

from typing import Annotated, Literal, TypeAlias

import msgspec

from aiocoll_transports import errors

Id: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]
Text: TypeAlias = Annotated[str, msgspec.Meta(max_length=12_000)]
Tag: TypeAlias = Annotated[bytes, msgspec.Meta(min_length=2, max_length=260)]
Signature: TypeAlias = Annotated[bytes, msgspec.Meta(max_length=4096)]


class Failure(msgspec.Struct, frozen=True, array_like=True):
    """Why a call failed, in a form that can travel. Ranks are those of the call's context."""

    kind: Literal["aborted", "timeout", "mismatch", "lost", "transport", "data lost"]
    text: Text
    origin: int
    """The rank that came to this verdict."""
    ranks: tuple[int, ...] = ()
    """Who was missing or is lost, or whose data is."""
    timeout: float = 0.0

    def error(self, call: str) -> errors.AiocollError:
        message = f"{call} failed: {self.text}"
        match self.kind:
            case "aborted" | "timeout":
                return errors.AbortedError(message, self.origin)
            case "mismatch":
                return errors.MismatchError(message)
            case "lost":
                return errors.PeerLostError(message, self.ranks)
            case "transport":
                return errors.TransportError(message)
            case "data lost":
                return errors.DataLostError(message, min(self.ranks, default=None))


class _Note(msgspec.Struct, frozen=True, array_like=True, tag=True):
    pass


class Hello(_Note, frozen=True):
    """The first frame on a link. From here on, an end without `Bye` is a death."""


class Bye(_Note, frozen=True):
    """The last frame on a link."""


class Death(_Note, frozen=True):
    """`witness` has given up a member that died or is out of its reach. `faults/hearsay.py` weighs that."""

    member: Id
    reason: Text
    witness: Id


class Leave(_Note, frozen=True):
    """The sender has closed a context, perhaps because of a loss that is the real one to blame."""

    context: Id
    reason: Text
    cause: Failure | None = None


class Ping(_Note, frozen=True):
    """Asks for a `Pong`, which shows that all sent before has been read."""

    nonce: Id = 0


class Pong(_Note, frozen=True):
    nonce: Id = 0


class InFlight(_Note, frozen=True):
    """It takes this many bytes to fill a link of the job: see `long_links.py`."""

    nbytes: Id
    is_of_this_link: bool = False


class Refusal(_Note, frozen=True):
    """The receiver will not take a message that is still being sent."""

    number: Id
    failure: Failure


class Pull(_Note, frozen=True):
    """The sender will fetch this offer in a side call, rather than grant it."""

    number: Id


class Pulled(_Note, frozen=True):
    number: Id


class Abandon(_Note, frozen=True):
    """The sender has ended the messages of a tag. With no `failure` it answers such a note."""

    context: Id
    tag: Tag
    failure: Failure | None = None


class CallNote(_Note, frozen=True):
    """A note about one collective call."""

    context: Id
    tag: Tag
    epoch: Annotated[int, msgspec.Meta(ge=0, le=255)]
    sequence: Id


class Abort(CallNote, frozen=True):
    failure: Failure


class Probe(CallNote, frozen=True):
    """The sender has waited a while for the receiver."""

    signature: Signature


class Ended(CallNote, frozen=True):
    """Answers a probe or an offer: the call is over on the sender, and did not fail there."""

    signature: Signature | None = None


class Survey(CallNote, frozen=True):
    """The least number that the sender knows of in a round of `surveys.py`. With None, it asks for that."""

    round: Annotated[int, msgspec.Meta(ge=0, le=63)]
    least: Id | None


LONGEST_ROUTE = 64
Route: TypeAlias = Annotated[tuple[Id, ...], msgspec.Meta(min_length=2, max_length=LONGEST_ROUTE)]
Attendance: TypeAlias = Literal["absent", "present", "behind", "ended", "gone"]


class Question(CallNote, frozen=True):
    """Of a roll call. It travels along `route`, from the first of those ranks to the last."""

    number: Id
    route: Route


class Reply(_Note, frozen=True):
    """Travels back along the route of its question."""

    context: Id
    number: Id
    route: Route
    attendance: Attendance


BallotStep: TypeAlias = Literal["ask", "vote", "propose", "accept", "commit"]


class Ballot(CallNote, frozen=True):
    """A step of an agreement. A vote also tells what its sender last accepted, and from which rank."""

    step: BallotStep
    value: bytes
    accepted: bytes
    accepted_from: int
    excluded: tuple[int, ...]


class Expulsion(_Note, frozen=True):
    """The receiver has been excluded from a context."""

    context: Id
    strength: tuple[int, int] = (0, 0)
    """Of the sender's side. Of two that exclude each other at once, the weaker gives way."""


Note: TypeAlias = (
    Hello
    | Bye
    | Death
    | Leave
    | Ping
    | Pong
    | InFlight
    | Refusal
    | Pull
    | Pulled
    | Abandon
    | Abort
    | Probe
    | Ended
    | Survey
    | Question
    | Reply
    | Ballot
    | Expulsion
)

encode = msgspec.msgpack.Encoder().encode
_decoder: msgspec.msgpack.Decoder[Note] = msgspec.msgpack.Decoder(Note)


def decode(data: bytes) -> Note:
    try:
        return _decoder.decode(data)
    except (ValueError, RecursionError) as error:
        raise errors.TransportError(f"a note that makes no sense ({error})") from None
