"""Batches sequences for the metrics, and reports how far a scoring has got.

Sequences of similar length share a forward pass, so that a streamed model is read less often.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from weightship.interrupts import stop_if_interrupted
from weightship.progress import Ticker

BATCH_TOKENS = 2048

Item = TypeVar("Item")

_log = logging.getLogger(__name__)


def batch_by_length(lengths: Sequence[int], max_tokens: int = BATCH_TOKENS) -> Iterator[list[int]]:
    """Groups the indices of sequences into batches, the longest sequences first.

    A batch, once padded, has at most `max_tokens` tokens, unless it is a single sequence. Progress
    is logged as the batches are taken.
    """
    groups: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if not groups or (len(groups[-1]) + 1) * lengths[groups[-1][0]] > max_tokens:
            groups.append([])
        groups[-1].append(index)
    return with_progress(groups, len(groups))


def batched_logits(
    module: Any, tokenizer: Any, encoded: Sequence[Mapping[str, Any]]
) -> Iterator[tuple[int, Any]]:
    """Runs a classifier on tokenized texts, and yields each text's index and logits in any order.

    Logits that are given for each token may end with those of padding.
    """
    # A decoder finds a text's last token by the config's pad id. If the tokenizer pads with
    # another id, each text is run alone.
    pad_id = getattr(module.config.get_text_config(), "pad_token_id", None)
    can_pad = pad_id is not None and pad_id == tokenizer.pad_token_id
    lengths = [len(each["input_ids"]) for each in encoded]
    for batch in batch_by_length(lengths, BATCH_TOKENS * can_pad):
        given = tokenizer.pad(
            [encoded[n] for n in batch], padding=can_pad, padding_side="right", return_tensors="pt"
        )
        logits = checked_finite(module(**given.to(module.device)).logits)
        yield from zip(batch, logits.cpu(), strict=True)


def checked_finite(output: Any) -> Any:
    """Returns a model's output tensor, or raises ArithmeticError if it has a NaN or an infinity."""
    if not output.isfinite().all():
        raise ArithmeticError("its outputs are not finite")
    return output


def with_progress(items: Iterable[Item], count: int) -> Iterator[Item]:
    """Yields `items`, and logs every three seconds what share of their `count` is done.

    Before each item, it raises an exception if a Ctrl-C or SIGTERM has arrived that must stop the
    run.
    """
    ticker = Ticker()
    for done, item in enumerate(items):
        stop_if_interrupted()
        if ticker.is_due():
            _log.info("Scoring: %d%%", 100 * done / count)
        yield item


def input_length(module: Any, tokenizer: Any, max_length: int) -> int:
    """Returns `max_length`, or the limit of a classifier or of its tokenizer if that is smaller."""
    return min(context_length(module, max_length), tokenizer.model_max_length)


def context_length(module: Any, max_length: int) -> int:
    """Returns `max_length`, or the model's `max_position_embeddings` if that is smaller."""
    config = module.config.get_text_config(decoder=True)
    positions = getattr(config, "max_position_embeddings", None)
    return (
        min(max_length, positions) if isinstance(positions, int) and positions > 1 else max_length
    )
