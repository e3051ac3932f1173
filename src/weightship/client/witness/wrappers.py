"""Sees through what training puts around modules and weights: FSDP, compilation, quantisation."""

import contextlib
import copy
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

_INNER = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")


def is_fsdp1(module: nn.Module) -> bool:
    """Tells whether a module is a wrapper of FSDP1, the class FullyShardedDataParallel."""
    return "_fsdp_wrapped_module" in module._modules


def is_sharded(model: nn.Module) -> bool:
    """Tells whether the model's weights are spread over ranks, by FSDP or as DTensors.

    Reading or running such a model takes every rank.
    """
    return any(map(_is_fsdp_unit, model.modules())) or any(
        hasattr(parameter, "full_tensor") for parameter in model.parameters()
    )


def reshard(model: nn.Module) -> None:
    """Frees the full weights that FSDP2 has gathered and would keep until a backward pass."""
    for module in model.modules():
        if hasattr(type(module), "reshard"):
            module.reshard()  # type: ignore[operator]


@contextlib.contextmanager
def defer_forward_errors(model: nn.Module) -> Iterator[None]:
    """Holds back the first error in an FSDP-wrapped forward pass until the `with` block ends.

    FSDP cleans up after a module that returns, and is unusable after one that raises. So the
    failing module, and those called after it, return None instead.
    """
    errors: list[Exception] = []

    def guarded(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls `forward`, or returns None if it raises or an earlier call has raised.

        The error is stored in `errors`.
        """
        try:
            return None if errors else forward(*args, **kwargs)
        except Exception as error:
            errors.append(error)
            return None

    units: list[Any] = [m._modules.get(_INNER[0], m) for m in model.modules() if _is_fsdp_unit(m)]
    with contextlib.ExitStack() as stack:
        for unit in units:
            if "forward" in vars(unit):
                stack.callback(vars(unit).update, forward=unit.forward)
            else:
                stack.callback(vars(unit).pop, "forward")
            vars(unit)["forward"] = functools.partial(guarded, unit.forward)
        yield
    if errors:
        raise errors[0]


def _is_fsdp_unit(module: nn.Module) -> bool:
    """Tells whether FSDP1 or FSDP2 gathers and frees this module's weights as one unit."""
    return is_fsdp1(module) or hasattr(type(module), "reshard")


@contextlib.contextmanager
def unwrapped(module: Any) -> Iterator[Any]:
    """Yields the module inside the wrappers of FSDP1, activation checkpointing and torch.compile.

    Within the `with` block, the parameters that those FSDP1 wrappers have flattened are whole.
    """
    with contextlib.ExitStack() as stack:
        while inner := next((name for name in _INNER if name in module._modules), None):
            if is_fsdp1(module):
                stack.enter_context(
                    module.summon_full_params(module, recurse=False, writeback=False)
                )
            module = module._modules[inner]
        yield module


def gather_tensor(tensor: Any) -> torch.Tensor:
    """Returns the whole of a tensor that FSDP2 or tensor parallelism has spread over the ranks.

    Any other tensor is returned as it is.
    """
    if hasattr(tensor, "full_tensor"):
        return tensor.to(tensor.device_mesh.device_type).full_tensor()
    return tensor


def copy_module(module: Any, convert: Callable[[Any, torch.Tensor], torch.Tensor]) -> Any:
    """Returns a copy of a module in evaluation mode, without hooks or wrappers such as FSDP's.

    `convert(submodule, tensor)` is called for each parameter and buffer, and returns the tensor for
    the copy.
    """
    is_freed_soon = is_fsdp1(module)
    with unwrapped(module) as inner:
        twin = object.__new__(type(inner))
        for key, value in vars(inner).items():
            if key.endswith(("_hooks", "_cache")) and isinstance(value, dict):
                vars(twin)[key] = OrderedDict()
            elif key not in ("forward", "_compiled_call_impl"):  # Those run the original.
                vars(twin)[key] = value

        def own(holder: Any, tensor: torch.Tensor) -> torch.Tensor:
            """Returns `convert(holder, tensor)`, on a copy of the tensor if FSDP1 will free it."""
            return convert(holder, copy.deepcopy(tensor) if is_freed_soon else tensor)

        for key in ("_parameters", "_buffers"):
            vars(twin)[key] = {
                name: tensor if tensor is None else own(inner, tensor)
                for name, tensor in vars(inner)[key].items()
            }
        vars(twin)["_modules"] = {
            name: child if child is None else copy_module(child, own)
            for name, child in inner._modules.items()
        }
    twin.training = False
    return twin


def four_bit_state(module: nn.Module) -> Any:
    """Returns bitsandbytes' `quant_state` of a module's 4-bit weight, or None if it has none.

    Under FSDP, only the module still has that state, and the weight does not.
    """
    weight = module._parameters.get("weight")
    return getattr(weight, "quant_state", None) or vars(module).get("quant_state")


def int8_scales(module: Any) -> torch.Tensor:
    """Returns the per-row scales of a bitsandbytes 8-bit layer's weight.

    They start on the weight, and bitsandbytes moves them to the module in its first forward pass.
    """
    return module.weight.SCB if module.state.SCB is None else module.state.SCB


def is_quantised(module: nn.Module) -> bool:
    """Tells whether a module's weight is quantised, by bitsandbytes or another library.

    The signs are a one-byte dtype, a torchao tensor, a 4-bit `quant_state`, or a `qweight` buffer.
    """
    weight = module._parameters.get("weight")
    is_narrow = weight is not None and (
        weight.element_size() == 1 or "torchao" in str(type(weight))
    )
    return is_narrow or four_bit_state(module) is not None or "qweight" in module._buffers


def dequantise(module: Any) -> torch.Tensor:
    """Returns a module's weight as (outputs, inputs), dequantised by bitsandbytes itself.

    Raises ValueError for another library's weight, and for one that was repacked for the CPU.
    """
    library = sys.modules.get("bitsandbytes")
    state = four_bit_state(module)
    if library and state and not getattr(state, "packing_format_for_cpu", False):
        return library.functional.dequantize_4bit(module.weight.data, state).view(state.shape)
    if library and isinstance(module, library.nn.Linear8bitLt):
        return library.functional.int8_vectorwise_dequant(module.weight.data, int8_scales(module))
    raise ValueError(f"the quantised weights of a {type(module).__name__} cannot be read")
