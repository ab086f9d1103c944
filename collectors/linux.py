"""What Linux has, but a Python built against an old C library lacks, as conda-forge's does."""

import ctypes
import os

O_PATH = 0o10000000
SEEK_DATA = 3
CLOCK_BOOTTIME = 7
_MFD_CLOEXEC = 1

_libc = ctypes.CDLL(None, use_errno=True)


def memory_file(name: str) -> int:
    """Open an empty file that has no path, and lives in memory if glibc is 2.27 or later."""
    if not hasattr(_libc, "memfd_create"):
        import tempfile

        with tempfile.TemporaryFile(prefix=name) as file:
            return os.dup(file.fileno())
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
