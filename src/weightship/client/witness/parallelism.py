"""Recognises the kinds of parallel training under which one rank cannot run the model alone."""

from torch import nn


def refuse_split_model(core: nn.Module) -> None:
    """Raises ValueError if recording a witness would need the other ranks."""
    if any(hasattr(parameter, "ds_id") for parameter in core.parameters()):
        raise ValueError("the weights of DeepSpeed's ZeRO-3 cannot be read")
