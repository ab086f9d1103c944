"""A support bundle as a command gets it: from the daemon, or else by sampling."""

import os
from pathlib import Path
from typing import Any

from agent.config.schema import Config
from agent.daemon.client import NoDaemonError, ask
from agent.daemon.oneshot import OneShot, stored_state
from agent.daemon.paths import client_state_dir
from agent.export.bundle import support_bundle
from agent.runbook.saving import indented_json, writing
from collectors.errors import InputError

_TIMEOUT_SECONDS = 30.0


def gather_bundle(config: Config) -> dict[str, Any]:
    folder = client_state_dir(config.state_dir)
    try:
        return {**ask(folder, "bundle", timeout=_TIMEOUT_SECONDS), "source": "daemon"}
    except NoDaemonError:
        with OneShot(config, stored_state(config, folder)) as look:
            return {**support_bundle(look.sample()), "source": "sample"}


def write_bundle(path: Path, bundle: dict[str, Any]) -> None:
    """Write a new file that only its owner can read, or leave none."""
    content = indented_json(bundle)
    with writing(path):
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            raise InputError(f"{path} already exists; name another file") from None
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
        except OSError:
            path.unlink(missing_ok=True)
            raise
