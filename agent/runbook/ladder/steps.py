"""Judging the runs of one step, by the gate's policy."""

from collections.abc import Sequence
from statistics import median

from agent.checks.catalogue.nccl import NCCL_OVERRIDE, NCCL_SOCKET_FALLBACK
from agent.checks.finding import Severity
from agent.checks.profile.current import profile_differences
from agent.config.gate import GateConfig
from agent.runbook.gate.curves import curves_of
from agent.runbook.gate.judge import judge
from agent.runbook.gate.result import GateResult, Outcome, Reason
from agent.runbook.gate.sides import Side, Trial
from agent.runbook.gate.speed import WRONG_VALUES
from agent.runbook.gate.trials import judge_trial
from agent.runbook.ladder.plan import Step, Tool
from agent.runbook.ladder.record import Attempt
from agent.runbook.ladder.result import Judgement
from agent.runbook.ladder.selftests import judge_selftests
from agent.runbook.launch.benchmarks import rank_problem
from agent.runbook.launch.process import CANNOT_START
from agent.runbook.units import size_text
from collectors.errors import InputError
from collectors.reports.dcgm import DcgmReport
from collectors.reports.files import ToolOutput, parse_tool_output
from collectors.reports.nccl_records import NcclReport

_ERROR_COUNTERS = "error_counters"
_CHOICES = ("nccl_transports", "nccl_network", "nccl_gpudirect")
_SPEED_CHECKS = ("bandwidth", "latency")
_GAPS = ("incomplete", "unmeasured", "ungraded", "experiment")
_SYMPTOMS_WITH_NORMAL_BANDWIDTH = ("small_sizes", "high_p99")
# The tool did not get as far as the hardware.
_LAUNCH_FAILURES = (
    "error while loading shared libraries",
    "mpirun was unable to",
    "There are not enough slots",
    "unable to reliably start",
    "srun: error: Unable to",
    "Couldn't listen to port",
    "Couldn't connect to",
    "ssh: ",
    "A daemon failed to report back",
)


def judge_step(
    step: Step, runs: Sequence[Attempt], good: Sequence[Attempt] | None, config: GateConfig
) -> Judgement:
    """`good` is None where the ladder has no baseline at all."""
    if why := _could_not_run(step, runs[-1], good):
        return Judgement(not_run=[f"{step.name}: {why}"])
    if step.tool is Tool.SELFTEST:
        return judge_selftests(step, runs, good, config)
    found = Judgement()
    trials = [_trial(step, run) for run in runs]
    for trial in trials:
        for reason in judge_trial(trial, config):
            if isinstance(reason, Reason):
                _take_reason(found, step, reason)
            elif reason.check in ("wrong_values", "socket_fallback"):
                found.notes.append(f"{reason.check} was not checked in full: {reason.why}")
    _judge_logs(found, step, runs[-1], good or ())
    if runs[-1].outcome.problem and step.tool is not Tool.DCGM:
        found.evidence.append(f"{step.name}: {runs[-1].outcome.problem}")
    elif competing := next((run.competing for run in runs if run.competing), None):
        found.not_run.append(f"{step.name}: not graded, since {competing[0]}")
    elif good and step.tool is not Tool.DCGM:
        baseline = Side(trials=tuple(_trial(step, run) for run in good))
        _take_comparison(found, step, judge(baseline, Side(trials=tuple(trials)), config))
    elif step.tool is not Tool.DCGM:
        found.figures += _figure(step, trials)
        if good is not None:
            found.not_run.append(f"{step.name}: not graded, since the baseline lacks this test")
    return found


def _trial(step: Step, run: Attempt) -> Trial:
    return Trial(
        source=step.name,
        output=_parsed(run),
        exit_status=run.outcome.status or int(run.outcome.timed_out),
        deltas=run.deltas,
        socket_fallback=run.nccl.socket_fallback if run.nccl else None,
        competing=run.competing,
    )


def _parsed(run: Attempt) -> ToolOutput | None:
    try:
        return parse_tool_output(run.outcome.output)
    except InputError:
        return None


def _could_not_run(step: Step, run: Attempt, good: Sequence[Attempt] | None) -> str:
    outcome, output = run.outcome, _parsed(run)
    if isinstance(output, NcclReport) and (why := rank_problem(output, step.ranks)):
        return why
    if isinstance(output, DcgmReport):
        return output.runtime_error or ""
    if step.tool is Tool.SELFTEST:
        return ""
    if outcome.status and not curves_of(output):
        lines = outcome.output.splitlines()
        sign = next((line for line in lines if any(s in line for s in _LAUNCH_FAILURES)), None)
        if sign or outcome.status in CANNOT_START:
            return sign.strip() if sign else outcome.problem
    if step.between_own_ports and outcome.problem and all(g.outcome.problem for g in good or ()):
        return f"{outcome.problem}; the two ports may be on separate networks: use --peer"
    if output is None and (step.tool is Tool.DCGM or not outcome.problem):
        return outcome.problem or "its output holds no result"
    return ""


def _take_reason(found: Judgement, step: Step, reason: Reason) -> None:
    lines = [reason.summary, *reason.evidence]
    if reason.check == _ERROR_COUNTERS and step.tool is Tool.PERFTEST:
        return  # rung 4b has these
    if reason.outcome is Outcome.PASS:
        (found.figures if reason.check == "dcgmi" else found.notes).append(reason.summary)
    elif reason.check == "dcgmi" and reason.summary.endswith("incomplete"):
        found.figures.append(reason.summary)
        found.not_run += [f"{step.name}: {line}" for line in reason.evidence or ["it has no test"]]
    elif reason.check in _GAPS:
        found.not_run.append(reason.summary)
    elif reason.check == "test_failed" and not reason.evidence:
        found.diverge(reason.outcome)  # the outcome says more than its exit status
    else:
        found.diverge(reason.outcome, *lines)
        if reason.check == WRONG_VALUES.name:
            found.suspects.append(WRONG_VALUES.suspects)


def _judge_logs(found: Judgement, step: Step, run: Attempt, good: Sequence[Attempt]) -> None:
    if run.nccl is None:
        return
    then = next((attempt.nccl for attempt in good if attempt.nccl), None)
    known = {finding.code for finding in then.findings} if then else set()
    found.changes += map(str, profile_differences(then.profile if then else {}, run.nccl.profile))
    if chosen := [f"{key} {run.nccl.profile[key]}" for key in _CHOICES if key in run.nccl.profile]:
        found.notes.append(f"NCCL chose: {'; '.join(chosen).replace('nccl_', '')}")
    for finding in run.nccl.findings:
        if finding.code == NCCL_SOCKET_FALLBACK.code:
            found.suspects.append(finding.action)
        elif finding.severity is Severity.INFO or (
            step.rail and finding.code == NCCL_OVERRIDE.code
        ):
            continue  # the ladder itself pins the rail
        elif then and finding.code not in known:
            found.diverge(Outcome.WARN, f"{step.name}: {finding.summary}", *finding.evidence)
            found.suspects.append(finding.action)
        else:
            found.notes.append(f"{finding.code}: {finding.summary}")


def _take_comparison(found: Judgement, step: Step, result: GateResult) -> None:
    for reason in result.reasons:
        text = f"{step.name}: {reason.summary.partition(': ')[2] or reason.summary}"
        if reason.check in (*_SPEED_CHECKS, "p99") and reason.outcome is Outcome.PASS:
            found.figures.append(text)
        elif reason.check in (*_SPEED_CHECKS, "p99"):
            found.diverge(reason.outcome, "; ".join((text, *reason.evidence)))
        elif reason.check in _GAPS:
            found.not_run.append(text)
    for symptom in result.symptoms:
        observed = symptom.observed.rpartition(": ")[2]
        if symptom.name in _SYMPTOMS_WITH_NORMAL_BANDWIDTH and step.tool is Tool.NCCL_TESTS:
            found.diverge(Outcome.WARN, f"{step.name}: {observed}")
        if symptom.name == "varies" and not found.diverged:
            found.notes.append(f"{step.name}: {observed}")
        elif symptom.name == "varies":
            found.suspects.append(f"Results vary: {symptom.suspects}")
        elif step.tool is Tool.NCCL_TESTS and step.hosts and symptom != WRONG_VALUES:
            found.suspects.append(f"{observed.capitalize()}: {symptom.suspects}")
    found.changes += (str(change) for change in result.profile_changes if change.key != "hosts")


def _figure(step: Step, trials: Sequence[Trial]) -> list[str]:
    curves = [curve for trial in trials for curve in curves_of(trial.output) if curve.usable]
    size = max((size for curve in curves for size in curve.values), default=0)
    values = [value for curve in curves if (value := curve.values.get(size)) is not None]
    if not values:
        return []
    unit = curves[0].experiment.unit
    return [f"{step.name}: {median(values):.4g} {unit} at {size_text(size)}"]
