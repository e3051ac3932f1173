"""`trainable_token_indices`: some rows of an embedding were trained in full.

The saved rows replace the base's, although PEFT calls their tensor a delta.
"""

from collections.abc import Iterator
from functools import partial

from weightship.errors import InputError
from weightship.model.lora.adapter import Adapter
from weightship.model.lora.edits import Edit, Layers, required_tensor
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import rows_of, stacked

_SUFFIX = ".token_adapter.trainable_tokens_delta"


def edits(adapter: Adapter, layers: Layers) -> Iterator[Edit]:
    """Yields, for each embedding with trainable tokens, an edit that puts in their trained rows.

    The tokens are those of `trainable_token_indices`. A head that is tied to the embedding gets the
    rows too. An embedding is skipped if the base lacks it, or the config lists no ids for it.

    Raises:
        InputError: The rows are missing or have the wrong shape, or the ids are repeated or out of
            range.
    """
    if adapter.config.get("trainable_token_indices") and not adapter.modules(_SUFFIX):
        raise InputError(f"{adapter.label} sets trainable_token_indices, but lacks those rows.")
    for module, target, ids in trained_ids(adapter, layers):
        rows, *rest = layers.shape(target)
        if len(set(ids)) < len(ids) or not all(type(i) is int and 0 <= i < rows for i in ids):
            raise InputError(
                f"{adapter.label}: trainable_token_indices must be distinct ids below {rows}."
            )
        trained = required_tensor(adapter, module + _SUFFIX, (len(ids), *rest))
        apply = partial(_with_rows, ids, trained)
        yield Edit(target, (module + _SUFFIX,), "trainable tokens", apply, through_ties=True)


def trained_ids(adapter: Adapter, layers: Layers) -> Iterator[tuple[str, str, list[int]]]:
    """Yields each module with trainable tokens, the base's name for its weight, and their ids."""
    setting = adapter.config.get("trainable_token_indices")
    for module in adapter.modules(_SUFFIX):
        target, ids = layers.find(f"{module}.weight"), setting
        if isinstance(setting, dict):
            ids = next((ids for name, ids in setting.items() if module.endswith(name)), None)
        if target is not None and isinstance(ids, list):
            yield module, target, ids


def _with_rows(ids: list[int], trained: Tensor, table: Tensor) -> Tensor:
    """Returns `table` as a lazy float32 tensor in which row `ids[i]` is row `i` of `trained`."""
    parts, done = [], 0
    for token, row in sorted((token, row) for row, token in enumerate(ids)):
        parts += [rows_of(table, done, token), rows_of(trained, row, row + 1)]
        done = token + 1
    return stacked([*parts, rows_of(table, done, table.shape[0])], "float32")
