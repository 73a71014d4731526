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
"""As the `tag` of a receive: the oldest message of any tag."""
NOBODY: Final = _Wildcard.NOBODY
"""As `dst` or `src`: that half of the call does nothing."""

AnyTag: TypeAlias = Literal[_Wildcard.ANY]
Nobody: TypeAlias = Literal[_Wildcard.NOBODY]
