"""Opening a job's files with no more rights than the job has, and only if they are plain files.

A dead mount can still block any of these calls, so the daemon makes them in workers.
"""

import contextlib
import ctypes
import errno
import itertools
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import msgspec

from collectors.jobs.identity import Identity, acting_as, read_identity
from collectors.linux import O_PATH

PROC = Path("/proc")
MAX_SYMLINKS = 40
MAX_PATH_COMPONENTS = 256
MAX_FOLDER_ENTRIES = 1024

# These call their files regular, but a read can block, consume data or reach a device.
_KERNEL_FILE_SYSTEMS = {
    0x9FA0: "proc",
    0x62656572: "sysfs",
    0x64626720: "debugfs",
    0x74726163: "tracefs",
    0x73636673: "securityfs",
    0x27E0EB: "cgroup",
    0x63677270: "cgroup2",
    0xDE5E81E4: "efivarfs",
    0x6E736673: "nsfs",
    0xCAFE4A11: "bpf",
}
_SHARED_FILE_SYSTEMS = {
    0x6969: "nfs",
    0x0BD00BD0: "lustre",
    0x47504653: "gpfs",
    0x19830326: "beegfs",
    0x00C36400: "ceph",
    0xFF534D42: "cifs",
    0xFE534D42: "smb2",
    0xAAD7AAEA: "panfs",
    0x18031977: "wekafs",
    0x65735546: "fuse",
}

_libc = ctypes.CDLL(None, use_errno=True)


class JobFiles(msgspec.Struct, frozen=True):
    """The file system as one process sees it. Paths are the job's own, inside its container."""

    process: Path  # its folder under /proc
    identity: Identity

    @classmethod
    def of(cls, pid: int, proc: Path = PROC) -> "JobFiles":
        """Raises OSError if there is no such process."""
        process = proc / str(pid)
        return cls(process, read_identity(process))

    def open(self, path: str) -> int:
        """Return a descriptor for reading, or raise OSError. A relative path starts at its cwd."""
        with _located(self.process / "root") as root:
            if not path.startswith("/"):
                path = f"{self.inside(str((self.process / 'cwd').readlink()))}/{path}"
            return open_inside(root, path, self.identity)

    def open_held(self, descriptor: int) -> int:
        """Open, for reading, the file behind one of the process's own descriptors."""
        with _located(self.process / "fd" / str(descriptor)) as held, acting_as(self.identity):
            return _open_located(held)

    def read(self, path: str, max_bytes: int) -> bytes:
        """Return a whole file, or raise OSError: EFBIG if it is over `max_bytes`."""
        with os.fdopen(self.open(path), "rb") as file:
            content = file.read(max_bytes + 1) or b""
        if len(content) > max_bytes:
            raise OSError(errno.EFBIG, f"larger than {max_bytes} bytes")
        return content

    def list_folder(self, path: str) -> list[str]:
        """Return the first entries of a folder, given by its absolute path, or raise OSError."""
        with contextlib.ExitStack() as opened:
            root = opened.enter_context(_located(self.process / "root"))
            with acting_as(self.identity):
                entries = os.scandir(f"/proc/self/fd/{_walk(root, path, opened)}")
            with entries:
                return [entry.name for entry in itertools.islice(entries, MAX_FOLDER_ENTRIES)]

    def inside(self, link_target: str) -> str:
        """Turn the target of one of the process's links under /proc into the job's own path."""
        # The kernel spells these from the agent's root, so a chroot shows as a common prefix.
        path, root = Path(link_target), (self.process / "root").readlink()
        return str("/" / path.relative_to(root)) if path.is_relative_to(root) else link_target


def is_shared(file: int | str) -> bool:
    """Tell whether a descriptor or a path is on a file system that other hosts may write to."""
    try:
        if isinstance(file, int):
            return _file_system(file) in _SHARED_FILE_SYSTEMS
        with _located(file) as located:
            return is_shared(located)
    except OSError:
        return False


def open_inside(root: int, path: str, identity: Identity) -> int:
    """Open `path` as `identity` would, if the folder `root` were its whole world."""
    if "\0" in path:
        raise OSError(errno.EINVAL, "the path holds a NUL")
    with acting_as(identity), contextlib.ExitStack() as opened:
        return _open_located(_walk(root, path, opened))


def open_globbed(path: str) -> int:
    """Open a file that the operator's glob matched, in a folder where users may write.

    Whoever owns a symlink on the way chose its target, so the file is read with their rights.
    """
    link_owners: set[tuple[int, int]] = set()
    with _located("/") as root, contextlib.ExitStack() as opened:
        found = _walk(root, str(Path(path).absolute()), opened, link_owners)
        strangers = {owner for owner in link_owners if owner[0] not in (0, os.geteuid())}
        if not strangers:
            return _open_located(found)
        if len({uid for uid, _ in strangers}) > 1:
            raise PermissionError(errno.EACCES, "symlinks of several users lead there")
        return open_inside(root, str(Path(path).absolute()), Identity(*min(strangers)))


@contextlib.contextmanager
def _located(path: Path | str, folder: int | None = None, flags: int = 0) -> Iterator[int]:
    """Point at a file without opening it, which for a device could already do harm."""
    descriptor = os.open(path, O_PATH | flags, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _walk(
    root: int,
    path: str,
    opened: contextlib.ExitStack,
    link_owners: set[tuple[int, int]] | None = None,
) -> int:
    """Resolve a path one name at a time, so that no symlink or `..` leads out of `root`.

    openat2 would do this, but old kernels lack it and systemd's RestrictSUIDSGID= forbids it.
    """
    trail, names, links = [root], path.split("/")[::-1], 0
    for _ in range(MAX_PATH_COMPONENTS):
        if not names:
            return trail[-1]
        name = names.pop()
        if name == "..":
            trail = trail[:-1] or [root]
        elif name not in ("", "."):
            found = opened.enter_context(_located(name, trail[-1], os.O_NOFOLLOW))
            status = os.fstat(found)
            if not stat.S_ISLNK(status.st_mode):
                trail.append(found)
                continue
            if (links := links + 1) > MAX_SYMLINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            if link_owners is not None:
                link_owners.add((status.st_uid, status.st_gid))
            target = os.readlink("", dir_fd=found)
            names += target.split("/")[::-1]
            trail = [root] if target.startswith("/") else trail
    raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))


def _open_located(located: int) -> int:
    if not stat.S_ISREG(os.fstat(located).st_mode) or _file_system(located) in _KERNEL_FILE_SYSTEMS:
        raise OSError(errno.EINVAL, "not a regular file")
    return os.open(f"/proc/self/fd/{located}", os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)


def _file_system(descriptor: int) -> int:
    statfs = (ctypes.c_ulong * 32)()  # larger than struct statfs, whose first field is the type
    if _libc.fstatfs(descriptor, statfs) != 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return int(statfs[0]) & 0xFFFFFFFF
