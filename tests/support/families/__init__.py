"""Tiny models of the most used families, saved as their makers publish them, and their fine-tunes.

    base = families.save_base(tmp_path / "base", "qwen3_5")
    live = families.save_lora(tmp_path / "adapter", base)
    live = families.save_full(tmp_path / "checkpoint", base)

The weights are random. The config's keys, the tensors' names and layout, the kind of tokenizer, its
special tokens and the chat template are those of the published model.
"""

from .catalogue import FAMILIES
from .saving import save_base
from .tuning import adapt_everything, load, save_full, save_lora

__all__ = ["FAMILIES", "adapt_everything", "load", "save_base", "save_full", "save_lora"]
