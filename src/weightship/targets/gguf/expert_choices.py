"""Makes llama.cpp choose the experts that the saved model chose, so that both can be compared.

Where two experts score almost alike, float16 decides between them. That token's logits then move
far more than by rounding, and so do those of later tokens, although the file is right. Given the
same experts, a mixture must meet the bounds of a dense model. llama.cpp's own choices are counted
meanwhile, since they would hide a fault in nothing but the choosing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from weightship.checkpoints.formats.gguf_file import read_header
from weightship.checks.logits import MAX_RELATIVE_ERROR
from weightship.errors import CheckFailed
from weightship.storage.files import LocalFile

# A relative error in a router's scores changes about as large a share of its choices.
_MOST_CHANGED = MAX_RELATIVE_ERROR

# For each layer with experts, a matrix with the numbers of those that each token goes to.
Choices = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Experts:
    """How many experts a layer has, and how many of them each token uses."""

    count: int
    used: int


class Steering:
    """Replaces llama.cpp's choices in one pass by the saved model's, a layer at a time."""

    def __init__(self, choices: Choices) -> None:
        self._remaining = iter(choices)
        self._made = self._changed = 0

    def replace(self, chosen: np.ndarray) -> None:
        """Overwrites the next layer's `chosen` experts, and counts those that were others."""
        wanted = next(self._remaining, None)
        if wanted is not None and wanted.shape == chosen.shape:
            self._made += chosen.size
            self._changed += int((chosen[:, :, None] != wanted[:, None, :]).all(axis=-1).sum())
            chosen[:] = wanted

    def judge(self) -> str:
        """Says how many choices were replaced, or raises CheckFailed if they are too many."""
        figures = (
            f"llama.cpp picks another expert in {self._changed:,} of {self._made:,} choices "
            f"(bound {_MOST_CHANGED:.0%})"
        )
        if self._changed > _MOST_CHANGED * self._made:
            raise CheckFailed(
                f"With the F16 file, {figures}.\nIt may lack a setting of the router, such as "
                "groups of experts. Remove gguf from the recipe."
            )
        return f"{figures}, and was given the saved model's"


def experts_in(path: Path) -> Experts | None:
    """Returns the numbers of experts that a GGUF file states, or None for a dense model."""
    metadata = read_header(LocalFile(path)).metadata
    prefix = f"{metadata['general.architecture']}.expert"
    count, used = metadata.get(f"{prefix}_count"), metadata.get(f"{prefix}_used_count")
    return Experts(count, used) if count and used else None


def record_choices(
    run: Callable[[list[int]], np.ndarray], ids: list[int], experts: Experts
) -> tuple[np.ndarray, Choices]:
    """Calls `run`, which runs a transformers model on token `ids`, and notes its choices.

    Returns the result of `run` too. Routers have no common class, so they are known by what they
    do: take the `topk` of a score for each token and expert.
    """
    import torch

    choices, tokens = [], len(ids)

    class Recorder(torch.overrides.TorchFunctionMode):
        """Sees each call of a torch function on this thread."""

        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            """Calls the function, and keeps the result if it is a choice of experts."""
            result = func(*args, **kwargs or {})
            if func in (torch.topk, torch.Tensor.topk) and args:
                shapes = (args[0].shape[-2:], result.indices.shape[-2:])
                if shapes == ((tokens, experts.count), (tokens, experts.used)):
                    choices.append(result.indices.reshape(-1, experts.used).numpy().copy())
            return result

    with Recorder():
        logits = run(ids)
    return logits, tuple(choices)
