from collections.abc import Callable, Coroutine, Hashable, Iterable
from typing import Any, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from aiocoll_transports.devices.span import Reducer
from aiocoll_transports.protocol.surveys import Survey

_Body: TypeAlias = Callable[..., Coroutine[Any, Any, Any]]
_Shape: TypeAlias = tuple[int, ...]

@final
class Plan:
    def __init__(
        self,
        signature: str,
        body: _Body,
        *,
        operand: str = "",
        dtype: np.dtype[Any] | None = None,
        counts: range = ...,
        fit: Callable[[_Shape, _Shape | None], tuple[_Shape, tuple[object, ...]] | None] | None = None,
        reducer: Reducer | None = None,
        is_recordable: bool = False,
        scales_to: int = 0,
        variant: Hashable = None,
        message_type: type[tuple[Any, ...]] | None = None,
    ) -> None: ...
    def on(self, *arrays: NDArray[Any], result: object = None, args: Iterable[object] = ()) -> Invocation: ...

@final
class Sized: ...

@final
class Invocation:
    def __init__(
        self,
        signature: str,
        body: _Body,
        *args: object,
        reducer: Reducer | None = None,
        result: object = None,
        discard: Callable[[], None] | None = None,
        receives: bool = False,
        expects: str | None = None,
    ) -> None: ...
    def begin_with(self, prelude: _Body, survey: Survey | None = None) -> None: ...

@final
class Unmade:
    def __init__(self, make: Callable[[], Any]) -> None: ...
    @property
    def make(self) -> Callable[[], Any]: ...
