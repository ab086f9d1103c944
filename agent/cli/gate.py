"""`fabricwatch gate`."""

from pathlib import Path

import click

from agent.cli.options import PATH, POSITIVE, config_option, html_option, json_option
from agent.cli.output import EXIT_UNKNOWN, print_json, print_why_unknown


@click.command()
@click.argument("baseline", type=PATH)
@click.argument("current", type=PATH)
@click.option("--warn-percent", type=POSITIVE, metavar="N", help="Loss of bandwidth that warns.")
@click.option(
    "--block-percent", type=POSITIVE, metavar="N", help="Loss that blocks, if repeats confirm it."
)
@click.option(
    "--confirming-runs", type=click.IntRange(min=1), metavar="N", help="Runs that must show it."
)
@click.option(
    "--large-bytes", type=click.IntRange(min=1), metavar="N", help="Where the large sizes start."
)
@click.option("--p99-percent", type=POSITIVE, metavar="N", help="Limit on the rise of p99.")
@click.option(
    "--ignore-competing", is_flag=True, help="Grade runs that had other work beside them."
)
@html_option
@config_option
@json_option
def gate(
    baseline: Path,
    current: Path,
    ignore_competing: bool,
    html_file: Path | None,
    config_file: Path | None,
    as_json: bool,
    **limits: float | None,
) -> int:
    """Compare a result with its baseline: pass, warn or block.

    Each side is a `measure` folder, a tool's output file, or a folder of repeats. The limits
    default to the config's [gate] section, which has more: warn at 5%, block at 10% in 2 runs.

    Exit status: 0 pass, 1 warn, 2 block, 3 another experiment or nothing to grade.
    """
    import msgspec

    from agent.cli.gate_print import print_gate
    from agent.config.load import load_config
    from agent.runbook.gate.judge import judge
    from agent.runbook.gate.loading import load_side, without_competing
    from agent.runbook.gate.page import write_gate_page

    given = {name: value for name, value in limits.items() if value is not None}
    policy = msgspec.structs.replace(load_config(config_file).gate, **given)
    old, new = load_side(baseline), load_side(current)
    if ignore_competing:
        old, new = without_competing(old), without_competing(new)
    result = judge(old, new, policy)
    if as_json:
        print_json(result)
    else:
        print_gate(result)
    if html_file:
        write_gate_page(html_file, result)
    if result.outcome.exit_status == EXIT_UNKNOWN:
        print_why_unknown(result.reasons[0].summary)
    return result.outcome.exit_status
