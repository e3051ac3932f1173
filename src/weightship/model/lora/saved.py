"""Whole tensors in an adapter: `modules_to_save`, trained biases and resized embeddings."""

from collections.abc import Iterator
from functools import partial

from weightship.checkpoints.keys import plain_name
from weightship.model.lora.adapter import Adapter
from weightship.model.lora.edits import Edit, Layers, tensor_of
from weightship.tensors.lazy import Tensor


def replacements(adapter: Adapter, layers: Layers) -> Iterator[Edit]:
    for key in adapter.saved():
        if target := layers.find(plain_name(key)):
            saved = tensor_of(adapter, key, layers.shape(target))
            # PEFT trains a copy of a module to save; all else it loads into the shared storage.
            is_copy = is_module_to_save(adapter, key)
            shared = not is_copy or bool(adapter.config.get("ensure_weight_tying"))
            yield Edit(target, (key,), "saved in adapter", partial(_replace, saved), shared)


def is_module_to_save(adapter: Adapter, key: str) -> bool:
    return any(f".{name}." in f".{key}" for name in adapter.config.get("modules_to_save") or ())


def _replace(saved: Tensor, _base: Tensor) -> Tensor:
    return saved
