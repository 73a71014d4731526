"""What a leader and its followers say to each other."""

from typing import Annotated, ClassVar, TypeAlias

import msgspec

from aiocoll_transports.net.addresses import PublishedAddresses, best_address
from aiocoll_transports.net.card import Card
from aiocoll_transports.net.record import Id, Record
from aiocoll_transports.net.sockets import TcpAddress, is_loopback

MAX_APPLICATION = 1 << 14
MAX_ANSWER = 64 << 20

GIVING_UP = b"?"
"""From a follower whose time is up, and who wants to be told why."""


class Invitation(Record, frozen=True):
    """What a leader publishes in the store. `id` is fresh each time, so its listener knows a stale one."""

    id: Id
    addresses: PublishedAddresses
    machine: str
    reason: str = "the route to the store"

    @property
    def address(self) -> TcpAddress:
        return self.addresses[0].tcp

    def address_for(self, follower: Card) -> TcpAddress:
        return best_address(follower.addresses, self.addresses, follower.machine == self.machine)

    def is_out_of_reach(self, machine: str) -> bool:
        return is_loopback(self.address.host) and machine != self.machine


class Application(Record, frozen=True):
    """A follower's card, and the place that it asks for."""

    card: Card
    rank: int
    size: Annotated[int, msgspec.Meta(lt=2**31)]

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.size:
            raise ValueError(f"there is no rank {self.rank} of {self.size}")


class Roster(Record, frozen=True, tag=True):
    """The group has formed."""

    run: Id
    cards: tuple[Card, ...]


class Rejection(Record, frozen=True, tag="Refusal"):
    """The follower will not be in a group, for this reason."""

    longest_text: ClassVar[int] = MAX_ANSWER

    reason: str


class TooLate(Record, frozen=True, tag=True):
    """This meeting is over; the follower should look in the store for the next."""


Answer: TypeAlias = Roster | Rejection | TooLate


def parse_answer(data: bytes) -> Answer:
    answer: Answer = msgspec.msgpack.decode(data, type=Answer)
    return answer
