"""`fabricwatch status`."""

import time
from pathlib import Path

import click

from agent.cli.options import json_option, state_dir_option
from agent.cli.output import EXIT_BY_STATUS, print_json
from agent.cli.state import state_folder_of
from agent.cli.times import parse_moment
from agent.daemon.client import ask


@click.command()
@state_dir_option
@click.option(
    "--since",
    metavar="TIME",
    help="Add past findings and profile changes: 2h, tuesday, 2026-03-02T09:00:00Z.",
)
@json_option
def status(state_dir: Path | None, since: str | None, as_json: bool) -> int:
    """Show the running daemon's view: GPUs, rails, jobs and findings."""
    arguments = {"since": None if since is None else parse_moment(since, time.time())}
    document = ask(state_folder_of(state_dir), "status", arguments)
    if as_json:
        print_json(document)
    else:
        from agent.cli.status_print import print_status

        print_status(document)
    return EXIT_BY_STATUS[document["status"]]
