from collections.abc import Callable
from typing import Any, TypeVar, final

_Method = TypeVar("_Method", bound=Callable[..., Any])

@final
class Entry:
    def __init__(self, function: Callable[..., Any], space: bytes) -> None: ...

def cached_collective(method: _Method) -> _Method: ...
def cached_message(method: _Method) -> _Method: ...
