"""Runs a quantised folder in transformers with compressed-tensors. For a process of its own."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from weightship.errors import CheckFailed, first_line, listed


def logits_of(
    folder: Path, class_name: str, ids: list[int], threads: int
) -> tuple[np.ndarray, np.ndarray]:
    """In float32: with its activations left alone, and with them quantised as a server does."""
    import torch
    from compressed_tensors.quantization import disable_quantization, enable_quantization

    passes = []
    with _loaded(
        folder, class_name, threads, dtype="float32", attn_implementation="eager"
    ) as model:
        model(input_ids=torch.tensor([ids[:1]]))  # The first pass unpacks the weights.
        for switch in (disable_quantization, enable_quantization):
            model.apply(switch)
            passes.append(model(input_ids=torch.tensor([ids])).logits[0].numpy())
    return passes[0], passes[1]


def overflow_in_float16(folder: Path, class_name: str, ids: list[int], threads: int) -> str | None:
    """Returns the module in which the folder first overflows float16, or None if it is finite."""
    import torch

    from weightship.inference.overflow import watched_pass

    # None gives SDPA where the model has it, and never a kernel that the config names.
    with _loaded(folder, class_name, threads, dtype="float16", attn_implementation=None) as model:
        model(input_ids=torch.tensor([ids[:1]]))  # The first pass unpacks the weights.
        return watched_pass(model, "forward", {"input_ids": torch.tensor([ids])}).overflow


@contextlib.contextmanager
def _loaded(folder: Path, class_name: str, threads: int, **options: Any) -> Iterator[Any]:
    """Loads the folder for the block, and turns any failure in either into CheckFailed."""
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
