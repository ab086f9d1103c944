"""Reading a topology from whatever a user names, told apart by content."""

import sys
from contextlib import nullcontext
from pathlib import Path

import msgspec

from collectors.errors import InputError
from collectors.nccl.parser import LogParser
from collectors.text import STANDARD_INPUT, decode
from collectors.topology.model import Parsed, Topology
from collectors.topology.nccl_print import parse_print
from collectors.topology.nccl_xml import parse_xml_bytes
from collectors.topology.node import read_topology
from collectors.topology.nvidia_smi import parse_smi
from collectors.topology.smi_matrix import is_matrix
from collectors.topology.xml_document import MAX_XML_BYTES

MAX_SOURCE_BYTES = 16 * 2**20

_XML_STARTS = ("<system", "<graphs", "<!", "<?")
_PRINT_MARK = "=== System"
_FOLDER_NOTE = "A folder holds no NVLinks: only NVML knows them."


class _Saved(msgspec.Struct):
    topology: Topology | None = None


def read_source(path: Path) -> Parsed:
    """Read a file, a root folder, or standard input as `-`. Errors name the path."""
    try:
        if path != STANDARD_INPUT and path.is_dir():
            return _read_folder(path)
        with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as file:
            return parse_source(file.read(MAX_SOURCE_BYTES + 1))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_source(data: bytes) -> Parsed:
    text = decode(data)
    start = text.lstrip()[:1]
    if start == "{":
        _check_size(data, MAX_SOURCE_BYTES)
        return _parse_saved(text)
    is_log = "NCCL INFO " in text and not text.lstrip().startswith(_XML_STARTS)
    # NCCL prints the topology as it starts, so the head of a long log is enough.
    if is_log and _PRINT_MARK in text:
        return _parse_log(text)
    if is_log and not is_matrix(text[:MAX_XML_BYTES]):
        raise InputError("an NCCL log with no topology in it; add GRAPH to NCCL_DEBUG_SUBSYS")
    _check_size(data, MAX_XML_BYTES)
    if not start:
        raise InputError("the file is empty")
    if start == "<":
        return parse_xml_bytes(data)
    if is_matrix(text):
        return parse_smi(text)
    if _PRINT_MARK in text:
        return parse_print(text[text.index(_PRINT_MARK) :].split("\n"))
    raise InputError(
        "not a topology: neither NCCL's XML or log, `nvidia-smi topo -m`, nor a saved snapshot"
    )


def _check_size(data: bytes, limit: int) -> None:
    if len(data) > limit:
        raise InputError(f"larger than the limit of {limit // 2**20} MiB")


def _read_folder(root: Path) -> Parsed:
    if not (root / "sys").is_dir():
        raise InputError("not a root folder: it has no sys folder in it")
    return Parsed((read_topology(root),), (_FOLDER_NOTE,))


def _parse_log(text: str) -> Parsed:
    parser = LogParser()
    parser.feed(f"{text}\n".encode())
    parser.finish()
    if lines := parser.summary().topology_print:
        return parse_print(lines)
    raise InputError("every topology print in this log is cut short")


def _parse_saved(text: str) -> Parsed:
    try:
        topology = msgspec.json.decode(text, type=_Saved).topology
    except RecursionError:
        raise InputError("JSON nesting deeper than the limit of about 1,000 levels") from None
    except msgspec.ValidationError as error:
        raise InputError(f"not a saved topology: {error}") from None
    except msgspec.DecodeError as error:
        raise InputError(f"the JSON is malformed or cut short: {error}") from None
    if topology is None:
        raise InputError("this JSON holds no topology; `snapshot` and `baseline export` save one")
    return Parsed((topology,))
