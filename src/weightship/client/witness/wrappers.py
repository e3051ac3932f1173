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
    return "_fsdp_wrapped_module" in module._modules


def is_sharded(model: nn.Module) -> bool:
    """Whether reading or running the model takes every rank."""
    return any(map(_is_unit, model.modules())) or any(
        hasattr(parameter, "full_tensor") for parameter in model.parameters()
    )


def reshard(model: nn.Module) -> None:
    """FSDP2 keeps some weights gathered after a forward pass, for a backward pass to free."""
    for module in model.modules():
        if hasattr(type(module), "reshard"):
            module.reshard()  # type: ignore[operator]


@contextlib.contextmanager
def errors_held_back(model: nn.Module) -> Iterator[None]:
    """Raises the first error of a forward pass only at the end.

    FSDP cleans up after a unit that returns, and is unusable after one that raises.
    """
    errors: list[Exception] = []

    def guarded(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return None if errors else forward(*args, **kwargs)
        except Exception as error:
            errors.append(error)
            return None

    units: list[Any] = [m._modules.get(_INNER[0], m) for m in model.modules() if _is_unit(m)]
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


def _is_unit(module: nn.Module) -> bool:
    return is_fsdp1(module) or hasattr(type(module), "reshard")


@contextlib.contextmanager
def unwrapped(module: Any) -> Iterator[Any]:
    """The module inside its wrappers. Meanwhile, what FSDP1 has flattened there is whole."""
    with contextlib.ExitStack() as stack:
        while inner := next((name for name in _INNER if name in module._modules), None):
            if is_fsdp1(module):
                stack.enter_context(
                    module.summon_full_params(module, recurse=False, writeback=False)
                )
            module = module._modules[inner]
        yield module


def whole(tensor: Any) -> torch.Tensor:
    """Gathers what FSDP2 or tensor parallelism has spread over the ranks."""
    if hasattr(tensor, "full_tensor"):
        return tensor.to(tensor.device_mesh.device_type).full_tensor()
    return tensor


def copied(module: Any, convert: Callable[[Any, torch.Tensor], torch.Tensor]) -> Any:
    """A module's twin in evaluation mode, with no hooks and no wrappers.

    `convert` is given each module and each of its tensors, and returns the twin's.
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
            return convert(holder, copy.deepcopy(tensor) if is_freed_soon else tensor)

        for key in ("_parameters", "_buffers"):
            vars(twin)[key] = {
                name: tensor if tensor is None else own(inner, tensor)
                for name, tensor in vars(inner)[key].items()
            }
        vars(twin)["_modules"] = {
            name: child if child is None else copied(child, own)
            for name, child in inner._modules.items()
        }
    twin.training = False
    return twin


def four_bit_state(module: nn.Module) -> Any:
    """What bitsandbytes keeps beside a 4-bit weight. Under FSDP, only the module still has it."""
    weight = module._parameters.get("weight")
    return getattr(weight, "quant_state", None) or vars(module).get("quant_state")


def int8_scales(module: Any) -> torch.Tensor:
    """Returns each row's scale, which bitsandbytes moves to the module in its first pass."""
    return module.weight.SCB if module.state.SCB is None else module.state.SCB


def is_quantised(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    is_narrow = weight is not None and (
        weight.element_size() == 1 or "torchao" in str(type(weight))
    )
    return is_narrow or four_bit_state(module) is not None or "qweight" in module._buffers


def dequantised(module: Any) -> torch.Tensor:
    """By the library that quantised it, as (outputs, inputs)."""
    library = sys.modules.get("bitsandbytes")
    state = four_bit_state(module)
    if library and state and not getattr(state, "packing_format_for_cpu", False):
        return library.functional.dequantize_4bit(module.weight.data, state).view(state.shape)
    if library and isinstance(module, library.nn.Linear8bitLt):
        return library.functional.int8_vectorwise_dequant(module.weight.data, int8_scales(module))
    raise ValueError(f"the quantised weights of a {type(module).__name__} cannot be read")
