"""Reads all devices from one thread, and moves a device aside when it blocks."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

Result = TypeVar("Result")


class _Errand(Generic[Result]):
    def __init__(self, task: Callable[[], Result]) -> None:
        self._task = task
        self.started: float | None = None
        self.seconds: float | None = None  # set once it has returned
        self._outcome: tuple[Result] | Exception = RuntimeError("not finished")

    def run(self) -> None:
        self.started = time.monotonic()
        try:
            self._outcome = (self._task(),)
        except Exception as error:
            self._outcome = error
        self.seconds = time.monotonic() - self.started

    def result(self) -> Result:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome[0]


class _Worker(Generic[Result]):
    """A thread that works through a queue, until it is dismissed."""

    def __init__(self) -> None:
        self.current: _Errand[Result] | None = None
        self._queue: deque[_Errand[Result]] = deque()
        self._dismissed = False
        # Bare locks as signals: an Event costs several times as much.
        self._work, self._done = threading.Lock(), threading.Lock()
        self._work.acquire()
        self._done.acquire()
        threading.Thread(target=self._serve, name="rdma-reader", daemon=True).start()

    def begin(self, queue: deque[_Errand[Result]]) -> None:
        self._queue = queue
        self._work.release()

    def wait(self, seconds: float) -> bool:
        return self._done.acquire(timeout=seconds)

    def dismiss(self) -> None:
        self._dismissed = True
        if self._work.locked():
            self._work.release()

    def _serve(self) -> None:
        while not self._dismissed:
            self._work.acquire()
            while not self._dismissed:
                try:
                    errand = self.current = self._queue.popleft()
                except IndexError:
                    break
                errand.run()
            self._done.release()


class Rounds(Generic[Result]):
    """A task that outlasts `patience` delays the others once, and then has its own thread.

    It returns to the shared thread when it is quick again. It never runs twice at a time.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._worker: _Worker[Result] | None = None
        self._aside: dict[str, _Errand[Result]] = {}
        self._slow: set[str] = set()

    def run(self, tasks: Mapping[str, Callable[[], Result]]) -> dict[str, Result]:
        """Return the results that there are. A late one comes with a later round."""
        results = self._collect_late(tasks)
        for name in self._slow.intersection(tasks).difference(self._aside):
            errand = self._aside[name] = _Errand(tasks[name])
            threading.Thread(target=errand.run, name=f"rdma-{name}", daemon=True).start()
        errands = {name: _Errand(task) for name, task in tasks.items() if name not in self._aside}
        self._work_through(deque(errands.values()))
        for name, errand in errands.items():
            if errand.seconds is None:
                self._aside[name] = errand
        return results | {
            name: errand.result() for name, errand in errands.items() if name not in self._aside
        }

    def is_running(self, name: str) -> bool:
        return name in self._aside and self._aside[name].seconds is None

    def forget(self, name: str) -> None:
        self._slow.discard(name)
        self._aside.pop(name, None)

    def close(self) -> None:
        if self._worker is not None:
            self._worker.dismiss()
            self._worker = None

    def _collect_late(self, tasks: Mapping[str, Callable[[], Result]]) -> dict[str, Result]:
        results = {}
        for name, errand in list(self._aside.items()):
            if errand.seconds is None:
                continue
            del self._aside[name]
            if errand.seconds <= self._patience:
                self._slow.discard(name)
                continue
            self._slow.add(name)
            if name in tasks:
                results[name] = errand.result()
        return results

    def _work_through(self, queue: deque[_Errand[Result]]) -> None:
        while queue:
            worker = self._worker = self._worker or _Worker()
            worker.begin(queue)
            while not worker.wait(self._patience / 4):
                current = worker.current
                if current and current.seconds is None and self._is_overdue(current):
                    self.close()
                    break

    def _is_overdue(self, errand: _Errand[Result]) -> bool:
        return errand.started is not None and time.monotonic() - errand.started > self._patience
