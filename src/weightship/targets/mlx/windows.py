"""Tells whether mlx-lm keeps to a model's sliding window or chunks, in each layer that has them.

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
from weightship.targets.mlx.runtime import windows_for_config

_WINDOWED = ("sliding_attention", "chunked_attention")


def require_window_kept(model: Model) -> None:
    """Raises InputError if the planned model has a window that mlx-lm would not keep to."""
    window = attention_window(model)
    if window and not _are_alike(model, _windows_in_mlx_lm(model.files[CONFIG].read())):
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
def _windows_in_mlx_lm(config: bytes) -> list[int | None]:
    """Asks a worker for each layer's window. A run plans an export twice, hence the cache."""
    return run_isolated(windows_for_config, config, without=("torch",))
