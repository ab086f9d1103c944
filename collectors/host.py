"""Which machine this is, and which boot."""

import re
import socket
from pathlib import Path

import msgspec

from collectors.sysfs import read_text

_HYPERVISOR_VENDORS = ("QEMU", "KVM", "Xen", "VMware", "Bochs", "Parallels", "innotek")
_UPTIME = re.compile(r"[0-9]{1,10}(?:\.[0-9]+)?(?!\S)")


class Host(msgspec.Struct, frozen=True, kw_only=True):
    name: str = ""
    boot_id: str = ""
    machine_id: str = ""  # /etc/machine-id, which a disk image may clone
    hardware_id: str = ""  # the firmware's UUID, which only root can read
    virtual: bool = False


def read_host(root: Path) -> Host:
    return Host(
        name=read_text(root / "proc/sys/kernel/hostname") or socket.gethostname(),
        boot_id=read_text(root / "proc/sys/kernel/random/boot_id") or "",
        machine_id=read_text(root / "etc/machine-id") or "",
        hardware_id=read_text(root / "sys/class/dmi/id/product_uuid") or "",
        virtual=_is_virtual(root),
    )


def read_uptime(root: Path) -> float | None:
    seconds = _UPTIME.match(read_text(root / "proc/uptime") or "")
    return float(seconds[0]) if seconds else None


def _is_virtual(root: Path) -> bool:
    vendor = read_text(root / "sys/class/dmi/id/sys_vendor") or ""
    product = read_text(root / "sys/class/dmi/id/product_name") or ""
    return (
        "hypervisor" in (read_text(root / "proc/cpuinfo") or "").split()
        or read_text(root / "sys/hypervisor/type") is not None
        or vendor.startswith(_HYPERVISOR_VENDORS)
        or product in ("Virtual Machine", "Google Compute Engine")
        or (vendor == "Amazon EC2" and ".metal" not in product)
    )
