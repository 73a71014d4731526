"""Kernels that wait for other GPUs take turns. Two that were queued in opposite orders would never end.

Whoever needs the turn on several GPUs takes them in ascending order.
"""

import threading
from collections import defaultdict
from concurrent.futures import Future

_lock = threading.RLock()
_queues: defaultdict[int, list[Future[None]]] = defaultdict(list)


def take_turn(device: int, until: Future[None]) -> Future[None]:
    """The result is done when the turn has come, or is no longer wanted."""
    turn: Future[None] = Future()

    def leave(_: object) -> None:
        with _lock:
            _queues[device].remove(turn)
            _grant(turn, *_queues[device][:1])

    with _lock:
        _queues[device].append(turn)
        _grant(_queues[device][0])
    until.add_done_callback(leave)
    return turn


def _grant(*turns: Future[None]) -> None:
    for turn in turns:
        if not turn.done():
            turn.set_result(None)
