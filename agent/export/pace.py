"""When the next scrape is to be expected. An answer made long before it would never be sent."""

from collections import deque
from itertools import pairwise

_LEAD_SECONDS = 1.5  # more than the daemon's tick
_FORGET_SECONDS = 600.0
_KEPT = 4  # two servers that take turns leave gaps of two lengths


class Pace:
    """`note` and `is_due` may be called from different threads."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=_KEPT)

    def note(self, now: float) -> None:
        self._times.append(now)

    def is_due(self, now: float) -> bool:
        times = self._times.copy()
        if not times:
            return False
        gap = min((later - earlier for earlier, later in pairwise(times)), default=0.0)
        return gap - _LEAD_SECONDS <= now - times[-1] < _FORGET_SECONDS
