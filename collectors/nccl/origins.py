"""The settings that NCCL would get in this shell, in a running process, or from a file."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

import msgspec

from collectors.errors import InputError
from collectors.jobs.attribution import sign_of_several_nodes
from collectors.jobs.environment import read_environment
from collectors.jobs.processes import process_folders
from collectors.jobs.safe_files import JobFiles
from collectors.jobs.setting_files import home_of
from collectors.nccl import settings as nccl
from collectors.nccl.assignments import ShellFile, conf_notes
from collectors.nccl.records import Setting
from collectors.text import STANDARD_INPUT, decode, printable, read_limited

_SWITCHES = re.compile(r"NCCL_\w+_(?:DISABLE|ENABLE)")
_YAML_OR_JSON_SETTING = re.compile(
    r"""(?:^|[{,])[ \t-]{0,64}["']?(?:name["']?: *["']?NCCL_|NCCL_\w{1,64}["']?:[ "])""",
    re.MULTILINE,
)
_LEVELS = ("NCCL_P2P_LEVEL", "NCCL_NET_GDR_LEVEL")


class SettingsFound(msgspec.Struct, frozen=True, kw_only=True):
    settings: tuple[Setting, ...]
    files: dict[str, bytes | None]  # as in NodeFacts
    several_nodes: str | None  # as in Job
    notes: tuple[str, ...]  # where NCCL reads something otherwise than a person would


def settings_of_shell(root: Path) -> SettingsFound:
    return _resolve(os.environ, "environment", _reader_under(root), home_of(os.getuid()))


def settings_of_process(pid: int, root: Path) -> SettingsFound:
    """Read a process's environment, and its files inside its root with its user's rights."""
    proc = process_folders(root)
    try:
        environment = read_environment(pid, proc)
    except (FileNotFoundError, ProcessLookupError):
        raise InputError(f"there is no process {pid}") from None
    except OSError as error:
        cause = f"{error.strerror}; run this as its user or as root"
        raise InputError(f"cannot read the environment of process {pid}: {cause}") from None
    files = None
    with contextlib.suppress(OSError):
        files = JobFiles.of(pid, proc)

    def read_file(path: str) -> bytes | None:
        try:
            return files.read(path, nccl.MAX_FILE_BYTES) if files else None
        except OSError:
            return None

    variables = {**environment.nccl, **environment.scheduler, "HOME": environment.home or ""}
    return _resolve(
        variables, "environment", read_file, home_of(files.identity.uid) if files else None
    )


def settings_of_file(path: Path, root: Path, *, as_conf: bool) -> SettingsFound:
    """Read a file in place of this shell's NCCL_* variables. The conf files still lie beneath."""
    content = read_limited(
        Path("/dev/stdin") if path == STANDARD_INPUT else path, nccl.MAX_FILE_BYTES
    )
    text = decode(content)
    if re.search("[\x01-\x08\x0e-\x19]", text):
        raise InputError(f"{path} is not a text file of NAME=VALUE lines")
    if as_conf:
        listed = nccl.first_of_each_name(nccl.parse_conf(text.encode(), str(path)))
        variables = {each.name: each.value for each in listed}
        notes = conf_notes(content, str(path))
    else:
        # A copy of /proc/PID/environ has a NUL after each assignment.
        outer = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")}
        shell = ShellFile(text.replace("\0", "\n"), str(path), outer)
        variables, notes = shell.variables, shell.notes
    if not any(name.startswith("NCCL_") for name in variables):
        if _YAML_OR_JSON_SETTING.search(text):
            raise InputError(f"{path} is YAML or JSON; give NAME=VALUE lines, or use --pid")
        notes.append(f"{path} sets no NCCL_* variable")
    variables.setdefault("HOME", os.environ.get("HOME", ""))
    return _resolve(variables, str(path), _reader_under(root), home_of(os.getuid()), notes)


def _resolve(
    variables: Mapping[str, str],
    source: str,
    read_file: nccl.ReadFile,
    home: str | None,
    notes: Iterable[str] = (),
) -> SettingsFound:
    # Bytes that are not UTF-8 reach os.environ as surrogates, which JSON cannot carry.
    clean = {name: os.fsencode(value).decode(errors="replace") for name, value in variables.items()}
    settings = nccl.resolve_settings(clean, read_file, home, printable(source))
    confs = nccl.conf_files(clean, read_file, home)
    all_notes = chain(notes, *(conf_notes(content, path) for path, content in confs))
    return SettingsFound(
        settings=settings,
        files=nccl.read_named_files(settings, read_file),
        several_nodes=sign_of_several_nodes(clean, node_gpus=0),
        notes=tuple(dict.fromkeys(map(printable, chain(all_notes, _misread_values(settings))))),
    )


def _misread_values(settings: Iterable[Setting]) -> Iterator[str]:
    for setting in settings:
        shown = f"{setting.name}={printable(setting.value, 80)}"
        if _SWITCHES.fullmatch(setting.name) and re.match(r"\s*[^\s\d+-]", setting.value):
            yield f"NCCL reads {shown} as 0, because it is not a number"
        elif setting.name in _LEVELS and setting.value and not nccl.parse_level(setting.value):
            yield f"NCCL ignores {shown}; a level is one of {' '.join(nccl.PATH_LEVELS)}"


def _reader_under(root: Path) -> nccl.ReadFile:
    """Look under `root` first. It holds the node's /etc, but a user's own files may lie outside."""

    def read_file(path: str) -> bytes | None:
        places = [root / path.lstrip("/")] if path.startswith("/") else []
        if not path.startswith("/etc/"):
            places.append(Path(path))
        for place in filter(os.path.isfile, places):
            with contextlib.suppress(InputError):
                return read_limited(place, nccl.MAX_FILE_BYTES)
        return None

    return read_file
