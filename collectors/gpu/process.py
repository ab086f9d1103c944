"""One NVML child, seen from the daemon."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from collectors.decoding import UNDECODABLE
from collectors.gpu.wire import Answer, Request
from collectors.sysfs import read_text

_COMMAND = (sys.executable, "-I", "-W", "ignore", "-m", "collectors.gpu.child")
_DECODER = msgspec.json.Decoder(Answer)
_REAP_SECONDS = 0.5
_STOP_NOTICE_SECONDS = 0.2


class ChildEndedError(Exception):
    """The message says how."""


class NvmlProcess:
    """`ask` belongs to one thread. `stop` may be called from any other meanwhile."""

    def __init__(self) -> None:
        # The child inherits the environment, as LD_LIBRARY_PATH may lead to the library. In a
        # session of its own, Ctrl-C does not interrupt it in the middle of a call.
        self._process = subprocess.Popen(
            _COMMAND,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        assert self._process.stdin
        assert self._process.stdout
        self._requests, self._answers = self._process.stdin, self._process.stdout
        self._received = b""
        self.pid = self._process.pid
        self.answers = 0
        self.owes_answer = False
        self.stopping = False

    def ask(self, request: Request, timeout: float) -> Answer | None:
        """Return None if no answer comes in time. The next call then waits for that same one."""
        if not self.owes_answer:
            with contextlib.suppress(OSError, ValueError):  # a child that ended shows below
                self._requests.write(msgspec.json.encode(request) + b"\n")
            self.owes_answer = True
        line = self._read_line(time.monotonic() + timeout)
        if line is None:
            return None
        self.owes_answer = False
        self.answers += 1
        try:
            return _DECODER.decode(line)
        except UNDECODABLE as error:
            raise ChildEndedError(f"gave an answer that cannot be used ({error})") from None

    def stop(self, grace: float) -> bool:
        """Ask the child to end, kill it only after `grace`, and tell whether it is gone."""
        self.stopping = True
        self._requests.close()
        self._process.terminate()
        if self._ended_within(grace):
            return True
        self._process.kill()
        return self._ended_within(_REAP_SECONDS)

    def is_gone(self) -> bool:
        return self._process.poll() is not None

    def release(self) -> None:
        self._answers.close()

    def resident_bytes(self) -> int:
        pages = (read_text(Path(f"/proc/{self.pid}/statm")) or "0 0").split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")

    def _read_line(self, deadline: float) -> bytes | None:
        readable = select.poll()
        readable.register(self._answers, select.POLLIN)
        while not self._received.endswith(b"\n"):
            left = max(deadline - time.monotonic(), 0)
            if readable.poll(1000 * min(left, _STOP_NOTICE_SECONDS)):
                if not (chunk := self._answers.read(65536)):
                    raise ChildEndedError(self._how_it_ended())
                self._received += chunk
            elif not left or self.stopping:
                return None
        line, self._received = self._received, b""
        return line

    def _ended_within(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self.is_gone()

    def _how_it_ended(self) -> str:
        self._ended_within(_REAP_SECONDS)
        status = self._process.returncode or 0
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"
