"""`ANY` and `NOBODY`."""

import enum
from typing import Any, Final, Literal, TypeAlias


class _Wildcard(enum.Enum):
    ANY = enum.auto()
    NOBODY = enum.auto()

    def __repr__(self) -> str:
        return f"aiocoll.{self.name}"

    def __reduce_ex__(self, protocol: object) -> Any:
        """Pickles name it by its public name."""
        return self.name

    __module__ = "aiocoll"


ANY: Final = _Wildcard.ANY
"""Pass this as the `tag` of a receive to take the oldest message, whatever its tag."""
NOBODY: Final = _Wildcard.NOBODY
"""Pass this as `dst` or `src` to make the send or the receive do nothing, as at the edge of a grid."""

AnyTag: TypeAlias = Literal[_Wildcard.ANY]
Nobody: TypeAlias = Literal[_Wildcard.NOBODY]
