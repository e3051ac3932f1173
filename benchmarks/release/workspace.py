"""Where one size's inputs lie, and the scratch folders in which the contenders run."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from benchmarks.release.contenders import Model
from benchmarks.whole_command import run

SCRIPTS = Path(__file__).parent
_CHECKPOINTS = {"trainer": "trainer/checkpoint_100.pt", "witnessed": "witnessed"}


@dataclass(frozen=True)
class Workspace:
    """The folders of one size of model. `root` is the benchmark's, and holds every size."""

    root: Path
    size: str

    @property
    def temporary(self) -> Path:
        """The contenders' TMPDIR. It lasts, like a user's, since MLX keeps its kernels there."""
        return self.root / "tmp"

    def inputs(self, model: Model) -> Path:
        """Returns the folder that holds this model's `base` and `adapter`."""
        return self.root / self.size / "sharded" if model == "sharded" else self.root / self.size

    def checkpoint(self, model: Model) -> Path:
        """Returns what weightship's recipe names as its checkpoint."""
        return self.inputs(model) / _CHECKPOINTS.get(model, "adapter")

    def build(self, model: Model) -> None:
        """Builds a model's inputs, unless they are there.

        Another process does it: a child's peak memory starts at its parent's, so ours stays small.
        """
        if not self.checkpoint(model).exists():
            print(f"Building the {model} {self.size} model", file=sys.stderr)
            script = [sys.executable, "-P", SCRIPTS / "inputs.py"]
            subprocess.run([*script, self.inputs(model), self.size, model], check=True)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yields an empty folder for this block, in which commands also keep their caches."""
        self.temporary.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="run-", dir=self.root) as folder:
            environment = {
                "XDG_CACHE_HOME": f"{folder}/cache",
                "TMPDIR": str(self.temporary),
                "PREFECT_HOME": str(self.root / "prefect"),
                "HF_HUB_OFFLINE": "1",
                "CUDA_VISIBLE_DEVICES": "",
            }
            with mock.patch.dict(os.environ, environment):
                yield Path(folder)

    def require_merged(self, model: Model, output: Path) -> None:
        """Exits unless `output` holds the model's base plus its adapter's update."""
        inputs = self.inputs(model)
        run(
            sys.executable, "-P", SCRIPTS / "merged.py", inputs / "base", inputs / "adapter", output
        )
