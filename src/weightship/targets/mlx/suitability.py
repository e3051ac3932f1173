"""Refuses a model that mlx-lm cannot load, or would run otherwise than transformers does.

A window is thousands of tokens long, far beyond any probe, so the settings are compared. mlx-lm
runs Mistral as its Llama, and has no window for Gemma 2 or Phi-3. Its server has no limit on the
context either, so such a model is refused.
"""

import functools
from collections.abc import Sequence

from weightship.checkpoints.files.known_names import CONFIG
from weightship.errors import CheckFailed, InputError
from weightship.model.architecture import (
    architecture_of,
    attention_window,
    text_config,
    text_config_key,
)
from weightship.model.model import Model
from weightship.processes.isolated import run_isolated
from weightship.release.manifest import Check, passed
from weightship.targets.mlx.runtime import rehearse
from weightship.tensors.lazy import Shape

_WINDOWED = ("sliding_attention", "chunked_attention")


def require_suitable(model: Model) -> None:
    """Raises InputError unless mlx-lm loads the planned model, with its window and its RoPE."""
    rope = getattr(text_config(model), "rope_parameters", None) or {}
    if rope.get("long_factor") != rope.get("short_factor"):
        raise InputError(
            "mlx-lm always takes LongRoPE's factors for long texts, so this "
            f"{architecture_of(model).name} would answer short ones unlike the model that was "
            "trained.\nRemove mlx."
        )
    shapes = tuple((name, tensor.shape) for name, tensor in model.tensors.items())
    window, found = attention_window(model), _rehearsed(model.files[CONFIG].read(), shapes)
    if window and not _are_alike(model, found):
        key = ".".join(filter(None, ("config", text_config_key(model), "max_position_embeddings")))
        raise InputError(
            f"mlx-lm does not keep to the attention window of this {architecture_of(model).name}, "
            f"so it would answer wrongly beyond {window:,} tokens.\nRemove mlx, or set {key} to "
            f"{window} and send no longer prompts."
        )


def check_window(model: Model, found: Sequence[int | None]) -> list[Check]:
    """Checks that `found`, each layer's window in the loaded export, is as in the saved `model`.

    The result is empty for a model with no window. A difference raises CheckFailed.
    """
    if (window := attention_window(model)) is None:
        return []
    if not _are_alike(model, found):
        raise CheckFailed(f"In mlx-lm, mlx/ has lost the attention window of {window:,} tokens.")
    return [passed("mlx attention window", f"the same layers attend to {window:,} tokens")]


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
