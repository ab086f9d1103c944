"""The /health document."""

from typing import Any

import msgspec

from agent.checks.finding import rfc3339
from agent.checks.snapshot import Snapshot, Status
from agent.checks.view import CollectorStatus


def as_of_now(snapshot: Snapshot, *, is_alive: bool) -> Snapshot:
    """A daemon whose loop is stuck, as on a hung disk, has only an old snapshot to go by."""
    if snapshot.status is Status.OK and not is_alive:
        return msgspec.structs.replace(snapshot, status=Status.UNKNOWN)
    return snapshot


def health_document(snapshot: Snapshot, *, is_alive: bool = True) -> dict[str, Any]:
    view = snapshot.view
    return {
        "status": as_of_now(snapshot, is_alive=is_alive).status.value,
        "host": view.host.name,
        "time": rfc3339(view.now),
        "paused_until": _time(view.paused_until),
        "findings": msgspec.to_builtins(snapshot.findings),
        "collectors": {name: _collector(status) for name, status in view.collectors.items()},
    }


def _collector(status: CollectorStatus) -> dict[str, object]:
    return {
        "state": status.state.value,
        "detail": status.detail,
        "last_success": _time(status.last_success),
    }


def _time(unix_time: float | None) -> str | None:
    return None if unix_time is None else rfc3339(unix_time)
