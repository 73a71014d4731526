"""A process group for torchft, to pass to its `Manager` in place of `ProcessGroupGloo`."""

import threading
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

try:
    from torchft.process_group import ProcessGroupWrapper
except ImportError as error:
    raise ImportError(
        f"aiocoll.torchft cannot import torchft ({error}); pip install 'aiocoll[torchft]'"
    ) from error

import torch.distributed as dist

from aiocoll._integrations.torch.calls import in_seconds
from aiocoll._integrations.torch.group import ProcessGroup
from aiocoll._integrations.torch.holders import adapt_reducer
from aiocoll._integrations.torch.meeting import check_options, connect
from aiocoll._integrations.torch.work import Work, torchs_errors
from aiocoll._stores.torch_store import TorchStore

__all__ = ["ProcessGroupAiocoll"]


class ProcessGroupAiocoll(ProcessGroupWrapper):
    """A torchft process group that communicates through aiocoll.

    Args:
        timeout: The limit for forming the group, and for each call.
        pg_options: A dict of settings for `aiocoll.connect`.
    """

    _pg: ProcessGroup | None
    _timeout: timedelta

    def __init__(
        self, timeout: timedelta = timedelta(seconds=60), pg_options: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(timeout)
        self._settings = dict(check_options(pg_options))
        self._works: list[Work] = []
        self._error: BaseException | None = None
        self._lock = threading.RLock()
        adapt_reducer()

    def errored(self) -> BaseException | None:
        """The first failure since the group was last configured, or None."""
        with self._lock:
            for work in [work for work in self._works if work.is_completed()]:
                self._error = self._error or work.exception()
                self._works.remove(work)
            return self._error

    def abort(self, errored: bool = True) -> None:
        """Fail all calls at once. Any thread may do so."""
        if errored:
            with self._lock:
                self._error = self.errored() or dist.DistBackendError("aiocoll: the group was aborted")
        elif (group := self._pg) is not None:  # to be configured anew; a slower rank may need what was sent
            group._blocking.close()
        super().abort(errored)

    def shutdown(self) -> None:
        """Shut down the present group, if one has been configured."""
        if (group := self._pg) is not None:
            group.shutdown()
        super().shutdown()

    def set_timeout(self, timeout: timedelta) -> None:
        """Set the limit, a `timedelta`, of later calls and of forming later groups."""
        super().set_timeout(timeout)
        if (group := self._pg) is not None:
            group.set_timeout(timeout)

    def getBackendName(self) -> str:
        """Return "torchft-aiocoll"."""
        return "torchft-aiocoll"

    def _create_pg(self, store: Any, rank: int, world_size: int) -> ProcessGroup:
        timeout = in_seconds(self._timeout)
        with torchs_errors():
            ctx = connect(TorchStore(store), (rank, world_size), self._settings, timeout)
        with self._lock:
            self._works, self._error = [], None
        return ProcessGroup(ctx, store, timeout)

    def _wrap_work(self, work: Work, opts: object) -> Work:
        with self._lock:
            self.errored()  # lets go of those that have ended
            self._works.append(work)
        return work
