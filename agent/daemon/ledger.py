"""Turns raw readings into totals that start at 0 and never go down.

A total is an offset plus the last reading. Offsets change on first sight and on a reset, and are
then written atomically, as a checkpoint. Between checkpoints only the last readings are written.
Both happen before a total is published, so a kill cannot take back what was served.
"""

import os
from collections.abc import Sequence
from itertools import compress
from operator import attrgetter, is_not

import msgspec

from agent.checks.counters import Counters
from agent.daemon.clock import Clock
from agent.daemon.growth import GrowthWindow
from agent.daemon.last_readings import LastReadings
from agent.daemon.store import Store
from collectors.counters import CounterKey, Overflow, Reading

MAX_COUNTERS = 20_000  # past this, those that have been absent longest are forgotten
_NEAR_TOP = 7 / 8
_DOCUMENT = "counters"
_KEY = attrgetter("key")


class _Stored(msgspec.Struct, array_like=True):
    key: CounterKey
    offset: int
    last: int
    identity: str


class _Checkpoint(msgspec.Struct):
    number: int
    time: float
    boot_id: str
    counters: list[_Stored]


class _Account(msgspec.Struct, gc=False):
    offset: int
    last: int
    identity: str
    seen: float  # steady time; for a counter that is still being read, its round knows better
    position: int = -1  # in the checkpoint on disk
    same_boot: bool = True


class _Round(msgspec.Struct, frozen=True):
    time: float
    counters: Counters


class Ledger:
    """Not thread-safe."""

    def __init__(self, store: Store, boot_id: str, clock: Clock) -> None:
        self._store, self._boot_id, self._clock = store, boot_id, clock
        self._last_readings = LastReadings(store)
        self._accounts: dict[CounterKey, _Account] = {}
        self._windows: dict[str, GrowthWindow] = {}
        self._previous: dict[str, _Round] = {}
        self._checkpoint = 0
        self._moved: dict[int, int] = {}
        self._needs_checkpoint = False
        self._load()

    def update(self, collector: str, readings: Sequence[Reading]) -> Counters:
        now = self._clock.steady()
        previous = self._previous.get(collector) or _Round(now, Counters())
        changed, totals, saturated = _changes(previous.counters, readings)
        if not totals:
            self._mark_seen(previous)
        grown: dict[CounterKey, tuple[int, float]] = {}
        for reading in changed:
            key = reading.key
            account = self._accounts.get(key) or self._open(reading, now)
            if growth := self._advance(account, reading):
                last_read = previous.time if key in previous.counters.totals else account.seen
                grown[key] = (growth, now - last_read)
            account.seen = now
            totals[key] = account.offset + reading.value
            if reading.overflow is Overflow.SATURATES and reading.value + 1 == 1 << reading.bits:
                saturated.add(key)
            elif saturated:
                saturated.discard(key)
        window = self._windows.setdefault(collector, GrowthWindow())
        window.add(grown, now, self._clock.wall())
        counters = window.counters(tuple(readings), totals, frozenset(saturated))
        self._previous[collector] = _Round(now, counters)
        if self._needs_checkpoint:
            self._write_checkpoint()
        elif grown or self._last_readings.is_behind:
            self._last_readings.write(self._checkpoint, self._moved, self._clock.wall())
        return counters

    def restore(self) -> None:
        """Write the last readings through a new descriptor, in case their file was deleted."""
        self._last_readings.close()
        if self._moved:
            self._last_readings.write(self._checkpoint, self._moved, self._clock.wall())

    def close(self) -> None:
        """Note the time, so that the next start knows how long the gap was."""
        if self._accounts:
            self._last_readings.write(self._checkpoint, self._moved, self._clock.wall())
        self._last_readings.close()

    def _open(self, reading: Reading, now: float) -> _Account:
        account = _Account(-reading.value, reading.value, reading.identity, now)
        self._accounts[reading.key] = account
        self._needs_checkpoint = True
        return account

    def _advance(self, account: _Account, reading: Reading) -> int:
        growth = reading.value - account.last
        if growth < 0 or reading.identity not in ("", account.identity):
            growth = _growth(account, reading)
            account.offset += account.last + growth - reading.value
            account.identity = reading.identity or account.identity
            self._needs_checkpoint = True
        elif growth:
            self._moved[account.position] = reading.value % 2**64
        account.last, account.same_boot = reading.value, True
        return growth

    def _mark_seen(self, latest: _Round) -> None:
        for key in latest.counters.totals.keys() & self._accounts.keys():
            self._accounts[key].seen = latest.time

    def _write_checkpoint(self) -> None:
        if len(self._accounts) > MAX_COUNTERS:
            for latest in self._previous.values():
                self._mark_seen(latest)
            recent = sorted(self._accounts.items(), key=lambda item: -item[1].seen)
            self._accounts = dict(recent[:MAX_COUNTERS])
        stored = []
        for position, (key, account) in enumerate(self._accounts.items()):
            account.position = position
            stored.append(_Stored(key, account.offset, account.last, account.identity))
        # Random, so that readings left by any other checkpoint are never taken for this one's.
        self._checkpoint = int.from_bytes(os.urandom(6))
        self._moved = {}
        self._needs_checkpoint = False
        checkpoint = _Checkpoint(self._checkpoint, self._clock.wall(), self._boot_id, stored)
        self._store.save(_DOCUMENT, checkpoint)

    def _load(self) -> None:
        checkpoint = self._store.load(_DOCUMENT, _Checkpoint) or _Checkpoint(0, 0.0, "", [])
        self._checkpoint = checkpoint.number
        self._moved, written = self._last_readings.load(checkpoint.number)
        gap = max(0.0, self._clock.wall() - max(written, checkpoint.time))
        seen = self._clock.steady() - gap
        same_boot = checkpoint.boot_id == self._boot_id
        for position, stored in enumerate(checkpoint.counters):
            last = self._moved.get(position, stored.last)
            self._accounts[stored.key] = _Account(
                stored.offset, last, stored.identity, seen, position, same_boot
            )
        # Blocks are refilled in a new order from here on, which needs a checkpoint of their own.
        self._needs_checkpoint = bool(self._accounts)


def _changes(
    before: Counters, readings: Sequence[Reading]
) -> tuple[Sequence[Reading], dict[CounterKey, int], set[CounterKey]]:
    """Give the readings to look at, and the totals and saturated counters that already hold.

    Most counters stand still, and their collector then hands in the very same object.
    """
    if len(readings) == len(before.readings):
        differs = list(map(is_not, readings, before.readings))
        changed = list(compress(readings, differs))
        if list(map(_KEY, changed)) == list(map(_KEY, compress(before.readings, differs))):
            return changed, before.totals.copy(), set(before.saturated)
    return readings, {}, set()


def _growth(account: _Account, reading: Reading) -> int:
    if account.identity and reading.identity and reading.identity != account.identity:
        return 0
    if reading.value >= account.last:
        return reading.value - account.last
    top = 1 << reading.bits
    wrapped = (
        reading.overflow is Overflow.WRAPS
        and account.same_boot
        and top * _NEAR_TOP <= account.last < top
        and reading.value < top // 2
    )
    return top - account.last + reading.value if wrapped else reading.value
