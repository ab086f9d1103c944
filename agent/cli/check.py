"""`fabricwatch check`. Against a daemon it imports next to nothing, since a prolog waits for it."""

import json
from pathlib import Path
from typing import Any

import click

from agent.cli.options import (
    FiniteRange,
    collectors_option,
    config_option,
    json_option,
    root_option,
    state_dir_option,
)
from agent.cli.output import EXIT_BY_STATUS, EXIT_CRITICAL, EXIT_OK, flush_or_discard
from agent.cli.state import state_folder_of
from agent.daemon.client import DaemonSilentError, NoDaemonError, ask
from agent.daemon.paths import SYSTEM_STATE_DIR, daemon_state_dir, has_daemon
from collectors.errors import InputError
from collectors.text import printable

_DAEMON_SECONDS = 3.0
_SAMPLE_SECONDS = 15.0
# node-problem-detector's plugins exit 0 for no problem, 1 for a problem and 2 for unknown.
_PROBLEM_DETECTOR_EXITS = {"ok": 0, "warning": 0, "critical": 1, "unknown": 2}
_PROBLEM_DETECTOR_CHARACTERS = 80

Health = dict[str, Any]


@click.command()
@state_dir_option
@root_option
@collectors_option
@config_option
@click.option(
    "--fail-on",
    type=click.Choice(["warning", "critical"]),
    default="warning",
    help="With `critical`, every other outcome exits 0, even an error.",
)
@click.option(
    "--timeout",
    type=FiniteRange(0.01, 3600),
    metavar="SECONDS",
    help=f"Default: {_DAEMON_SECONDS:g} for a daemon's answer, {_SAMPLE_SECONDS:g} for a sample.",
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "line", "npd"]),
    default="text",
    help="line: the worst finding, as a drain reason. npd: a node-problem-detector plugin.",
)
@json_option
def check(
    state_dir: Path | None,
    root: Path | None,
    collectors: str | None,
    config_file: Path | None,
    fail_on: str,
    timeout: float | None,
    form: str,
    as_json: bool,
) -> int:
    """Give the node's health as an exit status: from the daemon, or else by sampling."""
    # Slurm and node-problem-detector act on the exit status, so no error here may decide it.
    tolerant = fail_on == "critical" or form == "npd"
    try:
        folder = state_folder_of(state_dir, config_file)
        try:
            health = _ask(folder, timeout or _DAEMON_SECONDS, this_node=not (state_dir or root))
        except DaemonSilentError as error:
            health = _unknown("daemon", str(error))
        except NoDaemonError:
            health = _sample(config_file, root, collectors, folder, timeout or _SAMPLE_SECONDS)
    except Exception as error:
        if not tolerant:
            raise
        health = _unknown("sample", str(error) if isinstance(error, InputError) else repr(error))
    try:
        print(json.dumps(health, indent=2) if as_json else _describe(health, form), flush=True)
    except OSError:
        if not tolerant:
            raise
        flush_or_discard()
    if form == "npd":
        return _PROBLEM_DETECTOR_EXITS[health["status"]]
    status = EXIT_BY_STATUS[health["status"]]
    return EXIT_OK if fail_on == "critical" and status != EXIT_CRITICAL else status


def _ask(folder: Path, seconds: float, *, this_node: bool) -> Health:
    try:
        health: Health = ask(folder, "health", timeout=seconds)
    except NoDaemonError:
        # One sample lacks the service's baseline, and would call a node with a lost port ok.
        if not (this_node and folder == daemon_state_dir(None) and has_daemon(SYSTEM_STATE_DIR)):
            raise
        health = ask(SYSTEM_STATE_DIR, "health", timeout=seconds)
    return health | {"source": "daemon"}


def _sample(
    config_file: Path | None,
    root: Path | None,
    collectors: str | None,
    folder: Path,
    seconds: float,
) -> Health:
    from agent.config.load import load_config
    from agent.daemon.oneshot import OneShot, stored_state
    from agent.export.health import health_document

    config = load_config(config_file, root=root, collectors=collectors)
    with OneShot(config, stored_state(config, folder)) as node:
        return health_document(node.sample(seconds)) | {"source": "sample"}


def _unknown(source: str, error: str) -> Health:
    return {"status": "unknown", "findings": [], "collectors": {}, "source": source, "error": error}


def _describe(health: Health, form: str) -> str:
    if form == "text":
        return "\n".join(map(printable, _text_lines(health)))
    return printable(_reason(health), _PROBLEM_DETECTOR_CHARACTERS if form == "npd" else None)


def _reason(health: Health) -> str:
    for finding in health["findings"]:
        if finding["scope"] != "job" and finding["severity"] == health["status"]:
            return f"{finding['code']} {finding['subject']}: {finding['summary']}"
    return str(health.get("error") or health["status"])


def _text_lines(health: Health) -> list[str]:
    origin = "the daemon" if health["source"] == "daemon" else "one sample, with no daemon"
    lines = [f"{health['status'].upper()} ({health.get('error') or 'from ' + origin})"]
    for finding in health["findings"]:
        lines += [
            f"{finding['severity']} {finding['code']} {finding['subject']}: {finding['summary']}",
            *(f"  - {line}" for line in finding["evidence"]),
            f"  Next: {finding['action']}",
        ]
    return lines + [
        f"{name}: {collector['state']} {collector['detail']}".strip()
        for name, collector in health["collectors"].items()
        if collector["state"] not in ("ok", "disabled", "absent")
    ]
