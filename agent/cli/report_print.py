"""Printing a report for a person."""

from collections.abc import Iterable

from rich.console import Console, RenderableType

from agent.cli.terminal import console, indented, plain, table
from agent.runbook.report.files import Report
from agent.runbook.report.layout import Section, Table
from agent.runbook.report.remarks import Level, Remark

LEVEL_STYLES = {
    Level.OK: "bold green",
    Level.WARNING: "bold yellow",
    Level.FAILED: "bold red",
    Level.UNKNOWN: "bold magenta",
}
_BAR_CELLS = (8, 40)  # the least and the most, as the terminal's width allows
_TABLE_CELLS = 72


def print_report(report: Report, sections: Iterable[Section]) -> None:
    out = console()
    for section in sections:
        if section.title:
            out.print(plain(section.title, "bold"))
        for each in section.tables:
            out.print(_drawn(each, out), "")
        print_remarks(out, section.remarks)
        if section.remarks:
            out.print()
    out.print(plain(report.status.upper(), LEVEL_STYLES[report.status]))


def print_remarks(out: Console, remarks: Iterable[Remark]) -> None:
    for remark in remarks:
        line = plain(remark.text)
        if remark.level is not Level.OK:
            line = plain("") + plain(f"{remark.level.upper()} ", LEVEL_STYLES[remark.level]) + line
        out.print(indented(line))


def _drawn(layout: Table, out: Console) -> RenderableType:
    longest = max((value or 0 for value in layout.bars), default=0)
    if not longest:
        return table(layout.headers, layout.rows)
    cells = min(max(out.width - _TABLE_CELLS, _BAR_CELLS[0]), _BAR_CELLS[1])
    block = "█" if out.encoding.startswith("utf") else "#"
    bars = (plain(block * round(cells * (value or 0) / longest), "cyan") for value in layout.bars)
    drawn = table((*layout.headers, ""), ((*r, b) for r, b in zip(layout.rows, bars, strict=True)))
    for column in drawn.columns[:-1]:
        column.justify = "right"
    drawn.columns[-1].no_wrap = True
    return drawn
