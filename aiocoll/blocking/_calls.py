"""The calls of the blocking context, made from those of the asynchronous one.

Their types are in `_calls.pyi`, which the build derives from the same source.
"""

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any

from aiocoll._collectives.refusals import Refused
from aiocoll._context import Context
from aiocoll._engine.entry import Entry
from aiocoll.blocking._pending import Pending, start
from aiocoll.blocking._proxy import Proxy, ReshardPlan
from aiocoll.blocking._shortcut import Shortcut


class Calls(Proxy):
    pass


def _blocking(method: Callable[..., Any]) -> Callable[..., Any]:
    def begin(pending: Pending, self: Calls, args: Any, kwargs: Any, wait: bool) -> None:
        hurry, pending.attempted = bool(wait), True
        if isinstance(previous := kwargs.get("previous"), ReshardPlan):
            kwargs = kwargs | {"previous": previous._inner}
        started = method(self._inner, *args, **kwargs)
        if isinstance(started, Coroutine):
            pending.begin([started], self._adopt_first, hurry)
        else:
            pending.set_result(self._adopt(started))

    def refuse(error: BaseException, self: Calls, args: Any, kwargs: Any, wait: bool) -> None:
        if take_place := vars(method).get("_take_place"):  # messages and questions have no place
            refused = Refused(method.__name__, args, kwargs, error)
            self._inner._executor.before_next_call(functools.partial(take_place, self._inner, refused))

    @functools.wraps(method, assigned=("__name__", "__doc__"), updated=())
    def call(self: Calls, /, *args: Any, wait: bool = True, **kwargs: Any) -> Any:
        pending = start(self._portal, begin, self, args, kwargs, wait, refuse=refuse)
        return pending.wait() if wait else pending

    signature = inspect.signature(method)
    parameters = list(signature.parameters.values())
    wait = inspect.Parameter("wait", inspect.Parameter.KEYWORD_ONLY, default=True, annotation=bool)
    parameters.insert(len(parameters) - (parameters[-1].kind is inspect.Parameter.VAR_KEYWORD), wait)
    vars(call)["__signature__"] = inspect.Signature(parameters)
    return Shortcut(call, method) if isinstance(method, Entry) else call


def _forwarded(name: str, source: property) -> property:
    return property(lambda self: getattr(self._inner, name), doc=source.__doc__)


for _name, _member in inspect.getmembers(Context):
    if not _name.startswith("_"):
        setattr(
            Calls, _name, _forwarded(_name, _member) if isinstance(_member, property) else _blocking(_member)
        )
