"""How much memory is shared, and a sandbox that forbids reading other processes."""

import ctypes
import errno
import os
import platform
import re
import struct
from collections import Counter
from pathlib import Path

# By machine: seccomp's name for it, and the numbers of `seccomp` and `process_vm_readv`.
_SYSTEM_CALLS = {"x86_64": (0xC000003E, 317, 310), "aarch64": (0xC00000B7, 277, 270)}


def shared_bytes():
    """This process's share of the pages that it has mapped, by kind: "rings", "cells" or "heap"."""
    found = Counter()
    for kind, kib in re.findall(
        r"memfd:aiocoll-(\w+).*?\nPss: +(\d+)", Path("/proc/self/smaps").read_text(), re.S
    ):
        found[kind] += 1024 * int(kib)
    return found


def cell_bytes(ctx):
    """What this rank has ever written to, of its own cells."""
    return 512 * os.fstat(ctx._member.endpoint.connector._sharing._segment.descriptors[0]).st_blocks


def forbid_reading_processes(*, kills=False):
    """For all threads of this process, and for good, as a container's seccomp profile would."""
    machine, seccomp, readv = _SYSTEM_CALLS[platform.machine()]
    load, jump_if_equal, give = 0x20, 0x15, 0x06
    verdict, allow = 0x80000000 if kills else 0x50000 | errno.EPERM, 0x7FFF0000
    program = [
        (load, 0, 0, 4),
        (jump_if_equal, 0, 3, machine),
        (load, 0, 0, 0),
        (jump_if_equal, 0, 1, readv),
        (give, 0, 0, verdict),
        (give, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    libc, no_new_privileges, set_filter, all_threads = ctypes.CDLL(None), 38, 1, 1
    assert libc.prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert (
        libc.syscall(
            seccomp, set_filter, all_threads, struct.pack("HP", len(program), ctypes.addressof(code))
        )
        == 0
    )
