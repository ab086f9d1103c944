"""Setting a ladder up: its hosts' probes, its folder, and whether it resumes."""

import contextlib
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from agent.checks.finding import rfc3339
from agent.runbook.ladder import nodes
from agent.runbook.ladder.attempts import Attempts
from agent.runbook.ladder.climb import Climb, Policy
from agent.runbook.ladder.plan import Planner
from agent.runbook.ladder.record import MANIFEST, Manifest, Record
from agent.runbook.ladder.result import LadderResult, conclusion
from agent.runbook.ladder.workload import read_workload
from agent.runbook.launch.folder import RunFolder
from agent.runbook.launch.launcher import address_towards
from agent.runbook.launch.probes import Probe
from agent.runbook.launch.runner import Runner
from agent.runbook.measure.run_profile import run_profile
from agent.runbook.saving import indented_json
from collectors.errors import InputError
from collectors.pairs.run_files import FORMAT_VERSION

MAX_HOSTS = 128


class LadderOrder(msgspec.Struct, frozen=True, kw_only=True):
    hosts: tuple[str, ...]
    policy: Policy
    planner: Planner  # whose hosts are still to be asked
    record: Record | None = None
    resume: bool = False


def new_log_folder() -> str:
    """Name a folder that every host can have, and that no other user can guess."""
    return f"/tmp/fabricwatch-ladder-{secrets.token_hex(8)}"


def run_ladder(
    order: LadderOrder, out: Path, runner: Runner, progress: Callable[[str], None]
) -> LadderResult:
    traces = [Path(name) for name in order.policy.traces]
    if order.record:
        order.record.match_hosts(order.hosts)
    _check_folder(out, resume=order.resume)
    workload = read_workload(traces) if traces else None
    with contextlib.ExitStack() as stack:
        progress(f"asking {', '.join(order.hosts)} for the profile and the tools")
        probes = start_probes(order, runner, stack)
        today = msgspec.structs.replace(_manifest(order, runner, probes), workload=workload)
        if order.record:
            nodes.refuse_another_experiment(today, order.record)
        folder = stack.enter_context(RunFolder(out, MANIFEST))
        if order.resume:
            today = _resumed(today, Record(out))
        folder.write_manifest(today)
        climb = Climb(
            today=today,
            record=order.record,
            policy=order.policy,
            planner=msgspec.structs.replace(order.planner, hosts=today.hosts),
            attempts=Attempts(
                runner=runner,
                probes=probes,
                folder=folder,
                progress=progress,
                allow_busy=order.planner.allow_busy,
            ),
            progress=progress,
        )
        rungs = list(climb.results())
        status, summary, diverged_at = conclusion(rungs, compared=order.record is not None)
        result = LadderResult(
            status=status,
            summary=summary,
            diverged_at=diverged_at,
            hosts=list(order.hosts),
            folder=str(out),
            baseline=str(order.record.folder) if order.record else None,
            rungs=rungs,
        )
        folder.write("result.json", indented_json(result))
        return result


def _check_folder(out: Path, *, resume: bool) -> None:
    if resume and not (out / MANIFEST).exists():
        raise InputError(f"{out} holds no ladder to resume")
    if not resume and (out / MANIFEST).exists():
        raise InputError(f"{out} already holds a ladder; name a new folder, or pass --resume")


def start_probes(
    order: LadderOrder, runner: Runner, stack: contextlib.ExitStack
) -> dict[str, Probe]:
    request = order.planner.request
    probes = {host: stack.enter_context(Probe(runner, host, request)) for host in order.hosts}
    # All end together, and not each after the one before.
    stack.callback(runner.each, Probe.stop, probes.values())
    return probes


def _manifest(order: LadderOrder, runner: Runner, probes: dict[str, Probe]) -> Manifest:
    hosts = dict(zip(probes, runner.each(lambda h: probes[h].inventory(), probes), strict=True))
    launcher, variables = runner.launcher, order.planner.benchmarks.variables
    peer_address = hosts[order.hosts[-1]].address
    if launcher.this_host and peer_address and len(hosts) > 1:
        own = address_towards(peer_address)
        hosts[launcher.this_host] = msgspec.structs.replace(hosts[launcher.this_host], address=own)
    mpi = [launcher.mpi_transport, *launcher.options.get(launcher.mpi_transport, ())]
    return Manifest(
        format=FORMAT_VERSION,
        started=rfc3339(time.time()),
        hosts=hosts,
        run_profile={
            **run_profile(mpi if len(hosts) > 1 else ["local"], os.environ),
            "largest_message": order.planner.max_bytes,
        },
        nccl_settings={
            name: value for name, value in variables.items() if name.startswith("NCCL_")
        },
    )


def _resumed(today: Manifest, earlier: Record) -> Manifest:
    if list(today.hosts) != list(earlier.manifest.hosts):
        raise InputError(f"{earlier.folder} holds a ladder of {', '.join(earlier.manifest.hosts)}")
    earlier.match_hosts(list(today.hosts))
    if changes := nodes.changes_since(today, earlier):
        raise InputError(f"cannot resume {earlier.folder}, since {changes[0]}; name a new folder")
    return msgspec.structs.replace(
        today,
        started=earlier.manifest.started,
        workload=today.workload or earlier.manifest.workload,
    )
