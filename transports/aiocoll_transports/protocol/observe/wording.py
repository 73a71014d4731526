"""How errors and log lines speak of ranks, calls and exceptions."""

from collections.abc import Iterable

from aiocoll_transports.protocol.matching.call import Call
from aiocoll_transports.protocol.matching.ledger import GENERATION, MESSAGE, WILDCARD_TAG, decode_tag

_RANKS_SHOWN = 32
_ERROR_TEXT_SHOWN = 500


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as `rank 3`, or `ranks 0-2, 5`."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(
        str(first) if first == last else f"{first}-{last}" for first, last in runs[:_RANKS_SHOWN]
    )
    return f"rank{'s' * (len(ordered) > 1)} {text}{', …' * (len(runs) > _RANKS_SHOWN)}"


def printable(text: str) -> str:
    """`text` with whatever could steer a terminal or forge a log line escaped."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def show(signature: bytes) -> str:
    return printable(signature.decode(errors="replace"))[:4096]


def name_tag(encoded: bytes) -> str:
    """To follow the name of a call or message. The default tag goes without saying."""
    if encoded == WILDCARD_TAG:
        return " with any tag"
    tag = decode_tag(encoded)
    return "" if tag == 0 else f" with tag {tag!r}"


def name_call(call: Call) -> str:
    suffix = name_tag(call.tag)
    if call.tag.startswith(MESSAGE):
        return (f"{call.kind} of {show(call.signature)}" if call.signature else call.kind) + suffix
    return f"{call.kind} #{call.sequence % GENERATION}{suffix}"


def name_error(error: BaseException) -> str:
    text = printable(str(error)[:_ERROR_TEXT_SHOWN])
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
