"""Each takes a setting as it was typed and the name to blame, and returns the checked value."""

import ipaddress
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import TypeAlias, TypeVar

from aiocoll._settings.units import parse_duration, parse_size, whole_number
from aiocoll_transports.net.interfaces import Selection
from aiocoll_transports.protocol.wire.stripes import LANE_LIMIT

_T = TypeVar("_T")
Reader: TypeAlias = Callable[[object, str], _T]

TRANSPORTS = ("auto", "tcp", "shm", "rdma", "inproc")
_STORE_METHODS = ("set", "get", "compare_set", "delete")
_IN_OUR_WORDS = {"world_size": "size", "init_method": "store", "group_name": "name"}  # from torch's
FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


@dataclass(frozen=True, slots=True)
class TlsFiles:
    """Paths of the PEM files with which ranks encrypt their traffic and prove who they are."""

    ca: str
    cert: str
    key: str


def suggestion(word: str, known: Iterable[str]) -> str:
    import difflib

    word = word[:80].lower()
    close = difflib.get_close_matches(_IN_OUR_WORDS.get(word, word), list(known), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def unquoted(typed: str) -> str:
    """Without the quotes that an env file passes on, as Docker's does."""
    typed = typed.strip()
    return typed[1:-1].strip() if len(typed) > 1 and typed[0] == typed[-1] in "'\"" else typed


def text(value: object, argument: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{argument}={value!r:.80} must be a str")
    if not value.strip():
        raise ValueError(f"{argument}={value!r:.80} is empty; give some text, or leave it out")
    return value.strip()


def flag(value: object, argument: str) -> bool:
    try:
        return FLAGS[str(value).strip().lower()]
    except KeyError:
        raise ValueError(f"{argument}={value!r:.80} must be true or false") from None


def integer(least: int, most: int = 2**31 - 1) -> Reader[int]:
    def read(value: object, argument: str) -> int:
        problem = f"{argument}={value!r:.80} must be a whole number from {least} to {most}"
        try:
            number = (
                int(value, 16 if "x" in value.lower() else 10)
                if isinstance(value, str)
                else whole_number(value)
            )
        except ValueError:
            raise ValueError(problem) from None
        if number is None:
            raise TypeError(problem)
        if not least <= number <= most:
            raise ValueError(problem)
        return number

    return read


def streams(value: object, argument: str) -> int | None:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return None
    return integer(1, LANE_LIMIT)(value, argument)


def size(least: int) -> Reader[int]:
    def read(value: object, argument: str) -> int:
        nbytes = parse_size(value, argument)
        if nbytes < least:
            raise ValueError(f"{argument}={value!r:.80} is too small; give at least {least} bytes")
        return nbytes

    return read


def timeout(value: object, argument: str) -> float:
    seconds = parse_duration(value, argument)
    if seconds == 0:
        raise ValueError(f"{argument}={value!r:.80} leaves no time; give more than 0, or inf for no limit")
    return seconds


def finite_timeout(value: object, argument: str) -> float:
    seconds = parse_duration(value, argument)
    if not 0 < seconds < math.inf:
        raise ValueError(f"{argument}={value!r:.80} must be more than 0 and finite, such as '30s'")
    return seconds


def transport(value: object, argument: str) -> str:
    name = text(value, argument).lower()
    if name not in TRANSPORTS:
        raise ValueError(
            f"{argument}={value!r:.80} is not a transport{suggestion(name, TRANSPORTS)}; "
            f"choose from {', '.join(TRANSPORTS)}"
        )
    return name


def progress(value: object, argument: str) -> str:
    name = text(value, argument).lower()
    if name not in ("auto", "loop"):
        raise ValueError(
            f"{argument}={value!r:.80} is not known{suggestion(name, ('auto', 'loop'))}; give 'auto' for a "
            "thread that carries calls on while the loop is busy, or 'loop' for none"
        )
    return name


def store(value: object, argument: str) -> object:
    if isinstance(value, str):
        return text(value, argument)
    if isinstance(value, os.PathLike):
        return os.path.abspath(os.path.expanduser(os.fsdecode(value)))
    if not all(callable(getattr(value, method, None)) for method in _STORE_METHODS):
        raise TypeError(
            f"{argument} cannot be a {type(value).__name__}; give a URL such as 'tcp://host:port', "
            f"or an object with the async methods {', '.join(_STORE_METHODS)}"
        )
    return value


def token(value: object, argument: str) -> str:
    """Text that always encodes as UTF-8, the same for a secret given as str, as bytes or in a variable."""
    if not isinstance(value, str | bytes | bytearray):
        raise TypeError(f"{argument} must be str or bytes, not {type(value).__name__}")
    secret = value.encode(errors="surrogateescape") if isinstance(value, str) else value
    try:
        spelled = secret.decode().strip()
    except UnicodeDecodeError:
        spelled = secret.hex()
    if not spelled:
        raise ValueError(f"{argument} is empty; give a secret such as secrets.token_hex(), or leave it out")
    return spelled


def _listed(value: object) -> list[object]:
    """The items of a list, tuple or set; anything else stands for itself."""
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


def interface(value: object, argument: str) -> Selection:
    terms = [text(term, argument) for term in _listed(value)]
    if not isinstance(value, str):  # In a list, an exclusion does not reach the items after it.
        terms.sort(key=lambda term: "^" in term)
    return Selection.parse(",".join(terms), argument)


def advertise(value: object, argument: str) -> str:
    host = text(value, argument).rstrip("/")
    try:
        return str(ipaddress.ip_address(host.removeprefix("[").removesuffix("]").strip()))
    except ValueError:
        if re.fullmatch(r"[\w.-]{1,253}", host) and not re.fullmatch(r"[\d.]+", host):
            return host.lower()
    raise ValueError(
        f"{argument}={host.rpartition('@')[2]!r:.80} must be one address or host name, such as '192.0.2.7', "
        "with no scheme or port; ports= chooses the ports"
    )


def ports(value: object, argument: str) -> tuple[range, ...]:
    problem = f"{argument}={value!r:.80} must be ports from 1 to 65535, such as '20000-20099' or '7000,7001'"
    spans = []
    for item in _listed(value):
        if isinstance(item, range):
            spans += [item] if item.step == 1 else [range(port, port + 1) for port in item[:65536]]
        elif (typed := item if isinstance(item, str) else whole_number(item)) is None:
            raise TypeError(problem)
        else:
            for word in re.findall(r"[^\s,;]+", re.sub(r"\s*(?:[-:]|\.\.)\s*", "-", str(typed))):
                if not (match := re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", word)):
                    raise ValueError(problem)
                spans.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    if not spans or not all(0 < span.start < span.stop <= 65536 for span in spans):
        raise ValueError(problem)
    return tuple(spans)


def rdma_ports(value: object, argument: str) -> tuple[str, ...]:
    names = re.findall(r"[^\s,;]+", ",".join(text(item, argument) for item in _listed(value)))
    if not names:
        raise ValueError(f"{argument}={value!r:.80} names no port; give one such as 'mlx5_0:1'")
    return tuple(name.replace("/", ":") for name in names)


def tls(value: object, argument: str) -> TlsFiles:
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


def folder(value: object, argument: str) -> str | None:
    """None for a word such as "off", which nobody means as a folder's name."""
    if isinstance(value, str | int) and (wanted := FLAGS.get(str(value).strip().lower())) is not None:
        if wanted:
            raise ValueError(f"{argument}={value!r:.80} names no folder; give one such as './traces'")
        return None
    path = text(os.fspath(value) if isinstance(value, os.PathLike) else value, argument)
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
