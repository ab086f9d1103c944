"""Which file the config comes from, and its TOML."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from collectors.errors import InputError
from collectors.text import read_saved_text

DEFAULT_FILE = Path("/etc/fabricwatch/config.toml")
MAX_CONFIG_BYTES = 2**20
# tomllib's time and memory grow with the square of the parts in a dotted key.
_ENDLESS_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\]|\\.)*+"|'[^']*+')[ \t]*+){32}""")


def config_file_in_use(given: Path | None) -> Path | None:
    """The default file counts only for those who may read it."""
    return given or (DEFAULT_FILE if os.access(DEFAULT_FILE, os.R_OK) else None)


def read_toml(path: Path) -> dict[str, Any]:
    text = read_saved_text(path, MAX_CONFIG_BYTES)
    if _ENDLESS_KEY.search(text):
        raise InputError(f"{path}: keys are nested too deeply")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path}: values are nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
