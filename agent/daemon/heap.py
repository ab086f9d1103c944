"""Keeps the daemon's memory level. Left alone, it creeps up by 5 MiB in the first hour."""

import ctypes
import gc

TIDY_SECONDS = 180.0
_M_ARENA_MAX = -8

_libc = ctypes.CDLL(None)


def share_one_arena() -> None:
    """glibc gives each thread an arena, and each keeps the most that its thread ever needed.

    Python runs one thread at a time, so they gain nothing. Call this before any thread starts.
    """
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)


def freeze() -> None:
    """What start-up made lives for ever, so the garbage collector need not walk it again."""
    gc.collect()
    gc.freeze()


def tidy() -> None:
    """Only a full collection empties Python's lists of spare tuples, and none is ever due."""
    gc.collect()
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
