"""Finds the part of a running model that takes the probes, by trying the first steps of a pass.

That is the whole model, unless its `forward` needs inputs that only its own processor makes, as
InternVL's and BLIP-2's do. Such a model is checked through the language model inside it.
"""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from weightship.checks.loaded_models import main_inputs, probe_token_ids
from weightship.errors import Error


class _Reached(Exception):
    """Ends a forward pass that has come as far as it had to."""


def probed_part(model: Any, vocab_size: int) -> str:
    """Returns the name of the submodule to run on the probes, which is "" for the whole model.

    The language model is chosen only if the model's own `forward` fails before that has begun to
    compute. `vocab_size` is the number of token ids that the probes may use.
    """
    generators = (
        name
        for name, module in model.named_modules()
        if name and isinstance(module, transformers.PreTrainedModel) and module.can_generate()
        if module.main_input_name == "input_ids"
        if getattr(module.config.get_text_config(), "vocab_size", 0) >= vocab_size > 0
    )
    name = next(generators, None)
    if name is None or (name == "decoder" and model.config.is_encoder_decoder):  # The probes fit.
        return ""
    try:
        inputs = main_inputs(model, probe_token_ids(model, [], vocab_size))
        run_until(model, inputs, model.get_submodule(name))
    except Error:
        raise
    except Exception:  # A model's own code may raise anything for an input that it misses.
        return name
    return ""


def run_until(model: Any, inputs: Mapping[str, Any], part: nn.Module) -> None:
    """Runs the model on `inputs` until it comes to a linear layer within `part`, or to its end."""

    def stop(*_: object) -> None:
        raise _Reached

    layers = (layer for layer in part.modules() if isinstance(layer, nn.Linear | Conv1D))
    hooks = [layer.register_forward_pre_hook(stop) for layer in layers]
    try:
        with torch.no_grad():
            model(**inputs)
    except _Reached:
        pass
    finally:
        for hook in hooks:
            hook.remove()
