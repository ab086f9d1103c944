"""Printing a measurement for a person."""

from collections.abc import Sequence

from rich.console import Console

from agent.cli.report_print import LEVEL_STYLES, print_remarks
from agent.cli.terminal import console, indented, plain
from agent.runbook.measure.deltas import CounterDelta
from agent.runbook.measure.summary import RunSummary, Summary
from agent.runbook.report.layout import sections_of
from agent.runbook.report.remarks import Level
from collectors.counters import CounterClass

_MOST_COUNTERS = 12


def print_summary(summary: Summary) -> None:
    out = console()
    for run in summary.runs:
        out.print()
        _print_run(out, run)
    out.print()
    for collector, why in summary.unread.items():
        out.print(plain(f"Not read: {collector} ({why})"))
    out.print(
        plain(summary.status.upper(), LEVEL_STYLES[summary.status]),
        plain(f"{len(summary.runs)} of {summary.runs_planned} runs are kept in {summary.folder}"),
    )


def _print_run(out: Console, run: RunSummary) -> None:
    out.print(plain(f"Run {run.number}: exit status {run.exit_status}, {run.seconds} s", "bold"))
    for section in sections_of(run.report) if run.report else ():
        if section.title:
            out.print(indented(plain(section.title)))
        print_remarks(out, (remark for remark in section.remarks if remark.level is not Level.OK))
    print_remarks(out, run.remarks)
    _print_other_counters(out, run.deltas.moved if run.deltas else ())


def _print_other_counters(out: Console, moved: Sequence[CounterDelta]) -> None:
    carriers = (counter.subject for counter in moved if counter.kind == CounterClass.TRAFFIC)
    if names := ", ".join(dict.fromkeys(carriers)):
        out.print(indented(plain(f"Traffic counters rose on {names}.")))
    others = [c for c in moved if not c.error and c.kind != CounterClass.TRAFFIC]
    for counter in others[:_MOST_COUNTERS]:
        out.print(indented(plain(f"Also moved ({counter.kind}): {counter}")))
    if len(others) > _MOST_COUNTERS:
        out.print(indented(plain(f"... and {len(others) - _MOST_COUNTERS} more; see --json")))
