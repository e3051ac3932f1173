"""Runs a quantised folder in transformers with compressed-tensors.

Call these functions in a worker process, through `run_isolated`.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from weightship.checkpoints.files.known_names import open_auxiliary_files
from weightship.checks.task_answers import ask
from weightship.errors import CheckFailed, first_line, listed
from weightship.inference.clients import Runnable
from weightship.model.model import Model
from weightship.model_tasks.registry import task_named
from weightship.storage.folders import LocalFolder


@dataclass(frozen=True)
class Probe:
    """What an export is asked in one pass.

    Attributes:
        ids: The token ids whose logits are wanted, if any.
        task: The name of the task whose call is made, if there are `examples`.
    """

    ids: Sequence[int] = ()
    task: str = ""
    examples: Sequence[Any] = ()


@dataclass(frozen=True)
class Outputs:
    """What an export gives for a `Probe`: logits for each id, and an answer for each example."""

    logits: Sequence[np.ndarray]
    answers: Sequence[Any]


def run_folder(
    folder: Path,
    class_name: str,
    trust_remote_code: bool,
    probes: tuple[Probe, Probe],
    threads: int,
) -> list[Outputs]:
    """Runs an FP8 or int8 export in float32, with its own tokenizer or processor, on two probes.

    The first runs with only the weights quantised. The second has the activations quantised too, as
    a server runs the model.
    """
    import torch
    from compressed_tensors.quantization import disable_quantization, enable_quantization

    files = open_auxiliary_files(LocalFolder(folder))
    described, outputs = Model(folder.name, {}, files, trust_remote_code, class_name), []
    with _loaded_model(
        folder, class_name, threads, dtype="float32", attn_implementation="eager"
    ) as model:
        runnable = Runnable(described, folder, lambda: model)
        for switch, probe in zip((disable_quantization, enable_quantization), probes, strict=True):
            model.apply(switch)
            logits = (
                model(input_ids=torch.tensor([probe.ids])).logits[0].numpy() if probe.ids else ()
            )
            answers = (
                ask(task_named(probe.task), runnable, probe.examples) if probe.examples else ()
            )
            outputs.append(Outputs(logits, answers))
    return outputs


def find_float16_overflow(
    folder: Path, class_name: str, ids: list[int], threads: int
) -> str | None:
    """Runs an FP8 or int8 export on the token `ids` in transformers, with float16 arithmetic.

    Returns None if the final output is finite, or else the name of the first module that overflows.
    """
    import torch

    from weightship.inference.overflow import run_watching_overflow

    # None gives SDPA where the model has it, and never a kernel that the config names.
    with _loaded_model(
        folder, class_name, threads, dtype="float16", attn_implementation=None
    ) as model:
        return run_watching_overflow(model, "forward", {"input_ids": torch.tensor([ids])}).overflow


@contextlib.contextmanager
def _loaded_model(folder: Path, class_name: str, threads: int, **options: Any) -> Iterator[Any]:
    """Loads the folder as transformers' class `class_name`, and yields the model.

    Gradients are off in the `with` block, and torch is set to `threads` threads for good. A missing
    tensor, and any failure while loading or in that block, raises CheckFailed.
    """
    import torch
    import transformers

    torch.set_num_threads(threads)
    try:
        model, report = getattr(transformers, class_name).from_pretrained(
            folder, output_loading_info=True, **options
        )
        if missing := report["missing_keys"]:
            raise CheckFailed(f"transformers misses tensors in {folder.name}/:{listed(missing)}")
        with torch.no_grad():
            model(input_ids=torch.tensor([[0]]))  # The first pass unpacks the weights.
            yield model
    except CheckFailed:
        raise
    except Exception as error:  # Whatever the libraries raise about a folder that they dislike.
        raise CheckFailed(f"transformers cannot run {folder.name}/: {first_line(error)}") from None
