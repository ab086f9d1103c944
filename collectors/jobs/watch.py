"""Prompt word of writes, through watchdog. It is only a hint: the caller also polls."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import TYPE_CHECKING

from collectors.jobs.budget import Budget

if TYPE_CHECKING:
    from watchdog.events import FileSystemEvent
    from watchdog.observers.api import BaseObserver, EventEmitter

MAX_WATCHES = 8  # each costs a thread or two
# An event passes through three threads, and costs about as much as two polls.
WRITES_PER_SECOND, WRITE_BURST = 0.5, 30
NAMES_PER_SECOND, NAME_BURST = 1, 300
REST_SECONDS = 900.0

# Takes a path, and whether the name is new.
Notice = Callable[[str, bool], None]


class _Heeds(IntEnum):
    NOTHING = 0
    NAMES = 1
    NAMES_AND_WRITES = 2


class _Handler:
    def __init__(self, notice: Notice, heeds: _Heeds) -> None:
        self._notice = notice
        self._writes = Budget(WRITES_PER_SECOND, WRITE_BURST)
        self._names = Budget(NAMES_PER_SECOND, NAME_BURST)
        self.heeds = self.affordable = heeds

    def dispatch(self, event: "FileSystemEvent") -> None:
        is_new = event.event_type != "modified"
        budget = self._names if is_new else self._writes
        budget.spend(1)
        if budget.left < 0:
            self.affordable = min(self.affordable, _Heeds.NOTHING if is_new else _Heeds.NAMES)
        self._notice(os.fsdecode(event.dest_path or event.src_path), is_new)


class FolderWatch:
    """A folder that is too busy to watch cheaply, or that inotify refuses, is left to polling.

    One that is busy with writes alone is still watched for new names, as a scan can be costly.
    """

    def __init__(self, notice: Notice) -> None:
        self._notice = notice
        self._observer: BaseObserver | None = None
        self._watches: dict[str, tuple[EventEmitter, _Handler]] = {}
        self._resting: dict[str, tuple[_Heeds, float]] = {}  # what is left, and until when

    def outdated(self, folders: Iterable[str]) -> bool:
        """Tell, without blocking, whether `watch` has anything to do."""
        return self._chosen(folders) != self._present()

    def covers(self, folders: Iterable[str]) -> bool:
        present = self._present()
        return all(present.get(folder) is _Heeds.NAMES_AND_WRITES for folder in folders)

    def watch(self, folders: Iterable[str]) -> None:
        """Watch the first few of these folders, and no others."""
        chosen = self._chosen(folders)
        for folder, _ in self._present().items() - chosen.items():
            watch = self._watches.pop(folder)[0].watch
            with contextlib.suppress(KeyError, OSError):
                self._running_observer().unschedule(watch)
        for folder in chosen.keys() - self._watches.keys():
            try:
                self._add(folder, chosen[folder])
            except (OSError, RuntimeError):
                self._resting[folder] = (_Heeds.NOTHING, time.monotonic() + REST_SECONDS)

    def close(self) -> None:
        if self._observer is not None:
            self._observer.stop()

    def _present(self) -> dict[str, _Heeds]:
        # A watch ends with its folder, and sees nothing of a new one that has the same name.
        return {
            folder: handler.heeds if emitter.is_alive() else _Heeds.NOTHING
            for folder, (emitter, handler) in self._watches.copy().items()
        }

    def _chosen(self, folders: Iterable[str]) -> dict[str, _Heeds]:
        now = time.monotonic()
        resting = {folder: rest for folder, rest in self._resting.copy().items() if rest[1] > now}
        for folder, (_, handler) in self._watches.copy().items():
            if handler.affordable < handler.heeds:
                resting[folder] = (handler.affordable, now + REST_SECONDS)
        self._resting = resting
        first = itertools.islice(dict.fromkeys(folders), MAX_WATCHES)
        heeded = {
            folder: resting[folder][0] if folder in resting else _Heeds.NAMES_AND_WRITES
            for folder in first
        }
        return {folder: heeds for folder, heeds in heeded.items() if heeds}

    def _add(self, folder: str, heeds: _Heeds) -> None:
        from watchdog import events

        os.stat(folder)  # noqa: PTH116 - watchdog 6 leaks descriptors on a folder that has gone
        kinds = [events.FileCreatedEvent, events.FileMovedEvent, events.DirCreatedEvent]
        if heeds is _Heeds.NAMES_AND_WRITES:
            kinds.append(events.FileModifiedEvent)
        handler = _Handler(self._notice, heeds)
        observer = self._running_observer()
        watch = observer.schedule(handler, folder, event_filter=kinds)  # type: ignore[arg-type]
        emitter = next(each for each in observer.emitters if each.watch == watch)
        self._watches[folder] = (emitter, handler)

    def _running_observer(self) -> "BaseObserver":
        if self._observer is None:
            # Imported late: it costs memory, and many nodes never have a log to follow.
            from watchdog.observers.inotify import InotifyObserver

            observer = InotifyObserver()
            observer.start()
            self._observer = observer
        return self._observer
