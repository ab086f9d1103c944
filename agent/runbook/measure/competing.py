"""Signs of other work on the node, seen while the test itself is not running."""

import re
from collections.abc import Iterator, Mapping

from agent.checks.view import NodeView
from agent.selftest.traffic import busy_port
from collectors.sysfs import read_text

# 1 Gbit/s. Management and storage chatter stays far below it.
_BUSY_BYTES_PER_SECOND = 125e6
# These hold a GPU while doing nothing, as does a perftest server that waits for the test.
_RESIDENT = re.compile(r"Xorg|nv-hostengine|nvidia-cuda-mps.*|nvidia-persist.*|ib_\w+_(?:bw|lat)")


def gpu_process_names(view: NodeView) -> dict[int, str]:
    pids = {process.pid for gpu in (view.gpu.gpus if view.gpu else ()) for process in gpu.processes}
    return {pid: read_text(view.config.root_path / f"proc/{pid}/comm") or "" for pid in pids}


def competing_work(view: NodeView, process_names: Mapping[int, str]) -> Iterator[str]:
    """Judge a sample that follows another, with nothing of ours running between them."""
    for gpu in view.gpu.gpus if view.gpu else ():
        for process in gpu.processes:
            name = process_names.get(process.pid, "")
            if not _RESIDENT.fullmatch(name):
                yield f"process {process.pid}{name and f' ({name})'} uses GPU {gpu.index}"
    rdma = view.counters_of("rdma")
    if busy := busy_port(view.rdma, rdma.latest, _BUSY_BYTES_PER_SECOND * rdma.latest_seconds):
        yield f"{busy} while the test is not running"
