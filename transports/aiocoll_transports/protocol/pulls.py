"""Pulls: a receiver fetches the bytes of an offer in parts, rather than grant it, as GPUs do.

The offer keeps its place in the order and stays open, so until the receiver says `Pulled`, the sender can
withdraw it, and a cancelled `recv` puts it back for the next one to pull afresh. The parts travel in a *side
call*: an ordinary collective of a hidden context of the two ranks, so either can give it up like any other.
Each `Pull` opens the next such call on both sides.
"""

import math
from typing import TYPE_CHECKING

from aiocoll_transports.protocol.communicator import Communicator
from aiocoll_transports.protocol.matching.call import Call, Claim
from aiocoll_transports.protocol.matching.ledger import UPKEEP, encode_tag
from aiocoll_transports.protocol.wire import notes
from aiocoll_transports.protocol.wire.channel import Channel

if TYPE_CHECKING:
    from aiocoll_transports.protocol.endpoint import Endpoint

# The ids of users' contexts and of members have 63 bits.
_HIDDEN = 1 << 63


class Pulls:
    def __init__(self, endpoint: "Endpoint") -> None:
        self._endpoint = endpoint
        self.comms: dict[Channel, Communicator] = {}

    def begin(self, claim: Claim) -> Call:
        """Ask for the bytes of a claimed offer, and return the side call in which they will come."""
        claim.channel.send_note(notes.encode(notes.Pull(claim.number)))
        claim.channel.flush()
        return self._open(claim.channel, self._endpoint.member)

    def finish(self, claim: Claim) -> None:
        claim.channel.send_note(notes.encode(notes.Pulled(claim.number)))
        claim.channel.flush()

    def on_pull(self, channel: Channel, number: int) -> None:
        endpoint, side = self._endpoint, self._open(channel, channel.member)
        principal, offer = endpoint.sender_of(channel, number), endpoint.offer_of(channel, number)
        comm = principal and endpoint.comms.get(principal.context)
        if principal and offer and comm and comm.devices:
            comm.devices.serve(principal, side, channel, *offer)
        else:  # it has been withdrawn
            side.give_up()

    def _open(self, channel: Channel, puller: int) -> Call:
        endpoint = self._endpoint
        if channel not in self.comms:
            pair = sorted([endpoint.member, channel.member])
            self.comms[channel] = endpoint.open_comm(_HIDDEN | pair[0] ^ pair[1], pair, math.inf)
        return self.comms[channel].begin(encode_tag(UPKEEP, puller), b"pull")
