"""Writing the files that a command leaves for its user."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from collectors.errors import InputError


def indented_json(document: object) -> bytes:
    try:
        encoded = msgspec.json.encode(document)
    except UnicodeEncodeError:  # a path that is not UTF-8
        text = json.dumps(msgspec.to_builtins(document), ensure_ascii=False)
        # Decoded again, so that NaN becomes null as it does above.
        encoded = msgspec.json.encode(json.loads(text.encode(errors="replace")))
    return msgspec.json.format(encoded) + b"\n"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def replace_file(path: Path, content: bytes) -> None:
    """Write a file that a reader sees whole or not at all."""
    partial = path.parent / f".{path.name}.{os.getpid()}.partial"
    with writing(path):
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
