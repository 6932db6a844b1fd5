"""Asks the C library to reuse large blocks of memory."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MB = 2**20


def reuse_large_blocks() -> None:
    """For cwbench's own processes only: the setting lasts, and holds for the whole process.

    glibc returns each block over 32 MB to the system, so every batch of feature maps pays for its
    page faults again. On a CPU that can be a third of a forward pass.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 128 * _MB)
        mallopt(_M_TRIM_THRESHOLD, 512 * _MB)
