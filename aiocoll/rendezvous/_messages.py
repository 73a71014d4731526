"""What a leader and its guests say to each other, as validated JSON."""

import json
from dataclasses import dataclass
from typing import Any, Self

from aiocoll_transports.net.card import Card
from aiocoll_transports.net.checks import check_number, check_text
from aiocoll_transports.net.listing import Listing, best_address, parse_listings
from aiocoll_transports.net.sockets import TcpAddress, is_loopback

MAX_APPLICATION = 1 << 14
MAX_ANSWER = 64 << 20

GIVING_UP = b"?"
"""From a guest whose time is up, and who wants to be told why."""

_MAX_ID = 2**63 - 1
_MAX_SIZE = 2**31 - 1


@dataclass(frozen=True)
class Invitation:
    """What a leader publishes in the store. `id` is fresh each time, so its listener knows a stale one."""

    id: int
    listings: tuple[Listing, ...]
    machine: str
    reason: str = "the route to the store"

    @property
    def address(self) -> TcpAddress:
        return self.listings[0].tcp

    def address_for(self, guest: Card) -> TcpAddress:
        return best_address(guest.listings, self.listings, guest.machine == self.machine)

    def is_out_of_reach(self, machine: str) -> bool:
        return is_loopback(self.address.host) and machine != self.machine

    def encode(self) -> bytes:
        return _dump(**vars(self))

    @classmethod
    def parse(cls, data: bytes) -> Self:
        fields = _load(data)
        return cls(
            check_number("id", fields.get("id"), 1, _MAX_ID),
            parse_listings(fields.get("listings")),
            check_text("machine", fields.get("machine")),
            check_text("reason", fields.get("reason")),
        )


@dataclass(frozen=True)
class Application:
    """A guest's card, and the place that it asks for."""

    card: Card
    rank: int
    size: int

    def encode(self) -> bytes:
        return _dump(card=self.card.to_json(), rank=self.rank, size=self.size)

    @classmethod
    def parse(cls, data: bytes) -> Self:
        fields = _load(data)
        size = check_number("size", fields.get("size"), 1, _MAX_SIZE)
        return cls(
            Card.from_json(fields.get("card")), check_number("rank", fields.get("rank"), 0, size - 1), size
        )


@dataclass(frozen=True)
class Roster:
    """The group has formed."""

    run: int
    cards: tuple[Card, ...]

    def encode(self) -> bytes:
        return _dump(answer="roster", run=self.run, cards=[card.to_json() for card in self.cards])


@dataclass(frozen=True)
class Refusal:
    """The guest will not be in a group, for this reason."""

    reason: str

    def encode(self) -> bytes:
        return _dump(answer="refusal", reason=self.reason)


@dataclass(frozen=True)
class TooLate:
    """This meeting is over; the guest should look in the store for the next."""

    def encode(self) -> bytes:
        return _dump(answer="too late")


Answer = Roster | Refusal | TooLate


def parse_answer(data: bytes) -> Answer:
    match _load(data):
        case {"answer": "roster", "run": run, "cards": list(cards)}:
            return Roster(check_number("run", run, 1, _MAX_ID), tuple(map(Card.from_json, cards)))
        case {"answer": "refusal", "reason": str(reason)} if reason.isprintable():
            return Refusal(reason)
        case {"answer": "too late"}:
            return TooLate()
    raise ValueError("not an answer")


def _dump(**fields: object) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def _load(data: bytes) -> dict[str, Any]:
    """Like every parser here, raises ValueError for whatever `encode` does not make."""
    try:
        fields = json.loads(data)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not isinstance(fields, dict):
        raise ValueError("not a JSON object")
    return fields
