"""Printing the gate's result for a person."""

from collections.abc import Sequence

from rich.console import Console

from agent.cli.report_print import LEVEL_STYLES
from agent.cli.terminal import console, indented, plain
from agent.runbook.gate.page import not_checked_rows
from agent.runbook.gate.result import GateResult, Outcome

_STYLES = dict(zip(Outcome, LEVEL_STYLES.values(), strict=True))


def print_gate(result: GateResult) -> None:
    out = console()
    out.print(
        plain(result.outcome.upper(), _STYLES[result.outcome]),
        plain(f"{result.current} against {result.baseline}"),
    )
    for reason in result.reasons:
        label = plain(f"{reason.outcome:<6}", _STYLES[reason.outcome])
        out.print(indented(plain(" ").join((label, plain(reason.summary)))))
        for line in reason.evidence:
            out.print(indented(plain(f"- {line}"), 9))
    _print_list(out, "What changed: suspect these first", list(map(str, result.profile_changes)))
    _print_list(out, "Symptoms", [f"{s.observed}. Suspect: {s.suspects}" for s in result.symptoms])
    _print_list(
        out, "Not checked", [f"{checks}: {why}" for checks, why in not_checked_rows(result)]
    )


def _print_list(out: Console, title: str, lines: Sequence[str]) -> None:
    if lines:
        out.print()
        out.print(plain(title, "bold"))
    for line in lines:
        out.print(indented(plain(line)))
