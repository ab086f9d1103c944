"""`measure`: sample the node, run the command, sample again, and save after every step."""

import os
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from agent.checks.finding import rfc3339
from agent.checks.profile.current import node_profile
from agent.checks.view import CollectorState, NodeView
from agent.config.schema import Config
from agent.daemon.oneshot import OneShot
from agent.runbook.measure import record
from agent.runbook.measure.competing import competing_work, gpu_process_names
from agent.runbook.measure.deltas import counter_deltas
from agent.runbook.measure.execution import Echo, Ending, Interruption, execute
from agent.runbook.measure.links import node_links, worst_links
from agent.runbook.measure.nccl_logs import collect_named_files, logging_settings, read_choices
from agent.runbook.measure.record import Measurement, Run
from agent.runbook.measure.run_profile import affects_result, nccl_settings, run_profile
from collectors.errors import InputError
from collectors.reports.files import MAX_OUTPUT_BYTES
from collectors.reports.nccl_json import without_foreign_environment
from collectors.text import printable

_COLLECTORS = ("gpu", "rdma", "ethtool", "pcie", "topology")
_QUIET_SECONDS = 0.25  # how long the node is watched for other work, before and after each run


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    command: Sequence[str]
    folder: Path
    repeat: int = 1
    timeout: float | None = None
    nccl_logs: bool = True  # turn NCCL's logging on for the command


def measure(plan: Plan, config: Config, echo: Echo, announce: Callable[[str], None]) -> Measurement:
    """Make the runs, or as many as come before Ctrl-C, and give what was saved."""
    if shutil.which(plan.command[0]) is None:
        raise InputError(f"cannot run {plan.command[0]}: there is no such executable program")
    record.claim_folder(plan.folder)
    config = replace(config, collectors=tuple(c for c in config.collectors if c in _COLLECTORS))
    try:
        with Interruption() as interruption, OneShot(config) as node:
            session = _Session(plan, node, echo, interruption)
            for number in range(1, plan.repeat + 1):
                if not interruption.count:
                    announce(f"run {number} of {plan.repeat}")
                    session.run(number)
    except OSError as error:
        raise InputError(f"cannot write into {plan.folder}: {error.strerror}") from None
    return session.measurement


class _Session:
    def __init__(self, plan: Plan, node: OneShot, echo: Echo, interruption: Interruption) -> None:
        self._plan, self._node, self._echo, self._interruption = plan, node, echo, interruption
        self._latest = node.sample()
        self._competing = self._watch()
        view = self._latest.view
        self._settings = nccl_settings(plan.command, os.environ, view.config.root_path)
        self.measurement = Measurement(
            command=tuple(map(printable, plan.command)),
            host=view.host.name,
            node_profile=node_profile(view),
            run_profile=run_profile(plan.command, os.environ),
            nccl_settings={k: v for k, v in self._settings.items() if affects_result(k)},
            links=node_links(view),
            unread=_unread(view),
        )
        self._save()
        if view.topology:
            record.save(plan.folder / record.TOPOLOGY_FILE, view.topology.topology)

    def run(self, number: int) -> None:
        folder = record.run_folder(self._plan.folder, number)
        output, logs = folder / record.OUTPUT_FILE, folder / record.NCCL_FOLDER
        logs.mkdir(parents=True)
        started, before, earlier = time.time(), self._latest, self.measurement.runs
        # Saved as interrupted first, which stays true if this process is killed.
        run = Run(number=number, started=rfc3339(started), interrupted=True)
        self._save(runs=(*earlier, run))

        ending = self._execute(output, logs)
        self._latest = after = self._node.sample()
        run = replace(run, **asdict(ending), deltas=counter_deltas(before, after))
        links = worst_links(self.measurement.links, node_links(after.view))
        self._save(runs=(*earlier, run), links=links)

        competing_before, self._competing = self._competing, self._watch()
        collect_named_files(self._settings, logs, started)
        for kept in (output, *self._plan.folder.glob("*.json*"), *folder.glob("*.json*")):
            _drop_secrets(kept)
        run = replace(
            run,
            competing=tuple(dict.fromkeys((*competing_before, *self._competing))),
            nccl=read_choices([logs, output], after.view.config.nccl.accepted_overrides),
        )
        self._save(runs=(*earlier, run))

    def _execute(self, output: Path, logs: Path) -> Ending:
        added = logging_settings(self._settings, logs) if self._plan.nccl_logs else {}
        return execute(
            self._plan.command,
            {**os.environ, **added},
            output,
            echo=self._echo,
            interruption=self._interruption,
            timeout=self._plan.timeout,
        )

    def _watch(self) -> list[str]:
        time.sleep(_QUIET_SECONDS)
        self._latest = self._node.sample()
        view = self._latest.view
        return list(competing_work(view, gpu_process_names(view)))

    def _save(self, **changes: object) -> None:
        self.measurement = replace(self.measurement, **changes)
        record.save(self._plan.folder / record.RECORD_FILE, self.measurement)


def _unread(view: NodeView) -> dict[str, str]:
    return {
        name: f"{status.state}: {status.detail}".removesuffix(": ")
        for name, status in view.collectors.items()
        if name in _COLLECTORS and status.state is not CollectorState.OK
    }


def _drop_secrets(path: Path) -> None:
    """A command may print nccl-tests' JSON or write it here, and results get passed around."""
    if path.is_file() and not path.is_symlink() and path.stat().st_size <= MAX_OUTPUT_BYTES:
        text = path.read_bytes().decode(errors="surrogateescape")
        if (kept := without_foreign_environment(text)) != text:
            path.write_bytes(kept.encode(errors="surrogateescape"))
