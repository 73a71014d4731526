from collections.abc import Callable
from typing import Any, final

from aiocoll._engine.entry import Entry

@final
class Shortcut:
    def __init__(self, function: Callable[..., Any], entry: Entry) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
