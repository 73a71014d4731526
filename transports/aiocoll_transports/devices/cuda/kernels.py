"""Compiles `kernels.cu` and `allreduce.cu`, in modules for each type, and works out the kernels' arguments.

NVRTC is called directly, because CuPy compiles everything to flush subnormals to zero.
"""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from aiocoll_transports.devices import kernels as host
from aiocoll_transports.devices.cuda.arena import WIDE_LOAD
from aiocoll_transports.devices.cuda.driver import INSTALL, preload
from aiocoll_transports.devices.dtypes import type_name
from aiocoll_transports.devices.memory import Array
from aiocoll_transports.devices.span import address_of
from aiocoll_transports.errors import DeviceError


class Module(NamedTuple):
    """Kernels that are compiled and loaded together."""

    kind: Literal["copies", "reductions", "allreduces"]
    dtype: np.dtype[Any] | None = None

    def __str__(self) -> str:
        return self.kind if self.dtype is None else f"{type_name(self.dtype)} {self.kind}"


COPIES = Module("copies")

_OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true")
_WORDS = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64", 16: "Wide<uint64>"}
_MOST_AXES = 8
_AXES = np.dtype([("table", np.int64, (3, _MOST_AXES))])


@functools.cache
def operations(dtype: np.dtype[Any]) -> dict[host.Kernel, str]:
    """The name of the operation that each of the host's kernels for `dtype` carries out."""
    return {host.find(dtype, op): op for op in host.OPS if op != "avg" and _is_defined(dtype, op)}


def _is_defined(dtype: np.dtype[Any], op: str) -> bool:
    try:
        host.find(dtype, op)
    except TypeError:
        return False
    return True


def contents(module: Module) -> dict[str, str]:
    """Each kernel's name, and the line that defines it."""
    dtype = module.dtype
    if dtype is None:
        return {f"copy_{size}": f"STRIDED_COPY({size}, {word})" for size, word in _WORDS.items()}
    name = "boolean" if dtype.kind == "b" else type_name(dtype)
    ops, averages, is_half = operations(dtype).values(), _is_defined(dtype, "avg"), name.endswith("float16")
    if module.kind == "allreduces":
        return {
            f"allreduce_{op}{suffix}": f"ALLREDUCE(allreduce_{op}{suffix}, {name}, {total}, {op})"
            for op in [*ops, *["avg"] * averages]
            for suffix, total in [("", name), *[("_in_float32", "float32")] * is_half]
        }
    lines = {f"reduce_{op}": f"REDUCTION({name}, {op})" for op in ops}
    if averages:
        lines["divide"] = f"DIVISION({name})"
    if is_half:
        lines |= {"to_float32": f"WIDENING({name})", "from_float32": f"NARROWING({name})"}
    return lines


def source_of(module: Module) -> str:
    files = ["kernels.cu", *["allreduce.cu"] * (module.kind == "allreduces")]
    texts = [Path(__file__).with_name(file).read_text() for file in files]
    return "\n".join([*texts, *contents(module).values(), ""])


@functools.cache
def build(source: str, architecture: str) -> bytes:
    """Machine code for an architecture such as `sm_90`, or PTX for one such as `compute_90`. It is slow."""
    from cupy.cuda import nvrtc

    preload("nvidia-cuda-nvrtc-cu12", "libnvrtc.so.12")
    try:
        program = nvrtc.createProgram(source, "kernels.cu", (), ())
    except (RuntimeError, OSError, ImportError) as error:
        raise DeviceError(f"GPU kernels need NVRTC, which cannot be loaded ({error}); {INSTALL}") from error
    try:
        nvrtc.compileProgram(program, (*_OPTIONS, f"--gpu-architecture={architecture}"))
        return bytes(nvrtc.getCUBIN(program) if architecture.startswith("sm_") else nvrtc.getPTX(program))
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise DeviceError(f"NVRTC cannot compile for {architecture} ({log:.500}); upgrade it") from error
    finally:
        nvrtc.destroyProgram(program)


def is_aligned(array: Array) -> bool:
    """Whether a kernel may load the elements of a contiguous array as numbers."""
    return not address_of(array) % (array.itemsize // (2 if array.dtype.kind == "c" else 1))


def strided_copies(target: Array, source: Array) -> Iterator[tuple[str, int, tuple[Any, ...]]]:
    """The launches that copy between two layouts: a kernel's name, its threads and its arguments."""
    # An element's bytes are one more axis. An axis that continues the last in both arrays merges with it.
    axes = [[target.itemsize, 1, 1]]
    for length, to, of in zip(target.shape[::-1], target.strides[::-1], source.strides[::-1], strict=True):
        inner, inner_to, inner_of = axes[-1]
        if (to, of) == (inner * inner_to, inner * inner_of):
            axes[-1][0] *= length
        elif length > 1:
            axes.append([length, to, of])
    if len(axes) > _MOST_AXES:
        for row in range(len(target)):
            yield from strided_copies(target[row, ...], source[row, ...])
        return
    addresses = address_of(target), address_of(source)
    word = math.gcd(WIDE_LOAD, axes[0][0], *addresses, *(stride for axis in axes[1:] for stride in axis[1:]))
    table = np.ones(1, _AXES)
    in_words = [[axes[0][0] // word, 1, 1], *([n, to // word, of // word] for n, to, of in axes[1:])]
    table["table"][0, :, : len(axes)] = np.transpose(in_words)
    count = target.nbytes // word
    yield f"copy_{word}", count, (*map(np.uint64, addresses), table, np.uint64(count))
