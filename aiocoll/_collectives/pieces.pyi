from typing import final

from aiocoll.algorithms import Span

@final
class Pieces:
    def fill(self, offset: int, part: Span) -> None: ...
