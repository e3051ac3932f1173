"""Caps a GGUF file's context where llama.cpp would lose the model's window or its LongRoPE.

Up to the window's length, a layer with a sliding window or with chunks attends to every token. So a
runtime that ignores the window is right up to there, and wrong beyond. llama-server and Ollama
never exceed the context length that the file states. `file_checks.py` asks llama.cpp what it really
does, so a model that is missing from the table here is stopped.

LongRoPE has one set of factors for short texts, and one for long ones. llama.cpp takes the second
for every text once its context is long. So the file has the short ones alone, and is capped where
they end.

The worker of that check imports this module, which therefore imports transformers only on use.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from weightship.checkpoints.files.known_names import CONFIG
from weightship.inference.decoding import decoder_logits
from weightship.model.libraries import torch_lock
from weightship.model.model import Model
from weightship.targets.target import Reference

if TYPE_CHECKING:
    import numpy as np

# A window can be thousands of tokens long. Cut to this length, it is passed within a few tokens.
SHORT_WINDOW = 8

# By the language model's `model_type`: the window that llama.cpp uses whatever the file says.
_FIXED_WINDOWS: dict[str, int | None] = {
    "llama4_text": 8192,
    **dict.fromkeys(("mistral", "mixtral", "ministral", "ministral3", "phi3", "phimoe")),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen2_vl_text", "qwen2_5_vl_text")),
    **dict.fromkeys(("qwen3", "qwen3_moe", "smollm3", "starcoder2", "dots1")),
}


@torch_lock()
def window_of(model: Model) -> int | None:
    """Returns the model's `attention_window`, from any thread."""
    from weightship.model.architecture import attention_window

    return attention_window(model)


@torch_lock()
def context_cap(model: Model) -> int | None:
    """Returns the most tokens for which llama.cpp attends as the model does, or None for any."""
    from weightship.model.architecture import long_rope_start

    return min(filter(None, (_window_cap(model), long_rope_start(model))), default=None)


@torch_lock()
def describe_cap(model: Model) -> str | None:
    """Returns a sentence on the cap on the model's context, or None if there is no cap."""
    cap = context_cap(model)
    if cap is None:
        return None
    if cap == _window_cap(model):
        why = f"does not keep to this model's attention window of {window_of(model):,} tokens"
    else:
        why = "cannot change to LongRoPE's long factors as a text grows"
    return (
        f"The GGUF files take at most {cap:,} tokens, since llama.cpp {why}, and would answer "
        "wrongly beyond."
    )


def shared_length(one: int | None, other: int | None) -> int | None:
    """Returns up to how many tokens two attention windows act alike, or None if they always do.

    A window of None is no window.
    """
    return None if one == other else min(filter(None, (one, other)))


@torch_lock()
def short_window_logits(reference: Reference, ids: list[int]) -> "np.ndarray":
    """Returns the saved model's logits for each of `ids`, with its window cut to `SHORT_WINDOW`."""
    from weightship.model.architecture import text_config_json

    saved = reference.saved()
    shortened = saved.model.patched(
        CONFIG,
        lambda config: text_config_json(saved.model, config).update(sliding_window=SHORT_WINDOW),
    )
    return decoder_logits(replace(saved, model=shortened), [ids], range(len(ids)))[0]


def _window_cap(model: Model) -> int | None:
    """Returns up to how many tokens llama.cpp keeps to the model's window, or None for any."""
    from weightship.model.architecture import text_config

    window = window_of(model)
    if window is None:
        return None
    return shared_length(window, _FIXED_WINDOWS.get(text_config(model).model_type, window))
