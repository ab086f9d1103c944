"""Writing the folder of a long run, so that it can go on after an interruption or a crash."""

import contextlib
import fcntl
import threading
from pathlib import Path
from typing import Self

import msgspec

from agent.runbook.saving import indented_json, replace_file, writing
from collectors.errors import InputError
from collectors.pairs.run_files import JOURNAL


class RunFolder:
    """Holds the folder's lock while it is open. Refuses a folder that holds something else."""

    def __init__(self, path: Path, manifest_name: str) -> None:
        self.path = path
        self.manifest = path / manifest_name
        self._appending = threading.Lock()
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
            if not self.manifest.exists() and any(
                entry.name != JOURNAL or entry.stat().st_size for entry in path.iterdir()
            ):
                raise InputError(f"{path} holds other files; name a new or an empty folder")
            self._journal = (path / JOURNAL).open("a+b")
            self._lock()
            self._drop_cut_line()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with contextlib.suppress(OSError):  # `append` has already reported a full disk
            self._journal.close()

    def write_manifest(self, document: object) -> None:
        replace_file(self.manifest, indented_json(document))

    def append(self, entry: object) -> None:
        with self._appending, writing(self.path / JOURNAL):
            self._journal.write(msgspec.json.encode(entry) + b"\n")
            self._journal.flush()

    def write(self, name: str, content: bytes) -> Path:
        path = self.path / name
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, content)
        return path

    def _lock(self) -> None:
        try:
            fcntl.flock(self._journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._journal.close()
            raise InputError(f"another fabricwatch is writing to {self.path}") from None
        except OSError:
            pass  # Lustre and some NFS mounts have no locks.

    def _drop_cut_line(self) -> None:
        self._journal.seek(0)
        self._journal.truncate(sum(len(line) for line in self._journal if line.endswith(b"\n")))
