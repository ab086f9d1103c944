"""Growth of AER counters."""

from collections.abc import Iterator

from agent.checks.catalogue.pcie import (
    CORRECTABLE_PER_MINUTE,
    FATAL_PER_MINUTE,
    NONFATAL_PER_MINUTE,
    PCIE_ERRORS_GROWING,
)
from agent.checks.finding import Observation, Severity
from agent.checks.pcie.naming import cards_behind, job_devices, label, path_evidence
from agent.checks.view import NodeView
from collectors.counters import CounterKey
from collectors.pcie.aer import CORRECTABLE, FATAL, NONFATAL
from collectors.pcie.records import PciDevice, Role
from collectors.text import counted

_THRESHOLDS = {
    CORRECTABLE: CORRECTABLE_PER_MINUTE,
    NONFATAL: NONFATAL_PER_MINUTE,
    FATAL: FATAL_PER_MINUTE,
}
_WORDS = {CORRECTABLE: "correctable", NONFATAL: "non-fatal uncorrectable", FATAL: "fatal"}
_DRAIN_NOW = (
    "Drain the node now: a fatal error resets the link under the job. Reseat the card and its "
    "riser or cable, and power-cycle; replace the part if it happens again."
)
_OFF_PATH = (
    "No drain is needed for the fabric's sake: no GPU or RDMA NIC is behind this device. Find "
    "it with `lspci -s ADDRESS`, and reseat or replace it at the next maintenance."
)


def growing_errors(view: NodeView) -> Iterator[Observation]:
    counters = view.counters_of("pcie")
    for key, latest in counters.latest.items():
        device = view.pcie.devices.get(key.device) if view.pcie else None
        if device is None or not latest:
            continue
        # Scaling to a minute must not round a rare event away, nor a count just at the limit.
        count = round(counters.growth.get(key, 0))
        if key.name != CORRECTABLE:
            count = max(count, latest)
        if count and count >= view.limit(_THRESHOLDS[key.name]):
            yield _observation(device, key, count, view)


def _observation(device: PciDevice, key: CounterKey, count: int, view: NodeView) -> Observation:
    counters = view.counters_of("pcie")
    evidence = [
        f"aer_dev_{key.name} grew by {counters.latest[key]} in {counters.latest_seconds:.3g} s, "
        f"and by {counters.totals[key]} since the agent first saw it"
    ]
    if names := device.error_names.get(key.name):
        evidence.append(f"{_WORDS[key.name]} errors seen since boot: {', '.join(names)}")
    severity, action = None, None
    if device.role is Role.OTHER:
        action = _OFF_PATH.replace("ADDRESS", device.address)
    elif key.name == FATAL:
        severity, action = Severity.CRITICAL, _DRAIN_NOW
    errors = counted(count, f"{_WORDS[key.name]} PCIe error")
    return PCIE_ERRORS_GROWING.observe(
        subject=device.address,
        summary=f"{label(device, view)} reported {errors}"
        + (" in a minute" if key.name == CORRECTABLE else ""),
        evidence=evidence + path_evidence(device, view),
        severity=severity,
        action=action,
        cause=key.name,
        happened=counters.last_grew.get(key, view.now),
        devices=job_devices(cards_behind(device, view), view),
    )
