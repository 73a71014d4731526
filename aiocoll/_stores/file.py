"""`file://` stores: a directory with a file for each key, which hosts may share over NFS or the like.

A value is written aside and renamed into place, so a reader needs no lock and never sees half of one.
Writers take turns under a lock of the kernel's, which ends with its holder: a killed run blocks nobody.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from aiocoll._stores.client import StoreClient
from aiocoll._stores.serial_executor import SerialExecutor
from aiocoll._stores.wire import MAX_VALUE, StoreRequest, Verb
from aiocoll_transports.errors import RendezvousError
from aiocoll_transports.net.sockets import reason_of
from aiocoll_transports.waiting import Backoff

_LOCK = "aiocoll.lock"
_DRAFT = "aiocoll.draft"
# Another process holds the lock, or another host has just replaced the file that we were reading.
_TRY_AGAIN = (errno.EWOULDBLOCK, errno.ESTALE)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class FileStore(StoreClient):
    advice = "check that its file system is mounted and answers"

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory = directory
        self._executor = SerialExecutor()

    def __str__(self) -> str:
        return self._directory.as_uri()

    async def route(self) -> None:
        await self._reach(partial(self._perform, StoreRequest(Verb.GET, "")))

    async def close(self) -> None:
        await super().close()
        await self._executor.drain()

    async def _perform(self, request: StoreRequest) -> bytes | None:
        backoff = Backoff()
        while True:
            try:
                return await self._executor.run(partial(self._apply, request))
            except OSError as error:
                if error.errno not in _TRY_AGAIN:
                    fix = (
                        "its file system must support flock (on Lustre, mount it with -o flock)"
                        if error.errno in _NO_LOCKS
                        else "give a directory that every rank can create and write to"
                    )
                    raise RendezvousError(
                        f"cannot use the store at {self}: {reason_of(error)}; {fix}"
                    ) from None
            await backoff.pause()

    def _apply(self, request: StoreRequest) -> bytes | None:
        verb, key, value, expected = request
        path = self._directory / f"aiocoll-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
        if verb == Verb.GET or (verb == Verb.COMPARE_SET and expected == value):
            return self._read(path)
        with self._locked():
            if verb == Verb.COMPARE_SET and (held := self._read(path)) != expected:
                return held
            if verb == Verb.DELETE:
                self._refresh()
                path.unlink(missing_ok=True)
                return None
            draft = self._directory / _DRAFT
            self._refresh()
            draft.unlink(missing_ok=True)
            draft.write_bytes(value)  # Closing a file sends it to the file server.
            draft.replace(path)
            return bytes(value)

    def _read(self, path: Path) -> bytes | None:
        self._refresh()
        try:
            with path.open("rb") as file:
                return file.read(MAX_VALUE)
        except FileNotFoundError:
            return None

    def _refresh(self) -> None:
        """Opening the directory makes an NFS client drop what it wrongly remembers of the names in it."""
        try:
            os.close(os.open(self._directory, os.O_RDONLY | os.O_DIRECTORY))
        except FileNotFoundError:
            self._directory.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self._refresh()
        with open(self._directory / _LOCK, "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would not do, had the process forked meanwhile.
