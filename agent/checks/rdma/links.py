"""Ports that are gone, down, slow or flapping."""

from collections.abc import Iterator

from agent.checks.baseline import AcceptedPort
from agent.checks.catalogue import rdma as catalogue
from agent.checks.catalogue.agent import COLLECTOR_FAILING
from agent.checks.counters import WINDOW_SECONDS
from agent.checks.finding import CannotTell, Observation, Severity, Verdict, rfc3339
from agent.checks.rdma.ports import (
    all_but_a_few,
    interface_place,
    like_siblings,
    port_place,
    unreadable_ports,
)
from agent.checks.view import CollectorState, NodeView
from collectors.counter_table import Role
from collectors.ethtool.classes import describe
from collectors.rdma.records import LinkDrop, PortState, RdmaPort, RdmaSample

_BLOCKED_SECONDS = 10.0
_NO_SUBNET_MANAGER = (
    "Drain now. The link is up, but no subnet manager has configured it: check the subnet manager."
)


def lost_ports(view: NodeView) -> Iterator[Verdict]:
    """Only a port that is known to have been up can be lost."""
    collector = view.collectors.get("rdma")
    if view.rdma is None and (collector is None or collector.state is not CollectorState.ABSENT):
        yield CannotTell()
        return
    sample = view.rdma or RdmaSample()
    yield from unreadable_ports(view)
    ports = {port.name: port for port in sample.ports}
    present = {*(device.name for device in sample.devices), *sample.blocked, *sample.management}
    for name, accepted in view.baseline.ports.items():
        port = ports.get(name)
        if accepted.device not in present:
            if not view.config.ignores(name, accepted.device, accepted.address):
                yield _missing(view, accepted)
        elif port is not None and port.state is not None and not port.active:
            coming_up = _just_booted(view) and name not in sample.seen_active
            yield _down(view, port, accepted, coming_up=coming_up)


def slow_links(view: NodeView) -> Iterator[Verdict]:
    yield from unreadable_ports(view)
    usual: dict[str, float] = {}
    for group in like_siblings(view.rdma, same_rate=False):
        if rate := all_but_a_few(port.rate_gbps for port in group):
            usual |= {port.name: rate for port in group if port.rate_gbps != rate}
    for port in view.rdma.ports if view.rdma else ():
        if port.active and port.rate_gbps is not None:
            reason = _slower_than(port, view.baseline.ports.get(port.name), usual.get(port.name))
            if reason:
                yield catalogue.RDMA_LINK_DOWNSHIFT.observe(
                    subject=port.name,
                    summary=f"{port.name} runs at {_rate(port.rate_gbps, port.width)}; {reason}",
                    evidence=[
                        f"rate is {_rate(port.rate_gbps, port.width)}",
                        reason,
                        port_place(view, port.name).description,
                    ],
                    devices=[port.device],
                )


def flapping_links(view: NodeView) -> Iterator[Observation]:
    by_port: dict[str, list[LinkDrop]] = {}
    for drop in view.rdma.drops if view.rdma else ():
        by_port.setdefault(drop.port, []).append(drop)
    for port, drops in by_port.items():
        unseen = not all(drop.seen_down for drop in drops)
        if unseen or len(drops) >= view.limit(catalogue.DROPS):
            place = port_place(view, port)
            how = f"{len(drops)} times in 15 minutes" if len(drops) > 1 else "between two samples"
            yield catalogue.RDMA_LINK_FLAPPING.observe(
                subject=port,
                summary=f"The link of {port} dropped {how}",
                evidence=[
                    *(
                        f"dropped at {rfc3339(drop.time)}, by {drop.evidence}"
                        for drop in drops[-8:]
                    ),
                    place.description,
                ],
                happened=drops[-1].time,
                devices=place.devices,
            )


def interface_drops(view: NodeView) -> Iterator[Observation]:
    """The PHY counts drops too brief for the driver to announce."""
    counters = view.counters_of("ethtool")
    for key, count in counters.latest.items():
        # The first sample after a restart has no samples of the port to be compared with.
        if describe(key.name).role is not Role.LINK_DROP or not counters.latest_seconds:
            continue
        place = interface_place(view, key.device)
        start = view.now - counters.latest_seconds - WINDOW_SECONDS
        drops = view.rdma.drops if view.rdma else ()
        known = sum(drop.port == place.subject and drop.time >= start for drop in drops)
        interfaces = view.ethtool.interfaces if view.ethtool else ()
        still_down = any(each.name == key.device and not each.up for each in interfaces)
        if count > max(known, still_down):
            yield catalogue.RDMA_LINK_FLAPPING.observe(
                subject=place.subject,
                summary=f"The link of {place.subject} dropped between two samples",
                evidence=[f"{key.name} of {key.device} grew by {count}", place.description],
                cause=key.device,
                happened=counters.last_grew[key],
                devices=place.devices,
            )


def blocked_devices(view: NodeView) -> Iterator[Observation]:
    """With every device blocked the collector has no sample, and the status is unknown."""
    for name in view.rdma.blocked if view.rdma and view.rdma.devices else ():
        yield COLLECTOR_FAILING.observe(
            subject=name,
            summary=f"A read of {name} has not returned, so it is not being watched",
            evidence=[
                "the other RDMA devices are still read",
                "hung firmware blocks reads for 60 s",
            ],
            action=(
                "Read the kernel log for this adapter's firmware errors. If it lasts, drain after"
                " the job and reset the adapter."
            ),
            sustain_seconds=_BLOCKED_SECONDS,
            devices=[name],
        )


def _just_booted(view: NodeView) -> bool:
    uptime = view.uptime_seconds
    return uptime is not None and uptime < view.limit(catalogue.BOOT_GRACE)


def _missing(view: NodeView, accepted: AcceptedPort) -> Observation:
    seen = view.rdma is not None and accepted.name in view.rdma.seen_active
    coming_up = _just_booted(view) and not seen
    facts = {"GUID": accepted.guid, "PCI": accepted.address}
    known = "".join(f", {label} {value}" for label, value in facts.items() if value)
    how = "has not appeared yet since the boot" if coming_up else "has gone"
    return catalogue.RDMA_DEVICE_MISSING.observe(
        subject=accepted.device,
        summary=f"The adapter {accepted.device} {how}",
        evidence=["it is not in /sys/class/infiniband", f"it had port {accepted.name}{known}"],
        severity=Severity.INFO if coming_up else None,
        devices=[accepted.device],
    )


def _down(
    view: NodeView, port: RdmaPort, accepted: AcceptedPort, *, coming_up: bool
) -> Observation:
    evidence = [f"state is {port.state_name}", f"physical state is {port.physical_state_name}"]
    if accepted.rate_gbps:
        evidence.append(f"it was active at {_rate(accepted.rate_gbps, accepted.width)}")
    how = "has not come up yet since the boot" if coming_up else f"is {port.state_name}"
    unconfigured = port.state in (PortState.INIT, PortState.ARMED)
    return catalogue.RDMA_PORT_DOWN.observe(
        subject=port.name,
        summary=f"Port {port.name} {how}",
        evidence=[*evidence, port_place(view, port.name).description],
        severity=Severity.INFO if coming_up else None,
        action=_NO_SUBNET_MANAGER if unconfigured else None,
        devices=[port.device],
    )


def _slower_than(port: RdmaPort, accepted: AcceptedPort | None, siblings: float | None) -> str:
    rate = port.rate_gbps or 0.0
    if accepted is not None and accepted.rate_gbps is not None:
        if rate < accepted.rate_gbps:
            return f"its accepted rate is {_rate(accepted.rate_gbps, accepted.width)}"
        if accepted.confirmed:
            return ""
    if siblings is not None and rate < siblings:
        return f"ports of the same model run at {_rate(siblings, None)}"
    return ""


def _rate(gbps: float, width: int | None) -> str:
    return f"{gbps:g} Gb/s ({width}X)" if width else f"{gbps:g} Gb/s"
