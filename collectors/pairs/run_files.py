"""Reading the folder of a long run: a versioned manifest, and a journal of one result a line."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from collectors.decoding import UNDECODABLE
from collectors.errors import InputError
from collectors.text import read_limited

FORMAT_VERSION = 1
JOURNAL = "results.jsonl"
MAX_MANIFEST_BYTES = 256 * 2**20
MAX_ENTRY_BYTES = 64 * 2**20

Record = TypeVar("Record")


class _Versioned(msgspec.Struct):
    format: int


def read_manifest(path: Path, kind: type[Record]) -> Record:
    content = read_limited(path, MAX_MANIFEST_BYTES)
    version = _decode(content, _Versioned, str(path)).format
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}; a newer fabricwatch wrote it")
    return _decode(content, kind, str(path))


def read_journal(folder: Path, kind: type[Record]) -> Iterator[Record]:
    """Give the entries in order. A last line that a crash cut short is no entry."""
    path = folder / JOURNAL
    try:
        with path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ENTRY_BYTES), b""), 1):
                if line.endswith(b"\n") and line.strip():
                    yield _decode(line, kind, f"{path}, line {number}")
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _decode(content: bytes, kind: type[Record], where: str) -> Record:
    try:
        return msgspec.json.decode(content, type=kind)
    except UNDECODABLE as error:
        raise InputError(f"{where} is damaged: {error}") from None
