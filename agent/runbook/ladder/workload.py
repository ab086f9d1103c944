"""Rung 6: the job's own profiler traces."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

from agent.config.gate import GateConfig
from agent.runbook.gate.result import Outcome
from agent.runbook.ladder.record import Workload
from agent.runbook.ladder.result import Judgement
from agent.runbook.report.files import report_paths
from agent.runbook.report.lateness import describe_lateness
from agent.runbook.report.remarks import Level
from agent.runbook.report.trace import TraceReport
from collectors.errors import InputError


def read_workload(paths: Sequence[Path]) -> Workload:
    report = report_paths(paths)
    if not isinstance(report, TraceReport):
        raise InputError(f"{paths[0]} is not a profiler trace")
    steps = [step for rank in report.ranks for step in rank.steps if step.duration_ms]
    timed = steps and report.kernels
    world_size = report.ranks[0].world_size
    remarks = [remark for remark in report.remarks if remark.level is not Level.OK]
    if report.late_rank is not None:
        # In a report this is only a note. Here it is the evidence of a divergence.
        remarks[:0] = describe_lateness(report.lateness, len(report.ranks), world_size)
    return Workload(
        world_size=world_size,
        step_ms=median(step.duration_ms or 0 for step in steps) if timed else None,
        exposed_ms=median(step.exposed_ms for step in steps) if timed else None,
        late_rank=report.late_rank,
        remarks=tuple(remark.text for remark in remarks),
    )


def judge_workload(
    now: Workload | None, then: Workload | None, config: GateConfig, *, compared: bool
) -> Judgement:
    if now is None:
        return Judgement(not_run=["it needs the job's profiler traces: pass --trace"])
    found = Judgement()
    if now.late_rank is not None and (then is None or then.late_rank != now.late_rank):
        found.diverge(Outcome.WARN, *now.remarks)
        found.suspects.append(f"Rank {now.late_rank} arrives late: its input, its CPU or its GPU")
    if now.step_ms is None or now.exposed_ms is None:
        found.not_run.append("the traces have no ProfilerStep with an NCCL kernel")
        return found
    figure = (
        f"a step takes {now.step_ms:.1f} ms, with {now.exposed_ms:.1f} ms of exposed communication"
    )
    if not (then and then.step_ms and then.exposed_ms is not None):
        found.not_run += ["not graded, since the baseline has no traces"] * compared
    elif then.world_size != now.world_size:
        found.not_run.append(f"not graded: {now.world_size} ranks, and {then.world_size} recorded")
    else:
        figure += f" (baseline: {then.step_ms:.1f} ms and {then.exposed_ms:.1f} ms)"
        lost_ms = now.step_ms - then.step_ms
        if lost_ms >= then.step_ms * config.warn_percent / 100:
            found.diverge(Outcome.WARN, figure)
            found.suspects.append(
                "More exposed communication: a late rank, less overlap, other message sizes"
                if now.exposed_ms - then.exposed_ms >= lost_ms / 2
                else "Compute or the input pipeline: exposed communication does not explain it"
            )
            return found
    found.figures.append(figure)
    return found
