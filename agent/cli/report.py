"""`fabricwatch report`."""

from pathlib import Path

import click

from agent.cli.options import PATH, POSITIVE, html_option, json_option
from agent.cli.output import EXIT_UNKNOWN, print_json, print_why_unknown


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=PATH)
@click.option(
    "--link-gbps",
    type=POSITIVE,
    metavar="RATE",
    help="What the links that the test used can carry, in Gbit/s, to give their utilisation.",
)
@html_option
@json_option
def report(
    files: tuple[Path, ...], link_gbps: float | None, html_file: Path | None, as_json: bool
) -> int:
    """Read the output of nccl-tests, perftest or `dcgmi diag -j`, or a profiler trace.

    Give the traces of several ranks, or their folder, to find the rank that arrives late.

    Exit status: 0 ok, 1 a warning or a skip, 2 wrong values or a failed test, 3 a cut or
    unreadable file.
    """
    from agent.cli.report_print import print_report
    from agent.runbook.chart import chart
    from agent.runbook.html import write_page
    from agent.runbook.report.files import report_paths
    from agent.runbook.report.layout import sections_of

    result = report_paths(files, link_gbps)
    sections = list(sections_of(result))
    name = ", ".join(map(str, files))
    if as_json:
        print_json(result)
    else:
        print_report(result, sections)
    if html_file:
        write_page(
            html_file,
            "report.html",
            name=name,
            status=result.status,
            sections=sections,
            chart=chart,
        )
    if result.status.exit_status == EXIT_UNKNOWN:
        remarks = (remark for section in sections for remark in section.remarks)
        print_why_unknown(f"{name}: {next(r.text for r in remarks if r.level is result.status)}")
    return result.status.exit_status
