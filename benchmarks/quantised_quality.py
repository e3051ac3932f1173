"""Measures what each quantised type costs real models. The default limits come from these figures.

    python -m benchmarks.quantised_quality [--only gguf|compressed|mlx] [--task TASK] [MODEL ...]

Each model is written and checked by the targets themselves, with the limits lifted. A cell holds
the mean KL and the share of positions with the same top token, as the quality check reports them.
With the task of an embedder or a reranker, it holds the largest error in an answer.
"""

import argparse
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from weightship.checkpoints.checkpoint import open_checkpoint
from weightship.errors import Error
from weightship.model_tasks.registry import task_of
from weightship.recipe.targets import FileType, Gguf, Mlx
from weightship.targets.compressed.target import CompressedTarget
from weightship.targets.gguf.target import GgufTarget
from weightship.targets.mlx.target import MlxTarget
from weightship.targets.target import Reference, SavedModel, Target
from weightship.tasks import load_checkpoint, save_serving, staging

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "openai-community/gpt2",
    "distilbert/distilgpt2",
)
LIFTED = 1000.0
FIGURES = re.compile(r"KL (\S+) .* agrees on (\S+)")
ERROR = re.compile(r"agree within (\S+)")


def targets(section: str) -> list[tuple[str, Target]]:
    """Returns the section's targets, each with the words that tell it from the others."""
    if section == "gguf":
        types = [each for each in get_args(get_args(FileType)[0]) if each != "F16"]
        return [("", GgufTarget(Gguf(types=types, max_kl=dict.fromkeys(types, LIFTED))))]
    if section == "compressed":
        return [("", CompressedTarget(scheme, LIFTED)) for scheme in ("fp8", "int8")]
    return [(f", {bits} bits", MlxTarget(Mlx(bits=bits, max_kl=LIFTED))) for bits in (8, 6, 4)]


def measure(name: str, sections: list[str], task: str | None) -> Iterator[tuple[str, str]]:
    """Yields the name of each type, and its cell for this model."""
    for section in sections:
        for suffix, target in targets(section):
            with tempfile.TemporaryDirectory() as scratch, staging(Path(scratch, "out")) as staged:
                plan = save_serving(load_checkpoint(name, task=task), staged).plan
                tensors = open_checkpoint(str(staged.folder)).weights.tensors
                saved = SavedModel(
                    staged.folder, tensors, plan.release.model, "bench", task_of(plan)
                )
                folder = staged.folder / target.name
                try:
                    target.describe(plan)
                    target.write(saved, folder)
                    checks = target.check(folder, Reference(plan, staged.folder, saved.task))
                except Error as error:
                    yield target.name + suffix, f"refused: {' '.join(str(error).split())}"
                    continue
            for check in checks:
                kind, is_quality, _ = check.name.partition(" quality")
                if is_quality and (found := FIGURES.match(check.detail)):
                    yield kind + suffix, f"{found[1]} ({found[2]})"
                elif is_quality and (found := ERROR.search(check.detail)):
                    yield kind + suffix, found[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--only", choices=("gguf", "compressed", "mlx"))
    parser.add_argument("--task", help="run the models as this task, such as feature-extraction")
    arguments = parser.parse_args()
    sections = [arguments.only] if arguments.only else ["gguf", "compressed", "mlx"]
    for name in arguments.models:
        for kind, cell in measure(name, sections, arguments.task):
            print(f"| {name} | {kind} | {cell} |", flush=True)


if __name__ == "__main__":
    main()
