"""Runs a model in its own dtype, and names the module in which its values stop being finite."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from weightship.client.witness.passes import float_tensors_in
from weightship.inference.on_disk import OnDisk

_aten = torch.ops.aten
_PRODUCTS = (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm, _aten.convolution)


@dataclass(frozen=True)
class OverflowReport:
    """Whether and where the values of one forward pass stopped being finite.

    Attributes:
        overflow: The name of the module at fault. None if the model's output is finite.
        largest: The largest finite magnitude that a module returned in float16.
    """

    overflow: str | None
    largest: float


def is_finite(output: Any) -> bool:
    """Tells whether a model's output shows no overflow, that is, no NaN or infinity.

    If it has logits, only those count, and minus infinity is allowed beside finite logits, since it
    just bans a token.
    """
    if (logits := getattr(output, "logits", None)) is not None:
        return bool(logits.amax(-1).isfinite().all())
    return all(values.isfinite().all() for values in float_tensors_in(output))


def run_watching_overflow(model: Any, method: str, arguments: Mapping[str, Any]) -> OverflowReport:
    """Calls one of the model's methods, and reports where its values first overflow, if they do.

    An overflow counts only if the final output is not finite. Products in float16 are summed in
    float32, as on a GPU.
    """
    tracker = _OverflowTracker()
    with _tracking_modules(model, tracker), _Float32Sums():
        output = getattr(model, method)(**arguments)
    if is_finite(output):
        return OverflowReport(None, tracker.largest)
    return OverflowReport(tracker.overflow or f"{type(model).__name__}.{method}", tracker.largest)


@dataclass
class _OverflowTracker:
    """Follows the values of one forward pass from module to module, by hooks.

    Attributes:
        running: The names of the modules that have not yet returned, with the innermost last.
        overflow: The module in which the values first stopped being finite.
        largest: The largest finite magnitude that a module has returned in float16.
    """

    running: list[str] = field(default_factory=lambda: [""])
    overflow: str | None = None
    largest: float = 0.0

    def enter(self, name: str, _: Any, arguments: Any) -> None:
        """Notes that the module `name` starts to run, as a forward pre-hook.

        If its input is the first value that is not finite, the module that called it is recorded as
        the place of the overflow.
        """
        # What reaches a module was computed by the one around it, as an MLP's gate times up is.
        if self.overflow is None and not math.isfinite(_largest_magnitude(arguments)):
            self.overflow = self.running[-1]
        self.running.append(name)

    def leave(self, name: str, _: Any, __: Any, output: Any) -> None:
        """Notes that the module `name` has returned, as a forward hook.

        If its output is the first that is not finite, it is recorded as the place of the overflow.
        A finite output clears an overflow inside this module, and updates the largest float16 value
        seen.
        """
        self.running.pop()
        magnitude = _largest_magnitude(output)
        if not math.isfinite(magnitude):
            self.overflow = name if self.overflow is None else self.overflow
            return
        if self.overflow and f"{self.overflow}.".startswith(f"{name}."):
            self.overflow = None  # The module has dealt with it, as T5's blocks do by clamping.
        if any(values.dtype == torch.float16 for values in _hidden_states(output)):
            self.largest = max(self.largest, magnitude)


def _hidden_states(values: Any) -> list[torch.Tensor]:
    """Returns the first float tensor among a module's inputs or outputs, as a list of one or none.

    Later tensors may be masks. A weight on disk or an empty tensor gives an empty list.
    """
    first = next(float_tensors_in(values), None)
    return [] if first is None or isinstance(first, OnDisk) or not first.numel() else [first]


def _largest_magnitude(values: Any) -> float:
    """Returns the largest absolute value in the first float tensor among `values`.

    It is 0 if there is no such tensor, or if that tensor is empty or a weight on disk.
    """
    return next((float(each.abs().max()) for each in _hidden_states(values)), 0.0)


@contextlib.contextmanager
def _tracking_modules(model: Any, tracker: _OverflowTracker) -> Iterator[None]:
    """Hooks the tracker into every submodule of the model, for the length of the block."""
    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if name:
                entering, leaving = (
                    functools.partial(f, name) for f in (tracker.enter, tracker.leave)
                )
                stack.enter_context(module.register_forward_pre_hook(entering))
                stack.enter_context(module.register_forward_hook(leaving))
        yield


class _Float32Sums(TorchDispatchMode):
    """Sums float16 products in float32 and rounds the result once, as a GPU does.

    torch's own float16 products are many times slower on most CPUs.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Runs a torch operation, computing a float16 product in float32 and rounding it back."""
        if not (func.overloadpacket in _PRODUCTS and args[0].dtype == torch.float16):
            return func(*args, **(kwargs or {}))
        wider = tree_map_only(torch.Tensor, torch.Tensor.float, args)
        return func(*wider, **(kwargs or {})).half()
