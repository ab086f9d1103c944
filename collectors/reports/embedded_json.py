"""JSON documents in a file that may hold other text around them."""

import json
import re
from collections.abc import Collection
from typing import Any, TypeVar

import msgspec

from collectors.errors import InputError
from collectors.text import encodable

_T = TypeVar("_T")
_OBJECT_START = re.compile(r'\{\s*"')
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def find_documents(text: str, keys: Collection[str]) -> list[dict[str, Any]]:
    """Give each top-level object that has one of `keys`. Broken JSON is an `InputError`."""
    decoder = json.JSONDecoder(strict=False)
    documents = []
    position = 0
    while found := _OBJECT_START.search(text, position):
        try:
            document, position = decoder.raw_decode(text, found.start())
            if _SURROGATE_ESCAPE.search(text, found.start(), position):
                document = json.loads(encodable(json.dumps(document, ensure_ascii=False)))
        except json.JSONDecodeError as error:
            raise InputError(
                f"line {error.lineno}: the JSON is cut or damaged: {error.msg}"
            ) from None
        except (RecursionError, ValueError):
            raise InputError("the JSON is nested too deeply, or has an endless number") from None
        if any(key in document for key in keys):
            documents.append(document)
    return documents


def convert(document: object, layout: type[_T], tool: str) -> _T:
    """Check a document against the layout that `tool` writes."""
    try:
        return msgspec.convert(document, layout, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"this is not the JSON that {tool} writes: {error}") from None
