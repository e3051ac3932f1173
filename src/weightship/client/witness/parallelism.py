"""Recognises the kinds of parallel training under which one rank cannot run the model alone.

A collective that only one rank enters is matched with the other ranks' next one, which crashes or
hangs the training. So the model is first tried with every collective refused before it starts.
That covers tensor, sequence and expert parallelism, whichever library provides them.
"""

import contextlib
from typing import Any

from torch import distributed, nn
from torch.utils._python_dispatch import TorchDispatchMode

from . import probes
from .undisturbed import undisturbed
from .wrappers import is_sharded

# torch's collectives, and DeepSpeed's own for shared memory, by part of their namespace's name.
_COLLECTIVES = ("c10d", "symm_mem", "deepspeed")


def refuse_split_model(core: nn.Module) -> None:
    """Raises ValueError if recording a witness would need the other ranks."""
    if any(hasattr(parameter, "ds_id") for parameter in core.parameters()):
        raise ValueError("the weights of DeepSpeed's ZeRO-3 cannot be read")
    has_peers = distributed.is_available() and distributed.is_initialized()
    if not has_peers or distributed.get_world_size() == 1:
        return
    # DeepSpeed and Megatron mark each weight of which a rank holds only a part.
    if any(getattr(parameter, "tensor_model_parallel", False) for parameter in core.parameters()):
        raise ValueError("under tensor parallelism, each rank holds only a part of the weights")
    # FSDP marks the modules inside its wrapper, which may be above `core`.
    if is_sharded(core) or hasattr(core, "_is_fsdp_managed_module"):
        return  # Every rank runs the model, so its collectives are matched.
    if name := _first_collective(core):
        raise ValueError(
            f"the model's forward pass needs the other ranks ({name}), as under tensor, sequence "
            "or expert parallelism"
        )


def _first_collective(core: Any) -> str | None:
    """Runs the witness's probes, and returns the collective at which the model was stopped."""
    rows = getattr(core.config.get_text_config(decoder=True), "vocab_size", None)
    texts = range(probes.BUILT_IN_TEXT_TOKENS)
    ids = probes.token_ids(core, texts, rows // 2) if isinstance(rows, int) else []
    guard = _NoCollectives()
    # A model that fails for another reason fails in the same way when it is recorded.
    with undisturbed(core), contextlib.suppress(Exception), guard:
        core(**probes.arguments(core, "forward", probes.main_inputs(core, ids)))
        for method, inputs in probes.tower_inputs(core):
            getattr(core, method)(**probes.arguments(core, method, inputs))
    return guard.refused


class _NoCollectives(TorchDispatchMode):
    """Raises in place of any collective of this thread, before anything is sent."""

    supports_higher_order_operators = True  # Such as flex attention.
    refused: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(part in func.namespace for part in _COLLECTIVES):
            self.refused = self.refused or func.name()
            raise RuntimeError(f"{func.name()} would wait for the other ranks")
        return func(*args, **(kwargs or {}))
