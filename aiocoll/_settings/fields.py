"""Every setting of a context: its type, default and meaning."""

# ruff: noqa: RUF009  (`_setting` returns a `field`, not a shared default)

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeAlias, TypedDict, TypeVar

import numpy as np

from aiocoll._settings import readers
from aiocoll._settings.readers import TlsFiles
from aiocoll_transports.net.interfaces import Selection

Size: TypeAlias = int | str
Duration: TypeAlias = float | str | timedelta | np.timedelta64

CHUNK_SIZE = 256 * 1024
# Only a message of several MiB pays for registering its memory.
RDMA_CHUNK_SIZE = 4 * 1024 * 1024

_T = TypeVar("_T")


def _setting(default: _T, read: readers.Reader[_T], *, secret: bool = False) -> _T:
    return field(default=default, repr=not secret, metadata={"read": read})


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """What `connect` was told. Each field is an argument, and `AIOCOLL_<FIELD>` in the environment."""

    store: Any = _setting(None, readers.store, secret=True)
    """Where the ranks meet: a URL (which may hold a password), a `Store`, or None for a lone rank."""
    rank: int = _setting(0, readers.integer(0))
    """This member's number, from 0 to `size` − 1."""
    size: int = _setting(1, readers.integer(1))
    """How many ranks the group has."""
    name: str = _setting("default", readers.text)
    """Tells apart the groups that meet on one store."""
    transport: str = _setting("auto", readers.transport)
    """One of `TRANSPORTS`. `auto` picks the fastest for each peer; the others never fall back."""
    token: str | None = _setting(None, readers.token, secret=True)
    """The job's secret. Without one, whoever reaches the store can join."""
    timeout: float = _setting(600.0, readers.timeout)
    """Seconds that a collective may take, unless the call says otherwise; `inf` for no limit."""
    connect_timeout: float = _setting(120.0, readers.timeout)
    """Seconds to wait for the whole group to meet."""
    join: bool = _setting(False, readers.flag)
    """Ask a running group for admission. It assigns the rank, so `rank` and `size` are not used."""
    interface: Selection | None = _setting(None, readers.interface)
    """Names, prefixes or subnets to use, and after a `^` to avoid. Traffic is striped over several."""
    advertise: str | None = _setting(None, readers.advertise)
    """The address at which peers should dial this rank, where the one it finds for itself is wrong."""
    ports: tuple[range, ...] = _setting((), readers.ports)
    """The ports on which this rank may listen, such as `20000-20099`. By default, any."""
    tls: TlsFiles | None = _setting(None, readers.tls)
    """Encrypts TCP traffic. Given as a mapping of paths, or as `ca=…,cert=…,key=…`."""
    tcp_streams: int | None = _setting(None, readers.streams)
    """TCP connections for each peer and interface. By default, one until a link is seen to need more."""
    rdma_device: tuple[str, ...] = _setting((), readers.rdma_ports)
    """RDMA ports such as `mlx5_0:1`, over all of which traffic is striped. By default, the nearest."""
    rdma_gid_index: int | None = _setting(None, readers.integer(0, 255))
    """Which of a port's GIDs to use. By default that of RoCE v2 for its IP address, or InfiniBand's first."""
    rdma_traffic_class: int = _setting(0, readers.integer(0, 255))
    """The traffic class of RDMA packets. On RoCE it is four times the DSCP, plus the ECN bits."""
    chunk_size: int | None = _setting(None, readers.size(1))
    """Bytes in each of the segments into which algorithms cut a large buffer. By default, aiocoll chooses."""
    pool_size: int = _setting(64 * 1024 * 1024, readers.size(0))
    """Bytes of scratch memory kept for reuse between calls."""
    progress: str = _setting("auto", readers.progress)
    """With `auto`, a thread carries calls on while the loop is busy. With `loop`, there is no such thread."""
    single_copy: bool = _setting(True, readers.flag)
    """Let the ranks of a host read large buffers out of each other's processes, if the kernel allows it."""
    cuda_streams: int = _setting(4, readers.integer(1, 64))
    """Streams on each GPU, over which copies and kernels are spread."""
    cuda_workspace_size: int = _setting(32 * 1024 * 1024, readers.size(64 * 1024))
    """Bytes taken on each GPU, and as many again of pinned host memory."""
    cuda_ipc: bool = _setting(True, readers.flag)
    """Let the GPUs of one host read each other's workspaces, rather than stage through the host."""
    cuda_across_bridges: bool = _setting(False, readers.flag)
    """Let them do that even where the path between two GPUs leads through a processor's PCIe root."""
    cuda_nccl: bool = _setting(False, readers.flag)
    """Reduce and fill this rank's `Replicas` by NCCL, rather than by peer copies."""
    gpudirect: bool = _setting(False, readers.flag)
    """Let RDMA adapters read and write the GPUs' workspaces, rather than stage through the host."""
    liveness_timeout: float = _setting(30.0, readers.finite_timeout)
    """Seconds after which a host that answers nothing counts as lost. A busy rank's kernel still answers."""
    close_timeout: float = _setting(30.0, readers.timeout)
    """Seconds that `close` waits for peers to take what was sent."""
    max_unmatched: int = _setting(100_000, readers.integer(1))
    """How many messages may wait for their receive."""
    trace: str | None = _setting(None, readers.folder)
    """A folder in which this rank writes a trace of its calls, for `aiocoll trace`."""
    host: str | None = _setting(None, readers.text)
    """Overrides which host this rank counts as being on; ranks that agree on it are neighbours."""


class Options(TypedDict, total=False):
    """The keywords of `connect` beyond its named arguments. `Settings` says what each means."""

    join: bool | None
    interface: str | Sequence[str] | None
    advertise: str | None
    ports: str | int | Sequence[int] | None
    tls: Mapping[str, str | os.PathLike[str]] | str | None
    tcp_streams: int | str | None
    rdma_device: str | Sequence[str] | None
    rdma_gid_index: int | None
    rdma_traffic_class: int | None
    chunk_size: Size | None
    pool_size: Size | None
    progress: str | None
    single_copy: bool | None
    cuda_streams: int | None
    cuda_workspace_size: Size | None
    cuda_ipc: bool | None
    cuda_across_bridges: bool | None
    cuda_nccl: bool | None
    gpudirect: bool | None
    liveness_timeout: Duration | None
    close_timeout: Duration | None
    max_unmatched: int | None
    trace: str | os.PathLike[str] | None
    host: str | None
