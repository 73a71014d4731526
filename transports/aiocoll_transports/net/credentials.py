"""What a process proves itself with: the job's token and, optionally, a certificate."""

import hmac
import ssl
from typing import Protocol

from aiocoll_transports.net.sockets import reason_of


class TlsPaths(Protocol):
    """Paths of PEM files: the authority that signed every rank, and this rank's certificate and key."""

    @property
    def ca(self) -> str: ...
    @property
    def cert(self) -> str: ...
    @property
    def key(self) -> str: ...


class Credentials:
    """Keeps only a keyed hash state, so that the token shows in no repr or dump of attributes."""

    def __init__(self, token: str | None = None, tls: TlsPaths | None = None) -> None:
        self._keyed = hmac.new((token or "").encode(), digestmod="sha256")
        self.tls_client = _tls_context(ssl.PROTOCOL_TLS_CLIENT, tls) if tls else None
        self.tls_server = _tls_context(ssl.PROTOCOL_TLS_SERVER, tls) if tls else None

    def sign(self, message: bytes) -> bytes:
        mac = self._keyed.copy()
        mac.update(message)
        return mac.digest()


def _tls_context(protocol: int, files: TlsPaths) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # Ranks move between hosts; the authority's signature is what counts.
    context.verify_mode = ssl.CERT_REQUIRED
    if protocol == ssl.PROTOCOL_TLS_SERVER:
        context.num_tickets = 0
    try:
        context.load_verify_locations(files.ca)
    except OSError as error:
        raise ValueError(
            f"tls: cannot load ca={files.ca!r} ({reason_of(error)}); "
            "give the path of the authority's certificate in PEM form"
        ) from None
    try:
        context.load_cert_chain(files.cert, files.key, password="")  # Never prompt on the terminal.
    except OSError as error:
        raise ValueError(
            f"tls: cannot load cert={files.cert!r} with key={files.key!r} "
            f"({reason_of(error)}); give the paths of a PEM certificate and its unencrypted key"
        ) from None
    return context
