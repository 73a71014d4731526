"""Runs the real CuPy, and aiocoll's kernels, on the model of CUDA in `runtime.cpp`.

CuPy links CUDA's runtime statically but keeps its symbols. `install` overwrites the start of each of those
functions, in this process's memory, with a jump to the model. That needs x86-64, g++ and binutils.
"""

import ctypes
import functools
import hashlib
import mmap
import os
import re
import subprocess
from pathlib import Path

from aiocoll_transports.devices.cuda import kernels, topology

HERE = Path(__file__).parent
CACHE = HERE.parents[2] / "build" / "simulated-cuda"
# These need no device, so the real ones stay.
_KEPT = ("cudaGetErrorName", "cudaGetErrorString", "cudaRuntimeGetVersion")

nvrtc_build = kernels.build


class Knobs(ctypes.Structure):
    """Faults to inject and counters to read; `runtime.cpp` says what each means."""

    _names = (
        "fail_launches refuse_memory refuse_ipc refuse_peers host_accesses copies launches flushes "
        "events_made events_recorded remote_loads loading stalls gil_releases path"
    )
    _fields_ = (
        ("error", ctypes.c_long * 2),
        ("uses", ctypes.c_long * 2),
        *((name, ctypes.c_long) for name in _names.split()),
    )

    def reset(self):
        ctypes.memset(ctypes.addressof(self), 0, ctypes.sizeof(self))


@functools.cache
def install():
    """Returns the knobs. Call it before CuPy's first use."""
    os.environ["CUPY_ACCELERATORS"] = ""
    model = ctypes.CDLL(_library((HERE / "runtime.cpp").read_text, "-pthread", "-Wl,-soname,libcuda.so.1"))
    from cupy_backends.cuda.api import runtime

    listing = subprocess.check_output(["nm", "--defined-only", runtime.__file__], text=True)
    offsets = {name: int(offset, 16) for offset, name in re.findall(r"(?m)^(\w+) [tT] (\w+)$", listing)}
    base = _address(ctypes.CDLL(runtime.__file__).PyInit_runtime) - offsets["PyInit_runtime"]
    for name, offset in offsets.items():
        if re.match("cuda[A-Z]", name) and name not in _KEPT:
            _redirect(base + offset, _address(getattr(model, f"sim_{name}", model.sim_unsupported)))
    kernels.build, topology._nvml = _build_for_host, lambda: model
    return Knobs.in_dll(model, "sim_knobs")


def _address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def _redirect(function, target):
    def protect(access):
        page = ctypes.c_void_p(function - function % mmap.PAGESIZE)
        if ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(2 * mmap.PAGESIZE), access):
            raise OSError("this system does not let a process change its own code")

    jump = b"\x49\xbb" + target.to_bytes(8, "little") + b"\x41\xff\xe3"  # mov r11, target; jmp r11
    protect(mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    ctypes.memmove(function, jump, len(jump))
    protect(mmap.PROT_READ | mmap.PROT_EXEC)


def _build_for_host(source, architecture):
    def with_launchers():
        expanded = subprocess.check_output(["g++", "-E", "-P", "-xc++", "-"], input=source, text=True)
        names = re.findall(r"__global__\s+void\s+(?:__launch_bounds__\S+\s+)?(\w+)", expanded)
        return '#include "launch.h"\n' + source + "".join(f"\nSIMULATE({name})" for name in names)

    # A wide load from an address that does not suit it faults on a GPU, so it traps here.
    checks = "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"
    flags = "-DBUILDING_KERNELS", "-D__global__=", "-ffp-contract=off", "-fno-strict-aliasing", "-O1"
    meeting = ["-DTHREADS_MEET"] * ("__syncthreads" in source)
    return _library(with_launchers, *flags, *checks, *meeting, key=source).encode() + b"\0"


def _library(make_source, *flags, key=None):
    """The path of a shared library, which is built unless an earlier run has left it."""
    inputs = [key or make_source(), *(header.read_text() for header in sorted(HERE.glob("*.h"))), *flags]
    path = CACHE / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.urandom(8).hex()}")
        command = ["g++", "-std=c++17", "-shared", "-fPIC", f"-I{HERE}", *flags, "-xc++", "-", "-o", draft]
        subprocess.run(command, input=make_source(), text=True, check=True)
        draft.replace(path)
    return str(path)
