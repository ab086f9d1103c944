"""NVML, as a round needs it: who is on each GPU now, and its error counters."""

import contextlib
from collections.abc import Sequence

import pynvml

from collectors.gpu.child import nvlink, values
from collectors.gpu.child.calls import Calls, GpuLostError
from collectors.gpu.records import Gpu

_LISTS = ("ComputeRunningProcesses_v3", "ComputeRunningProcesses_v2")


class BlindError(Exception):
    """There is no telling whether a job is on a GPU."""


class Nvml:
    """Never shut down: the watch may be in a call until the round's process ends and frees it."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self._gpus = gpus
        try:
            if gpus:
                pynvml.nvmlInit()
            self._calls = {
                gpu.uuid: Calls(pynvml.nvmlDeviceGetHandleByIndex(gpu.index)) for gpu in gpus
            }
        except pynvml.NVMLError as error:
            raise BlindError(f"cannot look for jobs: NVML error {error.value}") from None

    def processes(self, gpu: Gpu) -> list[int] | None:
        """The pids on this GPU, or None if NVML did not say."""
        with contextlib.suppress(GpuLostError):
            listed = self._calls[gpu.uuid].first(*((name,) for name in _LISTS))
            return None if listed is None else [process.pid for process in listed]
        return None

    def error_counters(self, gpu: Gpu) -> dict[str, int]:
        calls = self._calls[gpu.uuid]
        try:
            links = nvlink.read_errors(calls, [link.index for link in gpu.nvlinks])
            counters = values.read_ecc(calls) | values.read_slow_counters(calls, ())
        except GpuLostError:
            return {}
        counters |= {f"nvlink{link}_{name}": value for (link, name), value in links.items()}
        return {
            name: value
            for name, value in counters.items()
            # A link goes through recovery whenever it changes speed, as an idle GPU's does.
            if value is not None and name != "pcie_recovery" and not name.startswith("throttle")
        }
