"""The process that runs one round. It ends when its last child has."""

import contextlib
import os
import signal
import sys
import threading
import time
from typing import NoReturn

import msgspec

from agent.selftest.children import Children
from agent.selftest.protocol import Finished, Order, Progress
from agent.selftest.round import run_round

_ORPHAN_SECONDS = 2.0


def _say(message: Progress | Finished) -> None:
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.buffer.write(msgspec.json.encode(message) + b"\n")
        sys.stdout.buffer.flush()


def _obey_parent(children: Children) -> None:
    children.stop(sys.stdin.buffer.readline().decode().strip() or "the agent has gone")
    # The main thread may be stuck in NVML, and must not outlive the agent for that.
    time.sleep(_ORPHAN_SECONDS)
    _exit(children)


def _exit(children: Children, status: int = 0) -> NoReturn:
    for child in children.all:
        child.process.wait()
    os._exit(status)


def main() -> NoReturn:
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        sys.exit(0)
    order = msgspec.json.decode(line, type=Order)
    children = Children(order.view.config.selftest.stop_grace_seconds)
    threading.Thread(target=_obey_parent, args=(children,), daemon=True).start()
    signal.signal(
        signal.SIGTERM,
        lambda *_: threading.Thread(target=children.stop, args=("stopped by a signal",)).start(),
    )
    status = 0
    try:
        _say(run_round(order, children, lambda text: _say(Progress(text))))
    except Exception:
        # Python's own exit would not wait for the children, and aborts while a thread reads stdin.
        sys.excepthook(*sys.exc_info())
        status = 1
    children.end(*children.all)
    _exit(children, status)


if __name__ == "__main__":
    main()
