"""`fabricwatch snapshot`: write a support bundle."""

import re
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from agent.cli.options import PATH_OR_DASH, with_config
from agent.cli.output import EXIT_OK, print_json
from collectors.text import printable

if TYPE_CHECKING:
    from agent.config.schema import Config


@click.command()
@click.argument("file", type=PATH_OR_DASH, required=False)
@click.option("--out", type=PATH_OR_DASH, metavar="FILE", help="The same as giving FILE.")
@with_config
def snapshot(file: Path | None, out: Path | None, config: "Config", as_json: bool) -> int:
    """Write one support bundle: profile, topology, counters, findings and recent events.

    FILE is never overwritten. A folder, by default this one, gets a file named after the node
    and the time. A FILE of -, or --json alone, prints the bundle.
    """
    from agent.runbook.node.bundle import gather_bundle, write_bundle

    if file and out:
        raise click.UsageError("give FILE or --out, not both")
    target = file or out
    bundle = gather_bundle(config)
    if str(target) == "-" or (as_json and target is None):
        print_json(bundle)
        return EXIT_OK
    target = target or Path()
    if target.is_dir():
        host = re.sub(r"[^\w.-]", "_", bundle["host"]["name"])
        target /= f"fabricwatch-{host}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}.json"
    write_bundle(target, bundle)
    if as_json:
        print_json({"path": printable(str(target)), "source": bundle["source"]})
    else:
        print(printable(f"Wrote {target}"))
    return EXIT_OK
