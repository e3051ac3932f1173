"""The steps of a release: Prefect tasks inside a flow, and plain functions outside one.

The names in `__all__` are stable, and docs/tasks.md shows them in a flow. A settings argument is a
mapping with the keys of that section of a recipe. Importing this package imports neither Prefect
nor torch.

Start at `make_release` in flows/pipeline.py, which calls the tasks in order. There is a module for
each stage:

    opening.py      checks the recipe, opens the inputs, and makes the staging folder
    planning.py     plans the model: loads the checkpoint, merges adapters, extends the vocabulary
    writing.py      writes the Hugging Face model and its exports into the staging folder
    checking.py     reads the staged files back, checks their behaviour, and measures the dataset
    evaluating.py   scores the release against the live one, for the gate
    publishing.py   puts the release in place, moves `latest`, and pushes to registries
    rolling_out.py  puts the live release on its server, and goes back if that fails

_step.py has the decorator `@step`, _heartbeat.py logs that a silent step is at work, and
_cluster.py spreads a task's shards over a Dask cluster.
"""

from weightship.tasks.checking import verify_behaviour, verify_hashes
from weightship.tasks.opening import staging
from weightship.tasks.planning import extend_vocab, load_checkpoint, merge_lora
from weightship.tasks.publishing import publish, push
from weightship.tasks.writing import (
    add_exports,
    derive_coreml_ctc,
    export,
    export_compressed,
    export_gguf,
    export_mlx,
    export_onnx,
    save_serving,
    targets_for,
    write_export,
)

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
