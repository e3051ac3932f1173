"""Finds a decoder's likeliest next tokens at cuts through some texts, and the noise in them.

Targets import this module when they are configured, so it imports torch and NumPy only on use.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from weightship.inference.decoding import logits_at, padded
from weightship.release.evidence import TOP_TOKENS, Passage

if TYPE_CHECKING:
    import numpy as np

# The likeliest tokens at one cut: each one's id and log-probability.
TopTokens = list[tuple[int, float]]


@dataclass(frozen=True)
class Predictions:
    """What a model predicts in some passages.

    Attributes:
        tokens: By a passage's key, the likeliest tokens at each of its cuts.
        again: The same for the first passage, as other arithmetic gives them. It may be empty.
    """

    tokens: Mapping[str, Sequence[TopTokens]]
    again: Sequence[TopTokens] = ()


def top_tokens(logits: "np.ndarray") -> TopTokens:
    """Returns the likeliest tokens of one row of logits."""
    import numpy as np

    ids = np.argpartition(-logits, min(TOP_TOKENS, len(logits) - 1))[:TOP_TOKENS]
    shifted = logits - logits.max()
    logprobs = shifted[ids] - np.log(np.exp(shifted).sum(dtype=np.float64))
    return list(zip(ids.tolist(), logprobs.tolist(), strict=True))


def last_read(passage: Passage) -> list[int]:
    """Returns the index of the token before each cut, whose logits predict the next one."""
    return [tokens - 1 for tokens, _ in passage.cut_lengths()]


def predict(module: Any, passages: Sequence[Passage], *, with_noise: bool) -> Predictions:
    """Runs a transformers decoder on passages of text, in one batch for those of like length.

    `with_noise` adds a copy of the first passage, whose activations are rounded to bfloat16.
    """
    batches: dict[int, list[Passage]] = {}
    for passage in passages:
        batches.setdefault(len(passage.token_ids()).bit_length(), []).append(passage)
    tokens: dict[str, list[TopTokens]] = {}
    again: list[TopTokens] = []
    for batch in batches.values():
        has_copy = with_noise and batch[0] is passages[0]
        rows = [*batch, *batch[:has_copy]]
        inputs = padded([passage.token_ids() for passage in rows])
        kept = sorted({index for passage in batch for index in last_read(passage)})
        with rounding_activations(module, len(rows)) if has_copy else contextlib.nullcontext():
            logits = logits_at(kept, module, inputs)
        found = [
            [top_tokens(row[kept.index(index)]) for index in last_read(passage)]
            for passage, row in zip(rows, logits, strict=True)
        ]
        tokens |= {passage.key: each for passage, each in zip(batch, found, strict=False)}
        again = found[-1] if has_copy else again
    return Predictions(tokens, again)


def predict_after_picture(
    module: Any, passage: Passage, inputs: Mapping[str, Any]
) -> Sequence[TopTokens]:
    """Runs a vision-language model on a processor's `inputs`, and predicts at each cut."""
    return [top_tokens(row) for row in logits_at(last_read(passage), module, inputs)[0]]


@contextlib.contextmanager
def rounding_activations(module: Any, batch_size: int | None = None) -> Iterator[None]:
    """Rounds what each of a float32 model's modules returns to bfloat16, as a server's would be.

    With `batch_size`, only the last row of a batch of that size is rounded. The other rows stay
    exact, and share its pass over the weights.
    """
    import torch

    def round_output(_: Any, __: Any, output: Any) -> Any:
        """Returns a module's output, rounded if it is a tensor of activations."""
        if not (isinstance(output, torch.Tensor) and output.is_floating_point()):
            return output
        if batch_size is None:
            return output.bfloat16().to(output.dtype)
        if output.ndim < 3 or len(output) != batch_size:
            return output
        output = output.clone()
        output[-1] = output[-1].bfloat16()
        return output

    with contextlib.ExitStack() as stack:
        for each in module.modules():
            stack.enter_context(each.register_forward_hook(round_output))
        yield
