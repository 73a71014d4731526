"""What the root of a stream says before each batch of arrays, and the limits that both ends hold it to."""

import math
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from aiocoll._buffers import parse
from aiocoll._buffers.descriptions import MAX_TEXT
from aiocoll_transports.errors import TransportError

MAX_NAME_BYTES = 1024
# Arrays up to this size are copied, end to end, into a bucket. Filling one must not hold up the loop.
LARGEST_FUSED = 256 * 1024
BUCKET_BYTES = 1024 * 1024
MOST_FUSED = 128
# A batch is closed once its names and descriptions are this long, which leaves room for one more of each.
FULL_TEXT = 64 * 1024
MAX_MANIFEST_BYTES = 2 * FULL_TEXT + MAX_TEXT


class Label(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    name: Annotated[bytes, msgspec.Meta(max_length=MAX_NAME_BYTES)]
    description: str


class Manifest(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    fused: Annotated[list[Label], msgspec.Meta(max_length=MOST_FUSED)]
    """The arrays in the bucket that follows."""
    alone: Label | None = None
    """An array that follows the bucket as it lies."""
    last: bool = False


class Announced(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    nbytes: int


encode = msgspec.msgpack.encode
_decoder = msgspec.msgpack.Decoder(Manifest)


def encode_name(name: object) -> bytes:
    if not isinstance(name, str):
        raise TypeError(f"items gave a name of type {type(name).__name__}, {name!r:.80}; names are str")
    encoded = name[: MAX_NAME_BYTES + 1].encode(errors="surrogatepass")
    if len(encoded) > MAX_NAME_BYTES:
        raise ValueError(
            f"items gave the name {name[:80]!r}…, which takes more than {MAX_NAME_BYTES} bytes; shorten it"
        )
    return encoded


def decode(data: bytes | bytearray) -> tuple[list[Announced], Announced | None, bool]:
    """The fields of a `Manifest` from the network."""
    try:
        manifest = _decoder.decode(data)
        fused = [_read(label) for label in manifest.fused]
        if sum(array.nbytes for array in fused) > BUCKET_BYTES:
            raise ValueError(f"its bucket is larger than {BUCKET_BYTES} bytes")
        return fused, None if manifest.alone is None else _read(manifest.alone), manifest.last
    except (ValueError, msgspec.DecodeError) as error:
        raise TransportError(f"the root sent a list of arrays that makes no sense: {error}") from None


def _read(label: Label) -> Announced:
    dtype, shape = parse(label.description)
    name = label.name.decode(errors="surrogatepass")
    return Announced(name, dtype, shape, math.prod(shape) * dtype.itemsize)
