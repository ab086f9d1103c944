"""Running one round in a process of its own, which takes all its memory with it."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

import msgspec

from agent.selftest.lines import LineReader
from agent.selftest.protocol import Finished, Order, Progress
from collectors.decoding import UNDECODABLE

_STEPS_OF_SILENCE = 4  # deadlines without a word, after which the runner itself is stuck
_STARTUP_SECONDS = 30.0
_EXIT_SECONDS = 1.0


class Launch:
    """The runner stays until all its children are gone, so `alive` speaks for them too."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._config = order.view.config.selftest
        self._stop_reason = ""
        self._kill_at = float("inf")
        self._input_lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-m", "agent.selftest.runner"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            # Ctrl-C in a terminal must not hit a worker in the middle of a GPU call.
            start_new_session=True,
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def follow(self, progress: Callable[[str], None]) -> Finished:
        """Pass on progress until the round ends. An exception stops the round first."""
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        try:
            self._send(msgspec.json.encode(self._order))
            finished = self._listen(LineReader(self._process.stdout.fileno()), progress)
        finally:
            self.stop("interrupted")
            self.wait()
            self._process.stdout.close()
            with self._input_lock:
                self._process.stdin.close()
        return finished

    def stop(self, reason: str) -> None:
        if not self._stop_reason:
            self._stop_reason = reason
            self._kill_at = time.monotonic() + self._config.stop_grace_seconds + _EXIT_SECONDS
            threading.Thread(target=self._send, args=(reason.encode(),), daemon=True).start()

    def wait(self) -> bool:
        """After `stop`: wait for the end, and tell whether every process is gone."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(self._kill_at - time.monotonic(), 0))
        return not self.alive

    def _listen(self, reader: LineReader, progress: Callable[[str], None]) -> Finished:
        decoder: msgspec.json.Decoder[Progress | Finished] = msgspec.json.Decoder(
            Progress | Finished
        )
        patience = _STARTUP_SECONDS + _STEPS_OF_SILENCE * self._config.deadline_seconds
        heard = time.monotonic()
        while (line := reader.read(0.1)) != b"" and time.monotonic() < self._kill_at:
            if line is None:
                if time.monotonic() > heard + patience:
                    self.stop(f"the round made no progress for {patience:g} s")
                continue
            try:
                message = decoder.decode(line)
            except UNDECODABLE as error:
                self.stop(f"the process that runs the tests said something unusable ({error})")
                continue
            if isinstance(message, Finished):
                return message
            heard = time.monotonic()
            progress(message.text)
        if line is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        reason = self._stop_reason or "the process that runs the tests ended unexpectedly"
        return self._order.refused(reason)

    def _send(self, line: bytes) -> None:
        assert self._process.stdin is not None
        rest = memoryview(line + b"\n")
        with self._input_lock, contextlib.suppress(BrokenPipeError, ValueError):
            while rest:
                rest = rest[self._process.stdin.write(rest) :]
