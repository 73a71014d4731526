"""What `Context.stats` gives."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """One context's totals at one moment. Bytes are payload only, counted as each message ends."""

    calls: int
    bytes_sent: int
    bytes_received: int
