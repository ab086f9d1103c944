"""The state folder: small versioned documents, replaced atomically and only when they change."""

import contextlib
import os
import threading
import time
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import msgspec

from agent.checks.view import SET_ASIDE_MARK
from collectors.decoding import UNDECODABLE
from collectors.sysfs import list_names

FORMAT_VERSION = 1
MAX_DOCUMENT_BYTES = 32 * 2**20

Document = TypeVar("Document")


class _Envelope(msgspec.Struct):
    format: int
    data: msgspec.Raw = msgspec.Raw(b"null")
    crc32: int | None = None  # a garbled digit leaves valid JSON, and a wrong total

    def is_intact(self) -> bool:
        return self.crc32 == zlib.crc32(msgspec.json.format(bytes(self.data), indent=-1))


class Store:
    """Never raises for a bad disk or file: it keeps the cause in `problems`, and goes on.

    With no folder, or read-only, what is saved lasts as long as the object. Thread-safe.
    """

    def __init__(self, folder: Path | None = None, *, read_only: bool = False) -> None:
        self.folder = folder
        self.writable = folder is not None and not read_only
        self._lock = threading.RLock()
        self._current: dict[str, bytes] = {}
        self._unwritten: set[str] = set()
        self._problems: dict[str, str] = {}

    def load(self, name: str, kind: type[Document]) -> Document | None:
        """Return the document, or None if there is none or it had to be set aside."""
        with self._lock:
            content = self._current.get(name) or self._read(name)
            if content is None:
                return None
            try:
                envelope = msgspec.json.decode(content, type=_Envelope)
                if envelope.format > FORMAT_VERSION:
                    self.set_aside(f"{name}.json", f"has format {envelope.format}, a newer one")
                    return None
                if not envelope.is_intact():
                    self.set_aside(f"{name}.json", "is damaged (its checksum is wrong)")
                    return None
                document = msgspec.json.decode(envelope.data, type=kind)
            except UNDECODABLE as error:
                self.set_aside(f"{name}.json", f"is damaged ({error})")
                return None
            self._current[name] = content
            return document

    def save(self, name: str, document: object) -> bool:
        """Write the document if it changed, and tell whether the disk now holds it."""
        data = msgspec.json.encode(document)
        content = msgspec.json.encode(
            _Envelope(FORMAT_VERSION, msgspec.Raw(data), zlib.crc32(data))
        )
        with self._lock:
            if self._current.get(name) != content:
                self._current[name] = content
                self._unwritten.add(name)
            return self._write(name) if name in self._unwritten else True

    def retry(self) -> None:
        """Write what an earlier `save` could not."""
        with self._lock:
            for name in list(self._unwritten):
                self._write(name)

    def restore(self, suspects: Iterable[str] = ()) -> list[str]:
        """Write again the documents that have gone from the folder, and name them.

        Of the files in `suspects`, those that this store did not write are first set aside.
        """
        with self._lock:
            held = self._current.copy()
            for file_name in suspects:
                name = file_name.removesuffix(".json")
                if name not in held or self._read(name) != held[name]:
                    self.set_aside(file_name, "was put there while the daemon ran")
            self._current = held
            present = list_names(self.folder) if self.folder else ()
            gone = [name for name in held if f"{name}.json" not in present]
            self._unwritten.update(gone)
            return [name for name in gone if self._write(name)]

    @property
    def problems(self) -> tuple[tuple[str, str], ...]:
        return tuple(sorted(self._problems.copy().items()))

    def report(self, file_name: str, problem: str | None) -> None:
        """Record what is wrong with a file, or with None that it is well again."""
        if problem is None:
            self._problems.pop(file_name, None)
        else:
            self._problems[file_name] = problem

    def set_aside(self, file_name: str, cause: str) -> None:
        """Move an unusable file out of the way, so that it is never overwritten."""
        self._current.pop(file_name.removesuffix(".json"), None)
        if self.folder is None or not self.writable:
            self.report(file_name, f"{file_name} {cause}")
            return
        kept = f"{file_name}{SET_ASIDE_MARK}{time.time_ns()}"
        try:
            (self.folder / file_name).rename(self.folder / kept)
        except OSError as error:
            self.writable = False
            self.report(
                file_name, f"{file_name} {cause}, and cannot be set aside: {error.strerror}"
            )
        else:
            self.report(kept, f"{file_name} {cause}; it was set aside as {kept}")

    def _read(self, name: str) -> bytes | None:
        if self.folder is None:
            return None
        try:
            with (self.folder / f"{name}.json").open("rb") as file:
                return file.read(MAX_DOCUMENT_BYTES)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            self.set_aside(f"{name}.json", f"cannot be read ({error.strerror})")
            return None

    def _write(self, name: str) -> bool:
        if self.folder is None or not self.writable:
            return False
        target = self.folder / f"{name}.json"
        partial = self.folder / f"{name}.partial"
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
            with os.fdopen(os.open(partial, flags, 0o600), "wb") as file:
                file.write(self._current[name])
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        except OSError as error:
            with contextlib.suppress(OSError):
                partial.unlink()
            self.report(target.name, f"cannot write {target}: {error.strerror}")
            return False
        self._unwritten.discard(name)
        self.report(target.name, None)
        return True
