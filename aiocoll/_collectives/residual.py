"""Error feedback: what compression rounds away in one call is added to the input of the next."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

import numpy as np

from aiocoll._collectives.arguments import Array
from aiocoll._engine.plans import Invocation
from aiocoll.algorithms import Group, Span
from aiocoll_transports.devices.span import Reducer


class _Kept(NamedTuple):
    subject: str | None = None
    """The arrays and the format of the calls so far."""
    error: Array | None = None


class Residual:
    """This rank's rounding error under `compress`, which it carries from one call into the next.

    Keep one for each buffer or list that is reduced again and again, and pass it as `residual=` each time.
    It changes only when a call succeeds, and serves one call at a time. It can be pickled and copied.
    """

    def __init__(self) -> None:
        self._kept = _Kept()
        # A call writes here, so that a failure leaves `_kept` as it was.
        self._spare: Array | None = None
        self._last_call: object = None
        self._in_use = False

    def __repr__(self) -> str:
        return f"<Residual of {self._kept.subject or 'no call yet'}>"

    def __getstate__(self) -> tuple[str | None, Array | None]:
        subject, error = self._kept
        return subject, None if error is None else error.copy()  # a later call will write to this memory

    def __setstate__(self, state: tuple[str | None, Array | None]) -> None:
        Residual.__init__(self)
        self._kept = _Kept(*state)


class Feedback:
    """One call's use of a `Residual`, for `count` elements."""

    def __init__(self, residual: object, operand: str, compress: str, count: int) -> None:
        if not isinstance(residual, Residual):
            raise TypeError(
                f"residual={residual!r:.80} is not a Residual; make one with aiocoll.Residual(), "
                "and pass it to each call"
            )
        self._residual, self._subject, self._count = residual, f"{operand} in {compress}", count
        self._token = object()
        self._errors: tuple[Array, Array] | None = None
        self._check()

    def invoke(
        self,
        signature: str,
        body: Callable[..., Awaitable[None]],
        *args: object,
        reducer: Reducer | None = None,
        result: object = None,
    ) -> Invocation:
        """The call `body(group, *args)`, which has the residual to itself."""
        return Invocation(
            signature, self._run, body, args, reducer=reducer, result=result, discard=self._undo
        )

    def errors(self, start: int, count: int) -> list[Span]:
        """For these elements: the error so far, and the place for the new one."""
        if self._errors is None:
            old, new = self._before.error, self._residual._spare
            self._errors = (
                np.zeros(self._count, np.float32) if old is None else old,
                np.zeros(self._count, np.float32) if new is None else new,
            )
        return [Span.of(error)[start : start + count] for error in self._errors]

    def _check(self) -> None:
        if self._residual._in_use:
            raise ValueError(
                "residual is in use by a call that has not ended; await that call first, "
                "or give each call a Residual of its own"
            )
        if (subject := self._residual._kept.subject) not in (None, self._subject):
            raise ValueError(
                f"residual holds the error of {subject:.400}, but this call has {self._subject:.400}; "
                "give it a new Residual"
            )

    async def _run(
        self, group: Group, body: Callable[..., Awaitable[None]], args: tuple[object, ...]
    ) -> None:
        # Only here is it sure that the call has begun, and so that it will end or be undone.
        residual = self._residual
        self._check()
        residual._in_use, residual._last_call, self._before = True, self._token, residual._kept
        await body(group, *args)
        residual._spare, error = self._errors or (residual._spare, self._before.error)
        residual._kept, residual._in_use = _Kept(self._subject, error), False

    def _undo(self) -> None:
        """The call has failed, or was cancelled so late that its caller never saw it succeed."""
        residual = self._residual
        if residual._last_call is self._token:
            if residual._kept is not self._before:
                residual._kept, residual._spare = self._before, None
            residual._in_use = False
