"""`fabricwatch config`."""

from pathlib import Path

import click

from agent.cli.options import PATH, config_option, json_option
from agent.cli.output import print_json
from agent.config.file import DEFAULT_FILE
from collectors.text import printable


@click.group()
def config() -> None:
    """Validate or print a config."""


@config.command("check")
@click.argument("file", required=False, type=PATH)
@config_option
@json_option
def check_file(file: Path | None, config_file: Path | None, as_json: bool) -> None:
    """Validate FILE, and the certificate, token and baseline files that it names."""
    from agent.config.load import load_config
    from agent.daemon import baseline
    from agent.export.http.access import load_access

    path = file or config_file or DEFAULT_FILE
    loaded = load_config(path)
    load_access(loaded.http)
    baseline.validate(loaded)
    if as_json:
        print_json({"valid": True, "file": printable(str(path)), "config": loaded})
    else:
        print(printable(f"{path} is valid."))


@config.command()
@json_option
def default(as_json: bool) -> None:
    """Print every key with its default and its meaning."""
    from agent.checks.catalogue import THRESHOLDS
    from agent.config.describe import default_toml
    from agent.config.schema import Config

    if as_json:
        print_json(Config(thresholds={name: each.default for name, each in THRESHOLDS.items()}))
    else:
        print(default_toml(), end="")
