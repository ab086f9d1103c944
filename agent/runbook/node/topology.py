"""This node's topology, for a command: sysfs as it is now, and NVLinks from whoever has NVML."""

from agent.config.schema import Config
from agent.runbook.node.gpus import sample_gpus
from collectors.topology.model import Parsed
from collectors.topology.node import read_topology

_NO_NVML_NOTE = "NVLinks are unknown: NVML is absent, paused, or does not report them."


def read_this_node(config: Config) -> Parsed:
    topology = read_topology(config.root_path, sample_gpus(config), config.ignores)
    unknown = any(gpu.nvlinks is None for gpu in topology.gpus)
    return Parsed((topology,), (_NO_NVML_NOTE,) if unknown else ())
