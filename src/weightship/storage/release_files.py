"""Names the files that weightship adds to a model folder to make it a release.

It also recognises the files that other tools leave in such a folder, which are no part of it.
"""

import re

MANIFEST = "release.json"
TENSOR_TABLE = "tensors.parquet"
CHECKSUMS = "SHA256SUMS"
SIGNATURE = "model.sig"
RECORDS = (MANIFEST, TENSOR_TABLE, CHECKSUMS, SIGNATURE)

# Git, the Hub's client, Finder, Explorer and Jupyter leave these, and no loader reads them.
_FROM_TOOLS = re.compile(
    r"\.(git|gitattributes|gitignore|cache|huggingface|DS_Store|ipynb_checkpoints|_.*)"
    r"|Thumbs\.db|desktop\.ini"
)


def is_added_by_a_tool(path: str) -> bool:
    """Tells whether a relative path is, or lies in, clutter such as `.git` or `.DS_Store`."""
    return any(map(_FROM_TOOLS.fullmatch, path.split("/")))
