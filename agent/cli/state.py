"""Finding the daemon's state folder from a client's flags."""

from pathlib import Path

from agent.config.file import config_file_in_use, read_toml
from agent.daemon.paths import client_state_dir
from collectors.errors import InputError


def state_folder_of(state_dir: Path | None, config_file: Path | None = None) -> Path:
    """Only `state_dir` is read of the config: a mistake elsewhere must not hide the daemon."""
    path = config_file_in_use(config_file)
    if state_dir is not None or path is None:
        return client_state_dir(state_dir)
    try:
        configured = read_toml(path).get("state_dir")
    except InputError:
        if config_file is None:
            return client_state_dir(None)
        raise
    return client_state_dir(configured if isinstance(configured, str) else None)
