from collections.abc import Iterable
from typing import final

from aiocoll_transports.protocol.wire.link import Link

LANE_LIMIT: int

@final
class StripedLink(Link):
    def __init__(
        self, links: Iterable[Link], speeds: Iterable[int] | None = None, frame_size: int | None = None
    ) -> None: ...
    def widen(self, links: list[Link], speeds: list[int]) -> None: ...
    def send_over(self, most: int) -> None: ...
    @property
    def links(self) -> list[Link]: ...
