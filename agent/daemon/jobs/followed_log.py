"""One log that is followed: what is known of it, and its turn at being read."""

import time
from collections import Counter
from collections.abc import Hashable

import msgspec
import structlog

from agent.daemon.jobs.claims import Claim
from collectors.jobs.descriptors import FileId
from collectors.jobs.globs import Match
from collectors.jobs.log_reader import LogReader, Orders, Step
from collectors.nccl.records import Sign
from collectors.nccl.state import LogState

_ROUTINE_SIGNS = frozenset(
    (Sign.RECEIVE_WITH_GDR, Sign.NVLINK, Sign.GDR_TOO_FAR, Sign.ABORT_BEFORE_ERROR)
)


class LogView(msgspec.Struct, frozen=True, kw_only=True):
    """One log, as other threads see it."""

    path: str
    job: str | None  # None: no local process is known to write it
    state: LogState | None  # None: nothing of NCCL's so far
    notable: bool
    stale: bool  # a read is stuck, or the first reading is not done


class FollowedLog:
    def __init__(self, file_id: FileId, path: str, lane: Hashable, reader: LogReader) -> None:
        self.file_id, self.path, self.lane = file_id, path, lane
        self.reader: LogReader | None = reader  # None once it is closed
        self.match: Match | None = None
        self.claim: Claim | None = None
        self.state: LogState | None = None
        self.step: Step | None = None
        self.settled = False
        self.active_at = time.monotonic()  # when it last grew, or its job last ran

    @property
    def notable(self) -> bool:
        return self.state is not None and not _ROUTINE_SIGNS.issuperset(self.state.sightings)

    @property
    def drained(self) -> bool:
        return self.step is not None and not self.step.backlog


Turns = list[tuple[FollowedLog, LogReader, Orders]]
Steps = list[tuple[FollowedLog, Step]]


def take_turns(turns: Turns, to_close: list[LogReader]) -> Steps:
    for reader in to_close:
        reader.close()
    return [(log, _advance(reader, orders)) for log, reader, orders in turns]


def _advance(reader: LogReader, orders: Orders) -> Step:
    try:
        return reader.advance(orders)
    except Exception:
        # Whatever one job's log does to the parser, the other logs go on.
        structlog.get_logger().exception("nccl_log_given_up")
        reader.close()
        return Step(over=True, dropped=Counter(unreadable_log=1))
