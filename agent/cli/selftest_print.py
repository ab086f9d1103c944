"""A round of self-tests, for a person."""

from agent.checks.selftest.findings import grown_counters
from agent.checks.selftest_results import Outcome, Result
from agent.cli.terminal import console, plain, print_findings, table
from agent.selftest.access import Report

_STYLES = {
    Outcome.PASS: "green",
    Outcome.SLOW: "bold yellow",
    Outcome.FAIL: "bold red",
    Outcome.SKIPPED: "dim",
}


def print_round(report: Report) -> None:
    out = console()
    rows = [
        (each.test, each.subject, plain(each.outcome, _STYLES[each.outcome]), _details(each))
        for each in report.results
    ]
    out.print(table(("Test", "Subject", "Result", "Details"), rows))
    outcomes = [result.outcome for result in report.results]
    counts = [f"{outcomes.count(outcome)} {outcome}" for outcome in Outcome if outcome in outcomes]
    out.print(f"\n{', '.join(counts)} in {report.duration_seconds:.1f} s")
    print_findings(out, report.findings)


def _details(result: Result) -> str:
    if result.outcome in (Outcome.SLOW, Outcome.FAIL):
        return result.figures or result.reason  # its finding tells the rest
    return "; ".join(filter(None, (result.figures, result.reason, *grown_counters(result))))
