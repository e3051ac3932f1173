"""Runs a quantised folder in transformers with compressed-tensors.

Call these functions in a worker process, through `run_isolated`.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from weightship.errors import CheckFailed, first_line, listed


def compute_logits(
    folder: Path, class_name: str, ids: list[int], threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """Runs an FP8 or int8 export on `ids` in float32, and returns two arrays of logits.

    The first array is with only the weights quantised. The second is with the activations quantised
    too, as a server runs the model.
    """
    import torch
    from compressed_tensors.quantization import disable_quantization, enable_quantization

    passes = []
    with _loaded_model(
        folder, class_name, threads, dtype="float32", attn_implementation="eager"
    ) as model:
        model(input_ids=torch.tensor([ids[:1]]))  # The first pass unpacks the weights.
        for switch in (disable_quantization, enable_quantization):
            model.apply(switch)
            passes.append(model(input_ids=torch.tensor([ids])).logits[0].numpy())
    return passes[0], passes[1]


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
        model(input_ids=torch.tensor([ids[:1]]))  # The first pass unpacks the weights.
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
            yield model
    except CheckFailed:
        raise
    except Exception as error:  # Whatever the libraries raise about a folder that they dislike.
        raise CheckFailed(f"transformers cannot run {folder.name}/: {first_line(error)}") from None
