"""Runs a decoder on a batch of sequences, and gives its logits a few positions at a time."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

MAX_LOGITS = 1 << 24


def logits_in_chunks(
    module: Any, sequences: Sequence[list[int]], is_wanted: Sequence[list[bool]]
) -> Iterator[tuple[list[list[int]], torch.Tensor]]:
    """Runs a decoder once on `sequences`, and yields its logits after each token that is wanted.

    Each chunk is a list of [sequence, position], in order, and a row of logits for each. The head
    sees one chunk at a time, since all logits at once would take gigabytes.
    """

    def padded(rows: Sequence[list[Any]]) -> torch.Tensor:
        """Pads `rows` with zeros to one length, as a tensor on the model's device."""
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(module.device)

    ids, mask = padded(sequences), padded([[1] * len(each) for each in sequences])
    step = max(MAX_LOGITS // module.config.get_text_config(decoder=True).vocab_size, 1)
    with _caching_hidden_states(module):
        for chunk in padded(is_wanted).nonzero().split(step):
            yield chunk.tolist(), _logits_at(module, ids, mask, *chunk.T)


def _logits_at(
    module: Any, ids: torch.Tensor, mask: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor
) -> torch.Tensor:
    """Runs the model on the batch `ids`, and returns the logits at each (`rows[n]`, `columns[n]`).

    It calls the model's own forward, which may scale or cap what its head gives. To save memory, a
    hook passes only those positions' hidden states to the head, where the head's input allows that.
    """
    is_narrowed = False

    def narrow(_: Any, arguments: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        """Cuts the head's input down to the wanted positions, if it has one row for each token."""
        nonlocal is_narrowed
        is_narrowed = arguments[0].shape[:-1] == ids.shape
        return (arguments[0][rows, columns][None], *arguments[1:]) if is_narrowed else arguments

    head = module.get_output_embeddings()
    with head.register_forward_pre_hook(narrow) if head else contextlib.nullcontext():
        logits = module(input_ids=ids, attention_mask=mask, use_cache=False).logits
    return logits[0] if is_narrowed else logits[rows, columns]


@contextlib.contextmanager
def _caching_hidden_states(module: Any) -> Iterator[None]:
    """Makes the layers below the head run only once within the block, and then repeat that result.

    So a forward pass can be repeated on the same batch for other positions at little cost. It does
    nothing for a model with no separate `base_model`.
    """
    body = module.base_model
    if body is module:
        yield
        return
    forward = body.forward
    results: list[Any] = []

    @functools.wraps(forward)
    def first_result(*arguments: Any, **options: Any) -> Any:
        """Runs the layers below the head on the first call, and returns that result every time."""
        if not results:
            results.append(forward(*arguments, **options))
        return results[0]

    body.forward = first_result
    try:
        yield
    finally:
        del body.forward
