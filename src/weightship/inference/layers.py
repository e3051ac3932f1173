"""Works on a running model's stack of layers: reports a pass's progress, or cuts the pass short."""

import contextlib
import functools
import logging
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from weightship.cancelling import stop_check
from weightship.progress import Ticker

_log = logging.getLogger(__name__)
_any_pass = Ticker()  # Passes that run at once take turns to report.


def layers_of(model: torch.nn.Module) -> list[Any]:
    """Returns the modules of the model's largest `ModuleList`, which are its layers, if any."""
    lists = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    largest = max(lists, key=lambda each: sum(map(torch.numel, each.parameters())), default=())
    return list(largest)


def report_progress(model: torch.nn.Module, label: str) -> None:
    """Makes each long forward pass of the model log its layer, at most every three seconds."""
    layers, this_pass, stop_if_cancelled = layers_of(model), Ticker(), stop_check()

    def on_layer(number: int, *_: object) -> None:
        """Starts the clock at the first layer, and logs a later one if a report is due."""
        nonlocal this_pass
        stop_if_cancelled()
        if number == 1:
            this_pass = Ticker()
        elif this_pass.is_due() and _any_pass.is_due():
            _log.info("Running %s: layer %d of %d", label, number, len(layers))

    for number, layer in enumerate(layers, 1):
        layer.register_forward_pre_hook(functools.partial(on_layer, number))


@contextlib.contextmanager
def first_layers_only(model: torch.nn.Module, depth: int | None) -> Iterator[None]:
    """Makes the model skip all but its first `depth` layers within the block. None skips none.

    The other layers return what the last of those returned. Unlike removing them, that works
    however the model's code goes through its layers.
    """
    layers = layers_of(model)
    outputs: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        for last in layers[:depth][-1:]:
            keep = last.register_forward_hook(lambda _, __, output: outputs.update(last=output))
            stack.enter_context(keep)
        for layer in layers[depth or len(layers) :]:
            # It must be a method, since compressed-tensors rebinds a module's `forward`.
            skip = types.MethodType(lambda *_, **__: outputs["last"], layer)
            stack.enter_context(mock.patch.object(layer, "forward", skip))
        yield
