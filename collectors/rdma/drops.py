"""Counts each link drop once, though up to three witnesses report it at different times."""

from collections import deque
from collections.abc import Iterable, Mapping

import msgspec

from collectors.rdma.records import LinkDrop, RdmaPort

KEPT_SECONDS = 900.0
_KEPT_DROPS = 32  # for each port
_LATE_WITNESS_SECONDS = 2.0

_SAMPLE = "the port's state"
_COUNTER = "link_downed"
_NETLINK = "a netlink event"


class _Drop(msgspec.Struct):
    steady: float  # its age is measured from this, which a step of the clock does not move
    wall: float
    witnesses: list[str]
    open: bool = True  # a further witness may still mean this drop


class _PortDrops:
    def __init__(self) -> None:
        self.drops: deque[_Drop] = deque(maxlen=_KEPT_DROPS)
        self.active: bool | None = None
        self.counter: int | None = None

    def update(
        self, port: RdmaPort, counter: int | None, events: int, now: float, wall: float
    ) -> None:
        if port.state is not None and self.active and not port.active:
            self._witness(_SAMPLE, 1, now, wall)
        if counter is not None and self.counter is not None and self.active is not None:
            self._witness(_COUNTER, counter - self.counter, now, wall)
        if self.active is not None:
            self._witness(_NETLINK, events, now, wall)
        self.counter = self.counter if counter is None else counter
        if port.state is not None and (port.active or self.active is not None):
            self.active = port.active
        while self.drops and now - self.drops[0].steady > KEPT_SECONDS:
            self.drops.popleft()
        for drop in self.drops if port.active else ():
            drop.open = drop.open and now - drop.steady < _LATE_WITNESS_SECONDS

    def _witness(self, witness: str, count: int, now: float, wall: float) -> None:
        for _ in range(min(count, _KEPT_DROPS)):
            known = (drop for drop in self.drops if drop.open and witness not in drop.witnesses)
            if drop := next(known, None):
                drop.witnesses.append(witness)
            else:
                self.drops.append(_Drop(now, wall, [witness]))


class DropLog:
    """Only a port that has been seen active can drop."""

    def __init__(self) -> None:
        self._ports: dict[str, _PortDrops] = {}

    def update(
        self,
        ports: Iterable[RdmaPort],
        link_downed: Mapping[str, int],
        netlink_drops: Mapping[str, int],
        now: float,
        wall: float,
    ) -> tuple[LinkDrop, ...]:
        """Take counter values by port and events by interface; return recent drops in order."""
        present = {}
        for port in ports:
            name = port.name
            log = present[name] = self._ports.get(name) or _PortDrops()
            events = netlink_drops.get(port.netdev or "", 0)
            log.update(port, link_downed.get(name), events, now, wall)
        self._ports = present
        return tuple(
            LinkDrop(name, drop.wall, _SAMPLE in drop.witnesses, " and ".join(drop.witnesses))
            for name, log in present.items()
            for drop in log.drops
        )
