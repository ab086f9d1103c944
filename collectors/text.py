"""Text as people save it, and text that is safe to show."""

import codecs
import re
from pathlib import Path

from collectors.errors import InputError

STANDARD_INPUT = Path("-")
GZIP_MARK = b"\x1f\x8b"

# Controls, bidirectional overrides, line separators and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def printable(text: str, limit: int | None = None) -> str:
    """Spell out what a terminal would act on, and cut the result to `limit` characters."""
    shown = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
    return shown if limit is None or len(shown) <= limit else shown[: limit - 3] + "..."


def encodable(text: str) -> str:
    """Replace lone surrogates, which come of JSON's escapes and of names that are not UTF-8."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def counted(count: int, noun: str) -> str:
    ending = "es" if noun.endswith(("ch", "s")) else "s"
    return f"{count} {noun}{'' if count == 1 else ending}"


def natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key that puts mlx5_2 before mlx5_10."""
    return [
        (len(part), part) if index % 2 else (0, part)
        for index, part in enumerate(re.split(r"([0-9]+)", name))
    ]


def wide_or_marked_encoding(head: bytes) -> str | None:
    """Name the encoding that a file's first bytes show, or None for plain 8-bit text."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0:16:2], head[1:16:2]
    if len(odd) >= 2 and all(even) and not any(odd):
        return "utf-16-le"
    if len(odd) >= 2 and all(odd) and not any(even):
        return "utf-16-be"
    return None


def decode(data: bytes) -> str:
    """Decode a saved file, whatever its byte-order mark and line ends."""
    encoding = wide_or_marked_encoding(data[:16])
    text = data.decode(encoding or "utf-8", errors="replace")
    if encoding is None and "\ufffd" in text and not re.search("[^\x00-\x7f\ufffd]", text):
        text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_limited(path: Path, max_bytes: int) -> bytes:
    """Read a whole file that a user named, or refuse it with the cause."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes / 2**20:g} MiB")
    return data


def read_saved_text(path: Path, max_bytes: int) -> str:
    return decode(read_limited(path, max_bytes))
