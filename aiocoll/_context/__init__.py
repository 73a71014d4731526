"""`Context`: the calls that users make. Each is checked, takes its place in the order, and starts."""

from aiocoll._context.movements import Movements
from aiocoll._context.recovery import Recovery
from aiocoll._context.reductions import Reductions


class Context(Reductions, Movements, Recovery):
    """One rank's handle on a group. Get one from `connect`, and use it from that event loop only.

    Each call starts at once and gives an `Operation`. Collectives with the same `tag` pair up across
    ranks in the order of the calls. `timeout` is in seconds; None means the context's for a collective,
    and no limit for `send` and `recv`. A call that is cancelled, times out or is refused fails on the
    peers that wait for it too, and leaves the context usable.
    """
