"""A file that is overwritten in place every few seconds, at little cost to the disk.

Each write(2) changes the file's time, and so commits the journal: 150 MB a day on ext4. Through
a mapping, the time changes only once for each writeback.
"""

import mmap
import os
from pathlib import Path

from collectors.linux import memory_file


class MappedFile:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        self._staging: int | None = None
        self._mapping: mmap.mmap | None = None

    def write(self, content: bytes, offset: int) -> None:
        """Raises OSError."""
        size = os.fstat(self._descriptor).st_size
        if offset + len(content) > size or not self._overwrite(content, offset, size):
            while content:
                written = os.pwrite(self._descriptor, content, offset)
                content, offset = content[written:], offset + written

    def close(self) -> None:
        self._mapping = None
        if self._staging is not None:
            os.close(self._staging)
        os.close(self._descriptor)

    def _overwrite(self, content: bytes, offset: int, size: int) -> bool:
        try:
            if self._staging is None:
                self._staging = memory_file("staging")
            if self._mapping is None or len(self._mapping) != size:
                self._mapping = mmap.mmap(self._descriptor, size)
            # The kernel makes the copy: a kill cannot cut it short, and a full or failing disk
            # gives an error where a store of our own would die of SIGBUS.
            staged = os.pwrite(self._staging, content, 0)
            with memoryview(self._mapping)[offset : offset + staged] as target:
                return os.preadv(self._staging, [target], 0) == len(content)
        except (OSError, ValueError):
            return False
