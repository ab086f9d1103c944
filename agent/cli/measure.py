"""`fabricwatch measure`."""

import contextlib
import os
import sys
from pathlib import Path

import click

from agent.cli.options import (
    PATH,
    POSITIVE,
    collectors_option,
    config_option,
    json_option,
    root_option,
)
from agent.cli.output import print_json


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--out", "folder", type=PATH, required=True, metavar="DIR", help="A new or empty folder."
)
@click.option(
    "--repeat",
    type=click.IntRange(1, 1000),
    default=1,
    metavar="N",
    help="How often to run it. The gate blocks only on a loss that repeats confirm.",
)
@click.option("--timeout", type=POSITIVE, metavar="SECONDS", help="Stop a run that takes longer.")
@click.option(
    "--nccl-logs/--no-nccl-logs",
    default=True,
    help="Set NCCL_DEBUG=INFO for the command, and keep the logs. Default: on.",
)
@root_option
@collectors_option
@config_option
@json_option
@click.argument("command", metavar="-- CMD...", nargs=-1, required=True, type=click.UNPROCESSED)
def measure(
    folder: Path,
    repeat: int,
    timeout: float | None,
    nccl_logs: bool,
    root: Path | None,
    collectors: str | None,
    config_file: Path | None,
    as_json: bool,
    command: tuple[str, ...],
) -> int:
    """Run a test, and keep its output, the node's profile, NCCL's choices and counter deltas.

    Ctrl-C keeps what was measured. Compare two such folders with `gate`.

    Exit status: 0 ok, 1 an error counter moved or other work was seen, 2 the test failed,
    3 interrupted or cut.
    """
    from agent.cli.measure_print import print_summary
    from agent.config.load import load_config
    from agent.runbook.measure import session
    from agent.runbook.measure.summary import summarize

    config = load_config(config_file, root=root, collectors=collectors)
    plan = session.Plan(
        command=command, folder=folder, repeat=repeat, timeout=timeout, nccl_logs=nccl_logs
    )
    shown_on = (sys.stderr if as_json else sys.stdout).fileno()
    measurement = session.measure(
        plan,
        config,
        echo=lambda printed: _show(shown_on, printed),
        announce=lambda step: _show(sys.stderr.fileno(), f"fabricwatch: {step}\n".encode()),
    )
    summary = summarize(folder, measurement, repeat)
    if as_json:
        print_json(summary)
    else:
        print_summary(summary)
    return summary.status.exit_status


def _show(descriptor: int, text: bytes) -> None:
    # A terminal or a pipe that has gone away must not end the measurement.
    with contextlib.suppress(OSError):
        while text:
            text = text[os.write(descriptor, text) :]
