"""Groups made with `enable_reconfigure=True`, whose members the program names anew after a failure."""

import functools
import hashlib
import secrets
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from aiocoll._integrations.torch.backend import Backend
from aiocoll._integrations.torch.calls import DEVICES, NAME, in_seconds
from aiocoll._integrations.torch.meeting import connect
from aiocoll._integrations.torch.uncompiled import uncompiled
from aiocoll._integrations.torch.work import JointWork, torchs_errors
from aiocoll._stores.torch_store import TorchStore


@uncompiled
class ReconfigurableBackend(Backend):
    supports_reconfigure = True

    def __init__(self, given: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(given.group_rank, given.group_size)
        self._store, self._settings, self._timeout = given.store, settings, in_seconds(given.timeout)
        self._place: tuple[int, int] = given.group_rank, given.group_size
        self._handle = f"aiocoll:{secrets.token_hex(16)}"
        self._used: set[int] = set()

    def _unconfigured(self) -> NoReturn:
        raise dist.DistBackendError(
            "aiocoll: a group made with enable_reconfigure=True has no members until a reconfigure succeeds; "
            "call dist._reconfigure(uuid, handles).wait()"
        )

    # What `_attach` sets hides these.
    _ctx: Any = functools.cached_property(_unconfigured)
    _blocking: Any = functools.cached_property(_unconfigured)
    _size: Any = functools.cached_property(_unconfigured)

    def rank(self) -> int:
        return self._place[0]

    def size(self) -> int:
        return self._place[1]

    def get_reconfigure_handle(self) -> str:
        return self._handle

    def reconfigure(self, options: Any) -> JointWork:
        handles = self._check_handles(options.handles)
        if options.uuid in self._used:
            raise ValueError(f"uuid={options.uuid} has been used on this group; give a new one each time")
        self._used.add(options.uuid)
        self._detach()
        # Ranks that were given different lists must not meet.
        members = hashlib.sha256(" ".join(handles).encode()).hexdigest()[:16]
        patience = self._timeout if options.timeout is None else in_seconds(options.timeout)
        place, settings = (handles.index(self._handle), len(handles)), {"connect_timeout": patience}
        with torchs_errors():
            name, store = f"torch {options.uuid} #{members}", TorchStore(self._store)
            ctx = connect(store, place, {**self._settings, **settings}, self._timeout, name)
        self._attach(ctx, self._timeout)
        self._place = place
        return JointWork([])

    def _check_handles(self, given: set[str] | list[str]) -> list[str]:
        handles = sorted(given) if isinstance(given, set) else given
        if len(set(handles)) < len(handles) or self._handle not in handles:
            raise ValueError(
                f"handles={handles!r:.200} repeats a handle or lacks this rank's; "
                "pass what dist._get_reconfigure_handle() returns on each member, once"
            )
        return handles

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = in_seconds(timeout)
        if self._is_attached:
            super().set_timeout(timeout)

    def shutdown(self) -> None:
        self._store = None
        self._let_go()
        if self._is_attached:
            super().shutdown()

    def abort(self) -> None:
        """The group may be reconfigured afterwards."""
        if self._is_attached:
            self._blocking.abort()

    @property
    def _is_attached(self) -> bool:
        return "_blocking" in vars(self)

    def _detach(self) -> None:
        """A slower rank may still need what was sent to it, so this is no abort."""
        if self._is_attached:
            self._blocking.close()
            del self._blocking, self._ctx, self._size


class ReconfigurableGroup(dist.ProcessGroup):
    """torch's own group reads its rank and size from fields of the backend that Python cannot change."""

    def __init__(self, given: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(given.group_rank, given.group_size)
        self._backend, custom = ReconfigurableBackend(given, settings), dist.ProcessGroup.BackendType.CUSTOM
        self._set_default_backend(custom)
        for device in DEVICES:
            self._register_backend(torch.device(device), custom, self._backend)
        self.gather_single = self.gather_into_tensor = self._backend.gather_single
        self._backend.will_serve(self)

    def getBackendName(self) -> str:
        return NAME

    def getRank(self) -> int:
        return self._backend.rank()

    def getSize(self) -> int:
        return self._backend.size()

    def get_group_store(self) -> Any:
        return self._backend._store

    def split_group(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("aiocoll cannot split a group made with enable_reconfigure=True")
