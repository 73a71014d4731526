"""Every setting of a context: its type, default and meaning, and how arguments and the environment set it."""

# ruff: noqa: RUF009  (`_setting` gives a `field`, not a shared default)

import ipaddress
import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Any, SupportsIndex, TypeAlias, TypedDict, TypeVar

from aiocoll._launchers import detect_launcher
from aiocoll._units import parse_duration, parse_size
from aiocoll_transports.net.interfaces import Selection

Size: TypeAlias = int | str
Duration: TypeAlias = float | str | timedelta

TRANSPORTS = ("auto", "tcp", "shm", "rdma", "inproc")
CHUNK_SIZE = 256 * 1024
# Only a message of several MiB pays for registering its memory.
RDMA_CHUNK_SIZE = 4 * 1024 * 1024

_T = TypeVar("_T")
# A reader takes a value and the name to blame (the argument or the variable), and gives the checked value.
_Reader: TypeAlias = Callable[[object, str], _T]
_STORE_METHODS = ("set", "get", "compare_set", "delete")
FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


@dataclass(frozen=True, slots=True)
class TlsFiles:
    """Paths of the PEM files with which ranks encrypt their traffic and prove who they are."""

    ca: str
    cert: str
    key: str


def _suggestion(word: str, known: Iterable[str]) -> str:
    import difflib

    close = difflib.get_close_matches(word[:80].lower(), list(known), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def _text(value: object, argument: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{argument}={value!r:.80} must be a str")
    if not value.strip():
        raise ValueError(f"{argument}={value!r:.80} is empty; give some text, or leave it out")
    return value.strip()


def _flag(value: object, argument: str) -> bool:
    try:
        return FLAGS[str(value).strip().lower()]
    except KeyError:
        raise ValueError(f"{argument}={value!r:.80} must be true or false") from None


def _integer(least: int, most: int = 2**31 - 1) -> _Reader[int]:
    def read(value: object, argument: str) -> int:
        problem = f"{argument}={value!r:.80} must be a whole number from {least} to {most}"
        if isinstance(value, bool) or not isinstance(value, str | SupportsIndex):
            raise TypeError(problem)
        try:
            number = int(value) if isinstance(value, str) else operator.index(value)
        except ValueError:
            raise ValueError(problem) from None
        if not least <= number <= most:
            raise ValueError(problem)
        return number

    return read


def _size(least: int) -> _Reader[int]:
    def read(value: object, argument: str) -> int:
        size = parse_size(value, argument)
        if size < least:
            raise ValueError(f"{argument}={value!r:.80} is too small; give at least {least} bytes")
        return size

    return read


def _timeout(value: object, argument: str) -> float:
    seconds = parse_duration(value, argument)
    if seconds == 0:
        raise ValueError(f"{argument}={value!r:.80} leaves no time; give more than 0, or inf for no limit")
    return seconds


def _finite_timeout(value: object, argument: str) -> float:
    seconds = parse_duration(value, argument)
    if not 0 < seconds < math.inf:
        raise ValueError(f"{argument}={value!r:.80} must be more than 0 and finite, such as '30s'")
    return seconds


def _transport(value: object, argument: str) -> str:
    name = _text(value, argument).lower()
    if name not in TRANSPORTS:
        raise ValueError(
            f"{argument}={value!r:.80} is not a transport{_suggestion(name, TRANSPORTS)}; "
            f"choose from {', '.join(TRANSPORTS)}"
        )
    return name


def _store(value: object, argument: str) -> object:
    if isinstance(value, str):
        return _text(value, argument)
    if isinstance(value, os.PathLike):
        return os.path.abspath(os.path.expanduser(os.fsdecode(value)))
    if not all(callable(getattr(value, method, None)) for method in _STORE_METHODS):
        raise TypeError(
            f"{argument} cannot be a {type(value).__name__}; give a URL such as 'tcp://host:port', "
            f"or an object with the async methods {', '.join(_STORE_METHODS)}"
        )
    return value


def _token(value: object, argument: str) -> str:
    """Text that always encodes as UTF-8, the same for a secret given as str, as bytes or in a variable."""
    if not isinstance(value, str | bytes | bytearray):
        raise TypeError(f"{argument} must be str or bytes, not {type(value).__name__}")
    secret = value.encode(errors="surrogateescape") if isinstance(value, str) else value
    try:
        token = secret.decode().strip()
    except UnicodeDecodeError:
        token = secret.hex()
    if not token:
        raise ValueError(f"{argument} is empty; give a secret such as secrets.token_hex(), or leave it out")
    return token


def _listed(value: object) -> list[object]:
    """The items of a list, tuple or set; anything else stands for itself."""
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


def _interface(value: object, argument: str) -> Selection:
    terms = [_text(term, argument) for term in _listed(value)]
    if not isinstance(value, str):  # In a list, an exclusion does not reach the items after it.
        terms.sort(key=lambda term: "^" in term)
    return Selection.parse(",".join(terms), argument)


def _advertise(value: object, argument: str) -> str:
    host = _text(value, argument).rstrip("/")
    try:
        return str(ipaddress.ip_address(host.removeprefix("[").removesuffix("]").strip()))
    except ValueError:
        if re.fullmatch(r"[\w.-]{1,253}", host) and not re.fullmatch(r"[\d.]+", host):
            return host.lower()
    raise ValueError(
        f"{argument}={host.rpartition('@')[2]!r:.80} must be one address or host name, such as '192.0.2.7', "
        "with no scheme or port; ports= chooses the ports"
    )


def _ports(value: object, argument: str) -> tuple[range, ...]:
    problem = f"{argument}={value!r:.80} must be ports from 1 to 65535, such as '20000-20099' or '7000,7001'"
    spans = []
    for item in _listed(value):
        if isinstance(item, range):
            spans += [item] if item.step == 1 else [range(port, port + 1) for port in item[:65536]]
        elif isinstance(item, bool) or not isinstance(item, str | SupportsIndex):
            raise TypeError(problem)
        else:
            for word in re.findall(r"[^\s,;]+", re.sub(r"\s*(?:[-:]|\.\.)\s*", "-", str(item))):
                if not (match := re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", word)):
                    raise ValueError(problem)
                spans.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    if not spans or not all(0 < span.start < span.stop <= 65536 for span in spans):
        raise ValueError(problem)
    return tuple(spans)


def _rdma_ports(value: object, argument: str) -> tuple[str, ...]:
    names = re.findall(r"[^\s,;]+", ",".join(_text(item, argument) for item in _listed(value)))
    if not names:
        raise ValueError(f"{argument}={value!r:.80} names no port; give one such as 'mlx5_0:1'")
    return tuple(name.replace("/", ":") for name in names)


def _tls(value: object, argument: str) -> TlsFiles:
    if isinstance(value, TlsFiles):
        return value
    # The value is not shown, because it may be a private key pasted in place of its path.
    form = f"{argument} must give the paths of ca, cert and key, as a mapping or as 'ca=…,cert=…,key=…'"
    if isinstance(value, str):
        pairs = [part.partition("=")[::2] for part in value.split(",") if part.strip()]
    elif isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        raise TypeError(f"{form}, not as a {type(value).__name__}")
    paths = {str(role).strip().lower(): path for role, path in pairs}
    roles = [role.name for role in fields(TlsFiles)]
    if missing := [role for role in roles if not paths.get(role)]:
        raise ValueError(f"{form}; it lacks {' and '.join(missing)}")
    if len(pairs) > len(roles):
        raise ValueError(f"{form}, once each and with nothing else")
    return TlsFiles(*(_file(paths[role], f"{argument}: {role}") for role in roles))


def _file(value: object, argument: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{argument} must be a path, not a {type(value).__name__}")
    path = os.fsdecode(value).strip()
    if "-----BEGIN" in path:
        raise ValueError(f"{argument} holds PEM text; save it to a file and give the path")
    path = os.path.abspath(os.path.expanduser(path))
    if not os.path.isfile(path):
        raise ValueError(f"{argument}={path!r:.200} is not a file; give the path of a PEM file")
    return path


def _folder(value: object, argument: str) -> str:
    path = _text(os.fspath(value) if isinstance(value, os.PathLike) else value, argument)
    path = os.path.abspath(os.path.expanduser(path))
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise ValueError(
            f"{argument}={path!r:.200} cannot be made a folder ({error.strerror}); give another"
        ) from None
    if not os.access(path, os.W_OK | os.X_OK):
        raise ValueError(f"{argument}={path!r:.200} cannot be written to; give another folder")
    return path


def _setting(default: _T, read: _Reader[_T], *, secret: bool = False) -> _T:
    return field(default=default, repr=not secret, metadata={"read": read})


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """What `connect` was told. Each field is an argument, and `AIOCOLL_<FIELD>` in the environment."""

    store: Any = _setting(None, _store, secret=True)
    """Where the ranks meet: a URL (which may hold a password), a `Store`, or None for a lone rank."""
    rank: int = _setting(0, _integer(0))
    """This member's number, from 0 to `size` − 1."""
    size: int = _setting(1, _integer(1))
    """How many ranks the group has."""
    name: str = _setting("default", _text)
    """Tells apart the groups that meet on one store."""
    transport: str = _setting("auto", _transport)
    """One of `TRANSPORTS`. `auto` picks the fastest for each peer; the others never fall back."""
    token: str | None = _setting(None, _token, secret=True)
    """The job's secret. Without one, whoever reaches the store can join."""
    timeout: float = _setting(600.0, _timeout)
    """Seconds that a collective may take, unless the call says otherwise; `inf` for no limit."""
    connect_timeout: float = _setting(120.0, _timeout)
    """Seconds to wait for the whole group to meet."""
    join: bool = _setting(False, _flag)
    """Ask a running group for admission. It assigns the rank, so `rank` and `size` are not used."""
    interface: Selection | None = _setting(None, _interface)
    """Names, prefixes or subnets to use, and after a `^` to avoid. Traffic is striped over several."""
    advertise: str | None = _setting(None, _advertise)
    """The address at which peers should dial this rank, where the one it finds for itself is wrong."""
    ports: tuple[range, ...] = _setting((), _ports)
    """The ports on which this rank may listen, such as `20000-20099`. By default, any."""
    tls: TlsFiles | None = _setting(None, _tls)
    """Encrypts TCP traffic. Given as a mapping of paths, or as `ca=…,cert=…,key=…`."""
    rdma_device: tuple[str, ...] = _setting((), _rdma_ports)
    """RDMA ports such as `mlx5_0:1`, over all of which traffic is striped. By default, the fastest."""
    rdma_gid_index: int | None = _setting(None, _integer(0, 255))
    """Which of a port's GIDs to use. By default that of RoCE v2 for its IP address, or InfiniBand's first."""
    rdma_traffic_class: int = _setting(0, _integer(0, 255))
    """The traffic class of RDMA packets. On RoCE it is four times the DSCP, plus the ECN bits."""
    chunk_size: int | None = _setting(None, _size(1))
    """Bytes in each of the segments into which algorithms cut a large buffer. By default, suits the links."""
    pool_size: int = _setting(64 * 1024 * 1024, _size(0))
    """Bytes of scratch memory kept for reuse between calls."""
    cuda_streams: int = _setting(4, _integer(1, 64))
    """Streams on each GPU, over which copies and kernels are spread."""
    cuda_workspace_size: int = _setting(32 * 1024 * 1024, _size(64 * 1024))
    """Bytes taken on each GPU, and as many again of pinned host memory."""
    cuda_ipc: bool = _setting(True, _flag)
    """Let the GPUs of one host read each other's workspaces, rather than stage through the host."""
    cuda_nccl: bool = _setting(False, _flag)
    """Reduce and fill this rank's `Replicas` by NCCL, rather than by peer copies."""
    gpudirect: bool = _setting(False, _flag)
    """Let RDMA adapters read and write the GPUs' workspaces, rather than stage through the host."""
    liveness_timeout: float = _setting(30.0, _finite_timeout)
    """Seconds after which a host that answers nothing counts as lost. A busy rank's kernel still answers."""
    close_timeout: float = _setting(30.0, _timeout)
    """Seconds that `close` waits for peers to take what was sent."""
    max_unmatched: int = _setting(100_000, _integer(1))
    """How many messages may wait for their receive."""
    trace: str | None = _setting(None, _folder)
    """A folder in which this rank writes a trace of its calls, for `aiocoll trace`."""
    host: str | None = _setting(None, _text)
    """Overrides which host this rank counts as being on; ranks that agree on it are neighbours."""


class Options(TypedDict, total=False):
    """The keywords of `connect` beyond its named arguments. `Settings` says what each means."""

    join: bool | None
    interface: str | Sequence[str] | None
    advertise: str | None
    ports: str | int | Sequence[int] | None
    tls: Mapping[str, str | os.PathLike[str]] | str | None
    rdma_device: str | Sequence[str] | None
    rdma_gid_index: int | None
    rdma_traffic_class: int | None
    chunk_size: Size | None
    pool_size: Size | None
    cuda_streams: int | None
    cuda_workspace_size: Size | None
    cuda_ipc: bool | None
    cuda_nccl: bool | None
    gpudirect: bool | None
    liveness_timeout: Duration | None
    close_timeout: Duration | None
    max_unmatched: int | None
    trace: str | os.PathLike[str] | None
    host: str | None


def resolve(
    store: object = None,
    rank: int | None = None,
    size: int | None = None,
    name: str | None = None,
    transport: str | None = None,
    token: str | bytes | None = None,
    timeout: Duration | None = None,
    connect_timeout: Duration | None = None,
    options: Mapping[str, object] | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Settings:
    """Takes each setting from its argument unless that is None, else from `environ`, else its default.

    In `environ`, aiocoll's own variables come before a launcher's.
    """
    options = options or {}
    known = Options.__annotations__
    arguments = {
        "store": store,
        "rank": rank,
        "size": size,
        "name": name,
        "transport": transport,
        "token": token,
        "timeout": timeout,
        "connect_timeout": connect_timeout,
    }
    for option in options:
        if option not in known:
            raise TypeError(
                f"unknown option {option!r:.80}{_suggestion(option, [*known, *arguments])}; "
                f"the options are {', '.join(sorted(known))}"
            )
    arguments.update(options)

    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for setting in fields(Settings):
        origin, value = setting.name, arguments.get(setting.name)
        if value is None:
            origin = f"AIOCOLL_{setting.name.upper()}"
            value = environ.get(origin, "")
            if not value.strip():
                continue
        values[setting.name] = setting.metadata["read"](value, origin)
        origins[setting.name] = origin
    _ask_launcher(values, origins, environ)
    settings = Settings(**values)
    _check_membership(settings, origins)
    return settings


def _ask_launcher(values: dict[str, Any], origins: dict[str, str], environ: Mapping[str, str]) -> None:
    """Fills in the size, rank and store that nothing else has given."""
    joining = values.get("join", False)
    if values.get("size") == 1 or values.keys() >= ({"store"} if joining else {"store", "rank", "size"}):
        return
    if (launcher := detect_launcher(environ)) is None:
        return
    size = _integer(1)(environ[launcher.size], launcher.size) if launcher.size else None
    if launcher.size and "size" not in values:
        values["size"], origins["size"] = size, launcher.size
    # The launcher's rank means nothing in a group of another size.
    if "rank" not in values and size in (None, values.get("size")):
        values["rank"], origins["rank"] = _integer(0)(environ[launcher.rank], launcher.rank), launcher.rank
    if (
        "store" not in values
        and (joining or values.get("size", 1) > 1)
        and (store := launcher.store(environ))
    ):
        values["store"], origins["store"] = store, launcher.name


def _check_membership(settings: Settings, origins: Mapping[str, str]) -> None:
    """Refuses a half-described group, which would otherwise run as so many lone ranks."""

    def shown(name: str) -> str:
        return f"{origins[name]}={getattr(settings, name)}"

    def lacks(name: str, given: str) -> ValueError:
        return ValueError(f"{given} needs a {name} too; pass {name}= or set AIOCOLL_{name.upper()}")

    if settings.join:
        if settings.store is None:
            raise lacks("store", shown("join"))
    elif "size" not in origins:
        if settings.store is not None:
            raise lacks("size", origins["store"])
        if "rank" in origins:
            raise lacks("size", shown("rank"))
    elif settings.rank >= settings.size:
        raise ValueError(
            f"{shown('rank')} is out of range for {shown('size')}; ranks go from 0 to {settings.size - 1}"
        )
    elif settings.size > 1:
        if settings.store is None:
            raise lacks("store", shown("size"))
        if "rank" not in origins:
            raise lacks("rank", shown("size"))
