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

from weightship.client.witness.passes import floats_in
from weightship.inference.on_disk import OnDisk

_aten = torch.ops.aten
_PRODUCTS = (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm, _aten.convolution)


@dataclass(frozen=True)
class Outcome:
    """What one forward pass showed.

    Attributes:
        overflow: Where the values stopped being finite. None if the model's output is finite.
        largest: The largest finite magnitude that a module returned in float16.
    """

    overflow: str | None
    largest: float


def is_finite(output: Any) -> bool:
    """Tells whether a model's output is usable. A logit of minus infinity only bans its token."""
    if (logits := getattr(output, "logits", None)) is not None:
        return bool(logits.amax(-1).isfinite().all())
    return all(values.isfinite().all() for values in floats_in(output))


def watched_pass(model: Any, method: str, arguments: Mapping[str, Any]) -> Outcome:
    """Calls one of the model's methods, and follows the values from module to module."""
    watch = _Watch()
    with _hooked(model, watch), _Float32Sums():
        output = getattr(model, method)(**arguments)
    if is_finite(output):
        return Outcome(None, watch.largest)
    return Outcome(watch.overflow or f"{type(model).__name__}.{method}", watch.largest)


@dataclass
class _Watch:
    """The state of a pass. `running` has the names of the modules that have not yet returned."""

    running: list[str] = field(default_factory=lambda: [""])
    overflow: str | None = None
    largest: float = 0.0

    def enter(self, name: str, _: Any, arguments: Any) -> None:
        # What reaches a module was computed by the one around it, as an MLP's gate times up is.
        if self.overflow is None and not math.isfinite(_magnitude(arguments)):
            self.overflow = self.running[-1]
        self.running.append(name)

    def leave(self, name: str, _: Any, __: Any, output: Any) -> None:
        self.running.pop()
        magnitude = _magnitude(output)
        if not math.isfinite(magnitude):
            self.overflow = name if self.overflow is None else self.overflow
            return
        if self.overflow and f"{self.overflow}.".startswith(f"{name}."):
            self.overflow = None  # The module has dealt with it, as T5's blocks do by clamping.
        if any(values.dtype == torch.float16 for values in _hidden_states(output)):
            self.largest = max(self.largest, magnitude)


def _hidden_states(values: Any) -> list[torch.Tensor]:
    """Returns the first tensor of floats, if there is one. Later ones may be masks."""
    first = next(floats_in(values), None)
    return [] if first is None or isinstance(first, OnDisk) or not first.numel() else [first]


def _magnitude(values: Any) -> float:
    return next((float(each.abs().max()) for each in _hidden_states(values)), 0.0)


@contextlib.contextmanager
def _hooked(model: Any, watch: _Watch) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if name:
                entering, leaving = (functools.partial(f, name) for f in (watch.enter, watch.leave))
                stack.enter_context(module.register_forward_pre_hook(entering))
                stack.enter_context(module.register_forward_hook(leaving))
        yield


class _Float32Sums(TorchDispatchMode):
    """Sums float16 products in float32 and rounds the result once, as a GPU does.

    torch's own float16 products are many times slower on most CPUs.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.overloadpacket in _PRODUCTS and args[0].dtype == torch.float16):
            return func(*args, **(kwargs or {}))
        wider = tree_map_only(torch.Tensor, torch.Tensor.float, args)
        return func(*wider, **(kwargs or {})).half()
