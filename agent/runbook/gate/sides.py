"""The two things that the gate compares. Whatever is None was not recorded."""

import msgspec

from agent.runbook.measure.deltas import Deltas
from agent.runbook.measure.links import Link
from collectors.reports.files import ToolOutput
from collectors.topology.model import Topology


class Trial(msgspec.Struct, frozen=True, kw_only=True):
    """One execution of a test, or one file."""

    source: str
    output: ToolOutput | None = None
    exit_status: int | None = None
    interrupted: bool = False
    deltas: Deltas | None = None
    socket_fallback: tuple[str, ...] | None = None  # evidence; None without an NCCL log
    competing: tuple[str, ...] | None = None  # other work that was seen on the node


class Side(msgspec.Struct, frozen=True, kw_only=True):
    name: str = ""
    trials: tuple[Trial, ...] = ()
    host: str | None = None
    node_profile: dict[str, str] | None = None
    run_profile: dict[str, str] = {}  # command, launcher, container image, NCCL's choices
    nccl_settings: dict[str, str] | None = None
    links: dict[str, Link] | None = None
    topology: Topology | None = None
    skipped_files: tuple[str, ...] = ()  # why each file of a folder was left out
