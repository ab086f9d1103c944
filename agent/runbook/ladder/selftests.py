"""Judging the built-in self-tests, which stand in where nccl-tests is missing."""

import json
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

import msgspec

from agent.checks import selftest_results as selftests
from agent.config.gate import GateConfig
from agent.runbook.gate.result import Outcome
from agent.runbook.ladder.plan import Step
from agent.runbook.ladder.record import Attempt
from agent.runbook.ladder.result import Judgement

_SUSPECTS = {
    selftests.Selftest.HOST_COPY: "That GPU's PCIe link, or NUMA placement",
    selftests.Selftest.GPU_MEMORY: "That GPU: its clocks or its memory",
    selftests.Selftest.PEER_COPY: "That NVLink or PCIe path, or one of those GPUs",
    selftests.Selftest.ALL_REDUCE: "NVLink or PCIe bandwidth, protocol choice",
}
_Key = tuple[selftests.Selftest, str, str]  # test, subject and direction


def judge_selftests(
    step: Step, runs: Sequence[Attempt], good: Sequence[Attempt] | None, config: GateConfig
) -> Judgement:
    latest = _round(runs[-1])
    if latest is None:
        why = runs[-1].outcome.problem or "its output holds no result"
        return Judgement(not_run=[f"{step.name}: {why}"])
    found = Judgement(not_run=[f"{step.name}: {latest.stopped}"] if latest.stopped else [])
    now, then = _bandwidths(runs), _bandwidths(good or ())
    # The pairs of a peer copy rotate, so a repeat must not drop one that an earlier run doubted.
    rounds = filter(None, map(_round, runs))
    results = {(each.test, each.subject): each for done in rounds for each in done.results}
    recorded = {key[:2] for key in then}
    for key, result in results.items():
        name = f"{step.hosts[0]}: selftest {result.test} {result.subject}"
        faults = _faults(result, now, then, config)
        if result.outcome is selftests.Outcome.SKIPPED:
            found.not_run.append(f"{name}: {result.reason}")
        elif runs[-1].competing and result.outcome is not selftests.Outcome.FAIL:
            found.not_run.append(f"{step.name}: not graded, since {runs[-1].competing[0]}")
        elif faults:
            failed = result.outcome is selftests.Outcome.FAIL
            found.diverge(Outcome.BLOCK if failed else Outcome.WARN, f"{name}: {'; '.join(faults)}")
            found.suspects.append(f"{result.subject}: {_SUSPECTS.get(result.test, result.test)}")
        else:
            found.figures.append(f"{name}: {result.figures or 'passed'}")
            has_reference = key in recorded or any(each.reference for each in result.bandwidths)
            if good is not None and not has_reference:
                found.not_run.append(f"{name}: not graded, since the baseline lacks this test")
    return found


def _faults(
    result: selftests.Result, now: dict[_Key, float], then: dict[_Key, float], config: GateConfig
) -> list[str]:
    well = result.outcome is selftests.Outcome.PASS
    faults = [] if well else [result.reason or result.outcome, *result.evidence]
    for bandwidth in result.bandwidths:
        key = (result.test, result.subject, bandwidth.name)
        # These tests are short, and so too noisy for the gate's lower limit.
        if key in then and now[key] <= then[key] * (1 - config.block_percent / 100):
            faults.append(
                f"{bandwidth.name} is {result.rate(now[key])}, down from {result.rate(then[key])}"
            )
    return faults


def _bandwidths(runs: Sequence[Attempt]) -> dict[_Key, float]:
    values: dict[_Key, list[float]] = defaultdict(list)
    for each in filter(None, map(_round, runs)):
        for result in each.results:
            for bandwidth in result.bandwidths:
                values[result.test, result.subject, bandwidth.name].append(
                    bandwidth.bytes_per_second
                )
    return {key: median(found) for key, found in values.items()}


def _round(run: Attempt) -> selftests.Round | None:
    """Find the document among the progress lines and whatever the launcher printed."""
    text = "\n" + run.outcome.output
    try:
        document, _ = json.JSONDecoder().raw_decode(text, text.index("\n{") + 1)
        found = msgspec.convert(document, selftests.Round)
    except (ValueError, msgspec.ValidationError, RecursionError):
        return None
    return found if found.results or found.stopped else None
