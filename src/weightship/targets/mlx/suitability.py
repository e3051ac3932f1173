"""Refuses a model that mlx-lm cannot load, or would run otherwise than transformers does.

A window is thousands of tokens long, far beyond any probe, so the settings are compared. mlx-lm
runs Mistral as its Llama, has no window for Gemma 2 or Phi-3, and has one set of LongRoPE's factors
for all lengths. No config or tensor can make up for these, and its server has no limit on the
context. So such a model is refused, unless the recipe promises texts that are short enough.
"""

import functools
from collections.abc import Sequence

from weightship.checkpoints.files.known_names import CONFIG
from weightship.errors import CheckFailed, InputError
from weightship.model.architecture import (
    architecture_of,
    attention_window,
    long_rope_start,
    text_config,
)
from weightship.model.model import Model
from weightship.processes.isolated import run_isolated
from weightship.release.manifest import Check, passed
from weightship.targets.mlx.runtime import rehearse
from weightship.tensors.lazy import Shape

_WINDOWED = ("sliding_attention", "chunked_attention")


def require_suitable(model: Model, context_length: int | None) -> None:
    """Raises InputError unless mlx-lm loads the planned model, and attends as it does.

    It need do so only up to `context_length` tokens, unless that is None.
    """
    shapes = tuple((name, tensor.shape) for name, tensor in model.tensors.items())
    found, lacks = _rehearsed(model.files[CONFIG].read(), shapes), {}
    if start := long_rope_start(model):
        lacks[start] = "cannot change to LongRoPE's long factors as a text grows"
    if (window := attention_window(model)) and not _are_alike(model, found):
        lacks[window] = "lacks the attention window"
    if lacks and not _is_within(context_length, limit := min(lacks)):
        raise InputError(
            f"mlx-lm's own code for {architecture_of(model).name} {lacks[limit]}, so it would "
            f"answer wrongly beyond {limit:,} tokens, and its server does not stop there.\n"
            f"Set mlx.context_length to {limit} if no prompt with its reply will be longer. Or "
            "else remove mlx."
        )


def check_window(
    model: Model, found: Sequence[int | None], context_length: int | None
) -> list[Check]:
    """Checks that `found`, each layer's window in the loaded export, is as in the saved `model`.

    The result is empty if no window acts within `context_length`. A difference raises CheckFailed.
    """
    if (window := attention_window(model)) is None:
        return []
    if all(_is_within(context_length, size) for size in (window, *found) if size):
        return []
    if not _are_alike(model, found):
        raise CheckFailed(f"In mlx-lm, mlx/ has lost the attention window of {window:,} tokens.")
    return [passed("mlx attention window", f"the same layers attend to {window:,} tokens")]


def _is_within(context_length: int | None, limit: int) -> bool:
    """Tells whether the recipe promises a context, and one of at most `limit` tokens."""
    return context_length is not None and context_length <= limit


def _are_alike(model: Model, found: Sequence[int | None]) -> bool:
    """Tells whether the layers' windows in `found` are those that transformers gives the model."""
    window, kinds = attention_window(model), getattr(text_config(model), "layer_types", None)
    if not kinds:
        return {*found} - {None} == {window}
    # Layers that share an earlier layer's cache come last, and have no entry.
    pairs = zip(kinds, found, strict=False)
    return all(size == window if kind in _WINDOWED else size is None for kind, size in pairs)


@functools.lru_cache(maxsize=4)
def _rehearsed(config: bytes, shapes: tuple[tuple[str, Shape], ...]) -> list[int | None]:
    """Calls `rehearse` in a worker. A run plans an export twice, hence the cache."""
    return run_isolated(rehearse, config, shapes, without=("torch",))
