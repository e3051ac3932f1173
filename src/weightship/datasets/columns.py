"""Reads what a Parquet or Arrow table says of its columns: their names, and their classes' names.

The `datasets` library stores a `ClassLabel` as a number, and the names in the table's metadata.
"""

import json
from typing import Any

from weightship.datasets.records import read_schema
from weightship.storage.files import File

_MAX_METADATA_BYTES = 16 << 20


def declared_columns(file: File) -> list[str]:
    """Returns the names of a Parquet or Arrow table's columns, or none for a file of text."""
    schema = read_schema(file)
    return [] if schema is None else schema.names


def declared_classes(file: File, column: str) -> dict[int, str]:
    """Returns the name of each number in a column of `ClassLabel`s, or of lists of them.

    The result is empty if the file names none, or has over 16 MiB of metadata.
    """
    schema = read_schema(file)
    metadata = (schema is not None and schema.metadata) or {}
    text = metadata.get(b"huggingface", b"")
    try:
        feature: Any = json.loads(text[:_MAX_METADATA_BYTES])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        names = feature["names"]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return {}
    return dict(enumerate(map(str, names))) if isinstance(names, list) else {}
