"""Self-contained HTML pages: one file, with no script and nothing fetched."""

from functools import cache
from pathlib import Path

import jinja2

from agent.export.templating import page_environment
from agent.runbook.saving import writing
from agent.runbook.units import size_text
from collectors.errors import InputError


def write_page(path: Path, template: str, **values: object) -> None:
    """Fill a template. Only an earlier page is replaced, so that a slip destroys no result."""
    page = _environment().get_template(template).render(**values)
    with writing(path):
        if path.is_file() and not _is_page_or_empty(path):
            raise InputError(f"{path} exists and is not an HTML page; choose another name")
        path.write_text(page, encoding="utf-8")


def _is_page_or_empty(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(64).lstrip().lower()
    return not head or path.suffix in (".html", ".htm") or head.startswith(b"<!doctype html")


@cache
def _environment() -> jinja2.Environment:
    environment = page_environment(jinja2.PackageLoader("agent.runbook"))
    environment.filters["size"] = size_text
    return environment
