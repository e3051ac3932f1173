"""Keeps the recording of a witness from harming the training that it interrupts.

There are two dangers. Running the model may leave traces, in modes, random states and caches;
`undisturbed` puts those back. And a collective that only one rank enters is matched with the other
ranks' next one, which crashes or hangs the training. So `refuse_split_model` first tries the model
with every collective refused before it starts. That covers tensor, sequence and expert parallelism,
whichever library provides them.
"""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import distributed, nn
from torch.utils._python_dispatch import TorchDispatchMode

from . import probes
from .wrappers import four_bit_state, is_sharded, reshard

# torch's collectives, and DeepSpeed's own for shared memory, by part of their namespace's name.
_COLLECTIVES = ("c10d", "symm_mem", "deepspeed")


def refuse_split_model(hf_model: nn.Module) -> None:
    """Raises ValueError if the model is split over ranks so that no witness can be recorded.

    That is so under DeepSpeed's ZeRO-3, and under tensor, sequence or expert parallelism, which may
    take a trial forward pass to detect. FSDP is accepted, since every rank takes part in the
    recording there.
    """
    if any(hasattr(parameter, "ds_id") for parameter in hf_model.parameters()):
        raise ValueError("the weights of DeepSpeed's ZeRO-3 cannot be read")
    has_peers = distributed.is_available() and distributed.is_initialized()
    if not has_peers or distributed.get_world_size() == 1:
        return
    # DeepSpeed and Megatron mark each weight of which a rank holds only a part.
    if any(
        getattr(parameter, "tensor_model_parallel", False) for parameter in hf_model.parameters()
    ):
        raise ValueError("under tensor parallelism, each rank holds only a part of the weights")
    # FSDP marks the modules inside its wrapper, which may be above `hf_model`.
    if is_sharded(hf_model) or hasattr(hf_model, "_is_fsdp_managed_module"):
        return  # Every rank runs the model, so its collectives are matched.
    if name := _first_collective(hf_model):
        raise ValueError(
            f"the model's forward pass needs the other ranks ({name}), as under tensor, sequence "
            "or expert parallelism"
        )


@contextlib.contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Prepares a model in training for test passes in the `with` block, and restores it after.

    Gradients and torch.compile are off, and modules are in evaluation mode. 4-bit modules are put
    in training mode instead, since bitsandbytes may repack them for good once evaluated. Afterwards
    the modes, the random states and RoPE's caches are put back, and weights that FSDP2 gathered are
    freed.
    """
    devices = {p.device for p in model.parameters() if p.device.type not in ("cpu", "meta")}
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices:
            library = torch.get_device_module(device)
            stack.callback(library.set_rng_state, library.get_rng_state(device), device)
        for module in model.modules():
            stack.callback(vars(module).update, training=module.training)
            # On some processors, bitsandbytes repacks a weight for good once it is evaluated.
            module.training = four_bit_state(module) is not None
            if any(key.endswith("inv_freq") for key in module._buffers):
                # Dynamic RoPE remembers the longest sequence, and a short one makes it forget.
                stack.callback(module._buffers.update, dict(module._buffers))
                stack.callback(vars(module).update, _numeric_attributes(module))
        stack.callback(reshard, model)
        stack.enter_context(torch.no_grad())
        if any(map(_is_compiled, model.modules())):  # A probe's shape would be compiled anew.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextlib.contextmanager
def preserve_tokenizer_limits(tokenizer: Any) -> Iterator[None]:
    """Restores a tokenizer's truncation and padding after the `with` block.

    Encoding a text resets both, and the tokenizer would then be saved without them.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    with contextlib.ExitStack() as stack:
        if backend is not None and backend.truncation:
            stack.callback(backend.enable_truncation, **backend.truncation)
        if backend is not None and backend.padding:
            stack.callback(backend.enable_padding, **backend.padding)
        yield


def _first_collective(hf_model: Any) -> str | None:
    """Runs the model on test inputs, and returns the name of the first collective op it tries.

    The op, such as an all-reduce, is blocked before it sends anything. Returns None if the model
    finishes, or fails, without trying one.
    """
    rows = getattr(hf_model.config.get_text_config(decoder=True), "vocab_size", None)
    texts = range(probes.BUILT_IN_TEXT_TOKENS)
    ids = probes.token_ids(hf_model, texts, rows // 2) if isinstance(rows, int) else []
    guard = _NoCollectives()
    # A model that fails for another reason fails in the same way when it is recorded.
    with undisturbed(hf_model), contextlib.suppress(Exception), guard:
        hf_model(**probes.build_arguments(hf_model, "forward", probes.main_inputs(hf_model, ids)))
        for method, inputs in probes.tower_inputs(hf_model):
            getattr(hf_model, method)(**probes.build_arguments(hf_model, method, inputs))
    return guard.refused


class _NoCollectives(TorchDispatchMode):
    """A dispatch mode that raises in place of any collective of this thread, before data is sent.

    Attributes:
        refused: The name of the first collective that was tried, if any.
    """

    supports_higher_order_operators = True  # Such as flex attention.
    refused: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Runs the torch op `func`, or raises RuntimeError if it is a collective, as all-reduce is.

        The first such op's name is kept in `self.refused`.
        """
        if any(part in func.namespace for part in _COLLECTIVES):
            self.refused = self.refused or func.name()
            raise RuntimeError(f"{func.name()} would wait for the other ranks")
        return func(*args, **(kwargs or {}))


def _numeric_attributes(module: nn.Module) -> dict[str, object]:
    """Returns a module's plain attributes that are numbers or tensors, such as a cached length."""
    kinds = (int, float, torch.Tensor)
    return {key: value for key, value in vars(module).items() if isinstance(value, kinds)}


def _is_compiled(module: nn.Module) -> bool:
    """Tells whether a module is wrapped by `torch.compile`, or was compiled in place."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None
