"""Runs a model on a probe, and samples its output and the hidden states of its blocks.

In 16 bits, rounding adds up over a model's depth until it hides real faults. So in an isolating
pass each block's input is replaced by seeded noise: every block, and all that lies before, between
and after them, is then measured with no rounding but its own.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .probes import Inputs, build_arguments
from .seeds import noise, sample_indices

_ROWS = 16
_COLUMNS = 32
_MAX_SAMPLES = 1024
# Every other row is this small. It shows a norm's epsilon, and the block's own part of the output.
_SMALL = 2.0**-8
_ACTIVATION_MODULES = ("transformers.activations", "torch.nn.modules.activation")


def run_probe(
    call: Callable[..., Any], model: Any, method: str, inputs: Inputs, *, is_isolating: bool
) -> tuple[torch.Tensor, list[dict[str, Any]]]:
    """Runs a model on a test input, and returns its output and any samples of its hidden states.

    Args:
        call: What to call: the method itself, or a wrapper that leads to it.
        model: The transformers model.
        method: "forward", or an encoder's method such as "get_image_features".
        inputs: Token ids or a shape of noise, for each argument's name.
        is_isolating: Feed each transformer block seeded noise in place of its input, so that
            rounding does not add up, and sample what enters and leaves the block.

    Returns:
        The main output as a matrix, and the blocks' samples, which are empty unless `is_isolating`.
    """
    with contextlib.ExitStack() as stack:
        blocks = stack.enter_context(_isolate_blocks(model)) if is_isolating else []
        return _main_output(call(**build_arguments(model, method, inputs)), method), blocks


@contextlib.contextmanager
def _isolate_blocks(model: nn.Module) -> Iterator[list[dict[str, Any]]]:
    """Replaces each transformer block's input with seeded noise, and samples its hidden states.

    Each block is thus measured without the rounding errors of those before it. Yields the list that
    collects up to 1,024 samples of each block's original input and of its output, in the order of
    the calls. That order, unlike the blocks' names, is the same in every version of transformers.
    """
    samples: list[dict[str, Any]] = []

    def keep(name: str, side: str, hidden: torch.Tensor) -> None:
        """Stores a sample of a transformer block's "input" or "output", unless there are 1,024."""
        if len(samples) < _MAX_SAMPLES:
            samples.append(
                {"name": name, "side": side, "values": _sample_hidden_state(hidden, len(samples))}
            )

    def before(name: str, _: nn.Module, args: Any, kwargs: Any) -> Any:
        """Samples the hidden state that enters a transformer block, and replaces it with noise."""
        hidden = args[0] if args else kwargs.get("hidden_states")
        if not _is_hidden_state(hidden):
            return None
        keep(name, "input", hidden)
        forced = noise(f"block {len(samples)}", hidden.shape)
        forced.view(-1, hidden.shape[-1])[1::2] *= _SMALL
        forced = forced.to(hidden.device, hidden.dtype)
        if args:
            return (forced, *args[1:]), kwargs
        return args, kwargs | {"hidden_states": forced}

    def after(name: str, _: nn.Module, __: Any, output: Any) -> None:
        """Samples the hidden state that leaves a transformer block."""
        if _is_hidden_state(hidden := next(float_tensors_in(output), None)):
            keep(name, "output", hidden)  # type: ignore[arg-type]

    with contextlib.ExitStack() as stack:
        for name, block in _named_blocks(model, ""):
            hook = block.register_forward_pre_hook(
                functools.partial(before, name), with_kwargs=True, prepend=True
            )
            stack.callback(hook.remove)
            stack.callback(block.register_forward_hook(functools.partial(after, name)).remove)
        yield samples


def _named_blocks(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Yields (name, module) for each transformer block: each outermost member of a ModuleList."""
    for key, child in module.named_children():
        name = prefix + key
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield name, child
        elif key == "modules_to_save" or key.startswith("_"):  # Wrappers add nothing to a name.
            yield from _named_blocks(child, prefix)
        else:
            yield from _named_blocks(child, f"{name}.")


def _is_hidden_state(value: Any) -> bool:
    """Tells whether a value is a non-empty float tensor of two or more axes, and no DTensor."""
    is_plain = isinstance(value, torch.Tensor) and not hasattr(value, "full_tensor")
    return is_plain and value.is_floating_point() and value.ndim > 1 and value.numel() > 0


def _sample_hidden_state(hidden: torch.Tensor, number: int) -> torch.Tensor:
    """Returns up to 16 rows and 32 columns of a hidden state as float32, seeded by `number`.

    Rows are taken in adjacent pairs, because the noise that blocks are fed is scaled down in every
    other row, and both kinds must be sampled.
    """
    matrix = hidden.reshape(-1, hidden.shape[-1])
    pairs = sample_indices(f"rows {number}", max(len(matrix) // 2, 1), _ROWS // 2)
    rows = [min(2 * pair + odd, len(matrix) - 1) for pair in pairs for odd in (0, 1)]
    columns = sample_indices(f"columns {number}", matrix.shape[1], _COLUMNS)
    return matrix[rows][:, columns].to("cpu", torch.float32)


def float_tensors_in(output: Any) -> Iterator[torch.Tensor]:
    """Yields every float tensor in a model's output, in order, however deeply it is nested."""
    if isinstance(output, torch.Tensor) and output.is_floating_point():
        yield output
    elif isinstance(output, Mapping | tuple | list):
        for value in output.values() if isinstance(output, Mapping) else output:
            yield from float_tensors_in(value)


def _main_output(output: Any, method: str) -> torch.Tensor:
    """Picks the main tensor from a model's `output`, and flattens it to a matrix.

    That is `logits` if `method` is "forward", and `pooler_output` for an image or audio encoder. If
    `output` has no such key, its first float tensor is taken.
    """
    key = "logits" if method == "forward" else "pooler_output"
    wanted = output.get(key) if isinstance(output, Mapping) else None
    answer = next(float_tensors_in([wanted, output]))
    return answer.reshape(-1, answer.shape[-1])


def sample_small_modules(model: nn.Module) -> Iterator[dict[str, Any]]:
    """Yields the model's RoPE frequencies, and its activation functions' values from -4 to 4.

    Each comes as a dict of `name`, `kind` and `values`. An activation that has weights, or works
    along an axis, is skipped. They are measured on their own because, in 16 bits, a transformer
    block's output may hide a change to them.
    """
    points = torch.linspace(-4, 4, 17, dtype=torch.float32, device="cpu")
    for path, module in model.named_modules():
        name = ".".join(part for part in path.split(".") if not part.startswith("_"))
        for key, buffer in module._buffers.items():
            if key.endswith("inv_freq") and "original" not in key and buffer is not None:
                values = buffer.to("cpu", torch.float32).flatten()
                yield {"name": f"{name}.{key}", "kind": "RoPE", "values": values}
        if type(module).__module__ in _ACTIVATION_MODULES and _is_stateless(module):
            forward: Callable[[torch.Tensor], torch.Tensor] = module.forward
            with contextlib.suppress(IndexError, RuntimeError):  # One that works along an axis.
                yield {"name": name, "kind": "activation", "values": forward(points.clone())}


def _is_stateless(module: nn.Module) -> bool:
    """Tells whether a module has neither parameters nor buffers."""
    return not [*module.parameters(), *module.buffers()]
