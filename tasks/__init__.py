"""The steps of a release: Prefect tasks inside a flow, and plain functions outside one.

The names in `__all__` are stable; docs/tasks.md shows them in a flow. A settings argument is a
mapping with the keys of that section of a recipe. Importing this imports neither Prefect nor torch.
"""

from weightship.tasks.export import (
    add_exports,
    derive_coreml_ctc,
    export,
    export_compressed,
    export_gguf,
    export_mlx,
    export_onnx,
    targets_for,
    write_export,
)
from weightship.tasks.extend_vocab import extend_vocab
from weightship.tasks.load_checkpoint import load_checkpoint
from weightship.tasks.merge_lora import merge_lora
from weightship.tasks.publish import publish
from weightship.tasks.push import push
from weightship.tasks.save_serving import save_serving
from weightship.tasks.staging import staging
from weightship.tasks.verify_behaviour import verify_behaviour
from weightship.tasks.verify_hashes import verify_hashes

__all__ = [
    "add_exports",
    "derive_coreml_ctc",
    "export",
    "export_compressed",
    "export_gguf",
    "export_mlx",
    "export_onnx",
    "extend_vocab",
    "load_checkpoint",
    "merge_lora",
    "publish",
    "push",
    "save_serving",
    "staging",
    "targets_for",
    "verify_behaviour",
    "verify_hashes",
    "write_export",
]
