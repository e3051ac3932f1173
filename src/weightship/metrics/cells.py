"""Reads the cells of a held-out record that are no plain text: lists, and files such as sound."""

import ast
import os
import re
from typing import Any

from weightship.datasets.messages import parse_if_json
from weightship.references import is_url, parent_of
from weightship.storage.files import File, MemoryFile
from weightship.storage.locate import locate

_PRINTED_LIST = re.compile(r"""\[['"].*['"]\]""", re.DOTALL)
_MAX_PRINTED_CHARACTERS = 1 << 20

# A file's bytes, its URL, or its path from the dataset's folder.
Attachment = str | bytes


def first_value(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Returns the record's value under the first of these keys that has one, or else None."""
    return next((record[key] for key in keys if record.get(key) is not None), None)


def is_text(value: Any) -> bool:
    """Tells whether a value is text, none of whose bytes failed to decode."""
    # Stray bytes were read as lone surrogates.
    return isinstance(value, str) and value == value.encode(errors="replace").decode()


def unpack_list(cell: Any) -> Any:
    """Returns the list that a cell of CSV spells, as JSON or as pandas writes it.

    Any other value is returned as it is. The result is None for a printed list of texts that is
    over 1 MiB or cannot be read back exactly, such as NumPy's, which has no commas.
    """
    if isinstance(parsed := parse_if_json(cell), list):
        return parsed
    if not (isinstance(cell, str) and _PRINTED_LIST.fullmatch(cell)):
        return cell
    try:
        parsed = ast.literal_eval(cell[:_MAX_PRINTED_CHARACTERS])
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None
    return parsed if repr(parsed) == cell else None


def first_attachment(record: dict[str, Any], keys: tuple[str, ...]) -> Attachment | None:
    """Returns the file that a record holds or names under the first of these keys, or else None."""
    found = next((record[key] for key in keys if record.get(key)), None)
    if isinstance(found, dict):  # As the datasets library stores it.
        found = found.get("bytes") or found.get("path")
    is_file = isinstance(found, bytes) or (isinstance(found, str) and "\0" not in found)
    return found if found and is_file else None


def open_attachment(attachment: Attachment, dataset: File, what: str) -> File:
    """Opens a record's file, whether `dataset` holds its bytes or only names it.

    `what` names bytes in an error, as "A recording" does.
    """
    if isinstance(attachment, bytes):
        return MemoryFile(f"{what} in {dataset.label}", attachment)
    if is_url(attachment):
        return locate(attachment).open()
    return locate(os.path.join(parent_of(dataset.label), attachment)).open()  # noqa: PTH118
