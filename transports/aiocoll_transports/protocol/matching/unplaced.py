"""Refused calls whose place in the order cannot be known, because their very tag was bad.

Such a call may have been meant for any tag, so every later call of this rank may be one place early. Later
calls therefore carry a mark in their signature, made of the positions of the unplaced calls. Ranks that
made the same mistakes at the same points have equal marks, and go on. Otherwise their calls mismatch.
"""

import hashlib

from aiocoll_transports.protocol.matching.ledger import AGREEMENT, COLLECTIVE

# Calls of `subgroup` have an order of their own, which no ledger keeps.
SUBGROUP = b"s"


class Unplaced:
    def __init__(self) -> None:
        self._digests: dict[bytes, bytes] = {}
        self._realigned: set[bytes] = set()

    def add(self, space: bytes, position: int) -> None:
        history = self._digests.get(space, b"") + b"%d" % position
        self._digests[space] = hashlib.blake2b(history, digest_size=8).digest()
        if space == COLLECTIVE:
            self._realigned.clear()

    def realign(self, tag: bytes) -> None:
        """`agree` lines up this tag's order again, unless the order of `agree` itself is in doubt."""
        if COLLECTIVE in self._digests and AGREEMENT not in self._digests:
            self._realigned.add(tag)

    def mark(self, tag: bytes) -> bytes:
        """What to append to the signature of a call with this tag, or of any call of this space."""
        digest = self._digests.get(tag[:1])
        if digest is None or tag in self._realigned:
            return b""
        what = b"bad tag or ranks" if tag == SUBGROUP else b"bad tag"
        fix = b"agree() or shrink()" if tag.startswith(COLLECTIVE) else b"shrink()"
        return b" after a call with a %b (history %b; %b lines the ranks up)" % (
            what,
            digest.hex().encode(),
            fix,
        )
