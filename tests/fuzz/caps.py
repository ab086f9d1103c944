"""Caps on the time and the memory that one input may take."""

import resource
import signal
from contextlib import contextmanager
from pathlib import Path

CPU_SECONDS = 10  # a guard against hangs, which a busy machine does not trip; no speed target
# Above the 256 MiB that a reader of large files reserves, and does not touch.
MEMORY_BYTES = 512 * 2**20


class OutOfTime(BaseException):
    """Not an Exception, which the daemon's loops would catch."""


@contextmanager
def capped(seconds=CPU_SECONDS):
    """Raise OutOfTime or MemoryError in a block that goes over, even inside a pattern's search."""

    def out_of_time(*_):
        raise OutOfTime(f"still at it after {seconds} s of CPU")

    limits = resource.getrlimit(resource.RLIMIT_DATA)
    handler = signal.signal(signal.SIGPROF, out_of_time)
    resource.setrlimit(resource.RLIMIT_DATA, (_data_bytes() + MEMORY_BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        signal.signal(signal.SIGPROF, handler)


def _data_bytes():
    return int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0]) * 1024
