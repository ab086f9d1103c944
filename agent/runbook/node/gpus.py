"""A sample of this node's GPUs, for a command."""

import msgspec
from msgspec.structs import replace

from agent.config.schema import Config
from agent.daemon.client import DaemonSilentError, NoDaemonError, ask
from agent.daemon.oneshot import OneShot, stored_state
from agent.daemon.paths import client_state_dir
from collectors.gpu.records import GpuSample


def sample_gpus(config: Config) -> GpuSample | None:
    """Ask the daemon first: if it is paused or stuck, the GPUs are not to be opened."""
    if "gpu" not in config.collectors:
        return None
    folder = client_state_dir(config.state_dir)
    try:
        snapshot = ask(folder, "snapshot")
    except DaemonSilentError:
        return None
    except NoDaemonError:
        # A pause outlives the daemon, which a driver upgrade may have stopped.
        with OneShot(replace(config, collectors=("gpu",)), stored_state(config, folder)) as node:
            return node.sample().view.gpu
    gpus = snapshot["view"].get("gpu")
    return None if gpus is None else msgspec.convert(gpus, GpuSample)
