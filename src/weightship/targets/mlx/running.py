"""Runs a model in mlx-lm with streamed weights: for its logits, or to find where it overflows."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import mlx.core as mx
import numpy as np

from weightship.errors import CheckFailed, first_line
from weightship.inference.predictions import Predictions, last_read, top_tokens
from weightship.release.evidence import Passage
from weightship.targets.mlx.loading import Loaded
from weightship.targets.mlx.streaming import replace_methods, stream_layers


def run_in_float32(
    loaded: Loaded, ids: Sequence[int], doing: str, pool: ThreadPoolExecutor
) -> tuple[np.ndarray, dict[str, float]]:
    """Runs a freshly loaded model on `ids` in float32, and logs its progress as `doing`.

    Returns a row of logits for each id, and the relative error of each of MLX's quantised layers
    against its dequantised weights.
    """
    loaded.model.set_dtype(mx.float32)
    errors = stream_layers(loaded, doing, pool)
    return _logits(loaded.model, ids), errors


def predict(loaded: Loaded, passage: Passage, pool: ThreadPoolExecutor) -> Predictions:
    """Runs a freshly loaded model on a passage in float32, and returns what it predicts.

    mlx-lm's server gives log-probabilities in the model's own 16 bits, which adds to the noise.
    """
    logits, _ = run_in_float32(loaded, passage.token_ids(), "Recording mlx/'s answers", pool)
    rows = logits[last_read(passage)]
    rounded = mx.array(rows).astype(mx.bfloat16)
    logprobs = rounded - mx.logsumexp(rounded, axis=-1, keepdims=True)
    served = np.array(logprobs.astype(mx.float32))
    again = [[(index, float(row[index])) for index, _ in top_tokens(row)] for row in served]
    return Predictions({passage.key: [top_tokens(row) for row in rows]}, again)


def find_overflow(loaded: Loaded, ids: Sequence[int], pool: ThreadPoolExecutor) -> str | None:
    """Runs a freshly loaded model in its stored dtype, and names the first module that overflows.

    Products are summed in float32 and rounded once, as on a GPU. Returns None if the largest logit
    at every position is finite, and "the model" if one is not but no module was seen to overflow.
    """
    stream_layers(loaded, "Running mlx/ in float16", pool)
    running = ["the model"]
    overflows: list[str] = []
    for name, module in loaded.model.named_modules():
        if name and callable(module):
            _watch_for_overflow(module, name, running, overflows)
    if np.isfinite(_logits(loaded.model, ids).max(-1)).all():
        return None
    return next(iter(overflows), running[0])


def _watch_for_overflow(module: Any, name: str, running: list[str], overflows: list[str]) -> None:
    """Patches the MLX `module`, called `name`, to report NaN or infinity in its input or output.

    `running` is the shared stack of the names of the modules being called. A bad output appends
    `name` to `overflows`, and a bad input appends the calling module's name.
    """
    plain = type(module)

    def note(values: Any) -> None:
        """Records the name of the running module if `values` is an array with NaN or infinity."""
        if isinstance(values, mx.array) and not mx.isfinite(values).all():
            overflows.append(running[-1])

    def call(self: Any, *arguments: Any, **options: Any) -> Any:
        """Calls the MLX module, and records NaN or infinity in its first argument or its output."""
        note(next(iter(arguments), None))  # The module around this one computed its input.
        running.append(name)
        note(output := plain.__call__(self, *arguments, **options))
        running.pop()
        return output

    replace_methods(module, __call__=call)


def _logits(model: Any, ids: Sequence[int]) -> np.ndarray:
    """Runs the model in its present dtype, and returns a row of float32 logits for each id.

    Raises CheckFailed if mlx-lm cannot run it.
    """
    # A streamed layer computes its input, which MLX forbids within a compiled function.
    mx.disable_compile()
    try:
        return np.array(model(mx.array([ids]))[0].astype(mx.float32))
    except Exception as error:  # A model's own class may raise anything.
        raise CheckFailed(f"mlx-lm cannot run mlx/: {first_line(error)}") from None
