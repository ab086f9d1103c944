"""Two kinds of time: one to show, and one to measure with, which a clock step cannot move."""

import time

from collectors.linux import CLOCK_BOOTTIME


class Clock:
    def wall(self) -> float:
        return time.time()

    def steady(self) -> float:
        return time.clock_gettime(CLOCK_BOOTTIME)
