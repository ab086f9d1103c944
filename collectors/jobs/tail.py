"""Reading on in a file that its writer may cut, empty or overwrite."""

import errno
import os
import zlib
from enum import Enum, auto

import msgspec

from collectors.linux import SEEK_DATA

HEAD_BYTES = 512
ANCHOR_BYTES = 64


class Head(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Tells a file from a later one with the same inode, and keeps none of its text."""

    length: int = 0
    checksum: int = 0


class Change(Enum):
    NONE = auto()
    APPENDED = auto()
    OVERWRITTEN = auto()  # the same start, but what was read last is no longer there
    REPLACED = auto()


class Tail:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.offset = 0
        self.size = 0
        self.modified = 0.0
        self.deleted = False
        self.head = Head()
        self._anchor = b""
        self._stamp: tuple[int, int] | None = None

    @property
    def backlog(self) -> int:
        return max(0, self.size - self.offset)

    def look(self) -> Change:
        """Learn the size, and how the file has changed since the last look."""
        status = os.fstat(self.descriptor)
        self.deleted = status.st_nlink == 0
        stamp = (status.st_size, status.st_mtime_ns)
        if stamp == self._stamp:
            return Change.NONE
        self._stamp, self.size, self.modified = stamp, status.st_size, status.st_mtime
        replaced = self.size < self.offset or not self.starts_with(self.head)
        start = os.pread(self.descriptor, HEAD_BYTES, 0)
        self.head = Head(len(start), zlib.crc32(start))
        if replaced:
            return Change.REPLACED
        return (
            Change.APPENDED if self._bytes_before_offset() == self._anchor else Change.OVERWRITTEN
        )

    def starts_with(self, head: Head) -> bool:
        start = os.pread(self.descriptor, head.length, 0)
        return Head(len(start), zlib.crc32(start)) == head

    def seek(self, offset: int) -> None:
        self.offset = offset
        self._anchor = self._bytes_before_offset()

    def read(self, max_bytes: int) -> bytes:
        self._skip_hole()
        data = os.pread(self.descriptor, min(max_bytes, self.backlog), self.offset)
        if not data:
            self.size = self.offset  # it shrank since the last look
        self.offset += len(data)
        self._anchor = (self._anchor + data[-ANCHOR_BYTES:])[-ANCHOR_BYTES:]
        return data

    def _skip_hole(self) -> None:
        # After logrotate's copytruncate, a writer goes on at its old offset and leaves a hole.
        try:
            data_at = os.lseek(self.descriptor, self.offset, SEEK_DATA)
        except OSError as error:
            data_at = self.size if error.errno == errno.ENXIO else self.offset
        if data_at > self.offset:
            self.seek(min(data_at, self.size))

    def _bytes_before_offset(self) -> bytes:
        length = min(ANCHOR_BYTES, self.offset)
        return os.pread(self.descriptor, length, self.offset - length)
