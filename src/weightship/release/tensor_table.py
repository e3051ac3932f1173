"""Writes and reads tensors.parquet, which has one row for each tensor of a release.

The module stands alone so that pyarrow is imported only when the table is needed.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from weightship.storage.files import File, MemoryFile
from weightship.storage.release_files import TENSOR_TABLE

_SCHEMA = pa.schema(
    {
        "name": pa.string(),
        "shape": pa.list_(pa.int64()),
        "dtype": pa.string(),
        "shard": pa.string(),
        "digest": pa.string(),
        "changed_by": pa.list_(pa.string()),
        "source": pa.string(),
        "source_file": pa.string(),
    }
)


def encode_table(rows: Sequence[Mapping[str, Any]]) -> File:
    """Returns tensors.parquet as a file in memory. Each row maps column names to values."""
    # By way of JSON, because pyarrow imports pandas when it is handed Python objects.
    lines = pa.BufferReader("\n".join(map(json.dumps, rows)).encode())
    table = pyarrow.json.read_json(
        lines,
        pyarrow.json.ReadOptions(use_threads=False),
        pyarrow.json.ParseOptions(explicit_schema=_SCHEMA),
    )
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    return MemoryFile(TENSOR_TABLE, sink.getvalue().to_pybytes())


def read_digests(file: File) -> dict[str, str]:
    """Returns each tensor's digest from tensors.parquet, by the tensor's name.

    Check the SHA-256 of `file` first, so that pyarrow never parses damaged bytes.
    """
    table = pq.ParquetFile(pa.BufferReader(file.read())).read(["name", "digest"], use_threads=False)
    return dict(zip(table["name"].to_pylist(), table["digest"].to_pylist(), strict=True))


def read_rows(file: File) -> list[dict[str, Any]]:
    """Returns every row of tensors.parquet, as a mapping of column names to values.

    Check the SHA-256 of `file` first, so that pyarrow never parses damaged bytes.
    """
    return pq.ParquetFile(pa.BufferReader(file.read())).read(use_threads=False).to_pylist()
