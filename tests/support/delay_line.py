"""Delays the frames between two TAP devices, both ways, for kernels that have no `netem`.

    python delay_line.py SECONDS DEVICE DEVICE

Frames pass with their offload headers, so a TCP burst of 64 KiB costs one read and one write.
"""

import contextlib
import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

# From <linux/if_tun.h>
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_IFF_TAP, _IFF_NO_PI, _IFF_VNET_HDR = 0x2, 0x1000, 0x4000
_CHECKSUM, _TSO4, _TSO6, _TSO_ECN = 0x1, 0x2, 0x4, 0x8
_LONGEST_FRAME = 1 << 17
_READS_IN_A_ROW = 32


def _open(device):
    fd = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(
        fd, _TUNSETIFF, struct.pack("16sH22x", device.encode(), _IFF_TAP | _IFF_NO_PI | _IFF_VNET_HDR)
    )
    fcntl.ioctl(fd, _TUNSETOFFLOAD, _CHECKSUM | _TSO4 | _TSO6 | _TSO_ECN)
    return fd


def main(delay, *devices):
    near, far = map(_open, devices)
    print("ready", flush=True)
    on_the_way = deque()
    while True:
        patience = max(on_the_way[0][0] - time.monotonic(), 0) if on_the_way else None
        for source in select.select([near, far], [], [], patience)[0]:
            with contextlib.suppress(BlockingIOError):
                for _ in range(_READS_IN_A_ROW):
                    frame = os.read(source, _LONGEST_FRAME)
                    on_the_way.append((time.monotonic() + delay, far if source == near else near, frame))
        now = time.monotonic()
        while on_the_way and on_the_way[0][0] <= now:
            with contextlib.suppress(OSError):  # the device is not up yet
                os.write(*on_the_way.popleft()[1:])


if __name__ == "__main__":
    main(float(sys.argv[1]), *sys.argv[2:])
