"""The findings of one job's NCCL logs or settings."""

import time
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from agent.checks.finding import Finding, Observation, as_findings
from agent.checks.jobs.launch import judge_launch
from agent.checks.nccl.logs import judge_log
from agent.checks.nccl.overrides import judge_settings
from agent.checks.view import NodeView
from agent.config.schema import Config
from collectors.errors import InputError
from collectors.jobs.processes import process_folders, read_process
from collectors.jobs.records import Job
from collectors.nccl.origins import SettingsFound
from collectors.nccl.records import HcaPort, LogSummary, NodeFacts


def log_findings(summary: LogSummary, config: Config) -> tuple[Finding, ...]:
    return _findings(judge_log(summary, "job", accepted=config.nccl.accepted_overrides))


def setting_findings(
    found: SettingsFound, ports: tuple[HcaPort, ...], config: Config, pid: int | None
) -> tuple[Finding, ...]:
    """With the `pid` that has these settings, also judge how it was launched."""
    multi_node = True if found.several_nodes else None
    facts = NodeFacts(ports=ports, multi_node=multi_node, files=found.files)
    overrides = judge_settings(found.settings, "job", facts, config.nccl.accepted_overrides)
    launch = _judge_launch(pid, found.several_nodes, ports, config) if pid else ()
    return _findings([*overrides, *launch])


def _judge_launch(
    pid: int, several_nodes: str | None, ports: Sequence[HcaPort], config: Config
) -> Iterable[Observation]:
    # This loads the daemon's engine, which nothing else here needs.
    from agent.runbook.node.gpus import sample_gpus

    view = NodeView(config=config, gpu=sample_gpus(config))
    gpus = view.gpu.gpus if view.gpu else ()
    used = [gpu for gpu in gpus if any(process.pid == pid for process in gpu.processes)]
    try:
        process = read_process(pid, process_folders(config.root_path), config.root_path, used)
    except OSError as error:
        raise InputError(f"cannot read process {pid}: {error.strerror}") from None
    job = Job(key=f"pid-{pid}", processes=(process,), several_nodes=several_nodes)
    return judge_launch(job, ports, view)


def _findings(observations: Iterable[Observation]) -> tuple[Finding, ...]:
    """With only one job in view, each setting can be a finding of its own."""
    named = (
        replace(each, subject=each.cause) if each.cause.startswith("NCCL_") else each
        for each in observations
    )
    return as_findings(named, time.time())
