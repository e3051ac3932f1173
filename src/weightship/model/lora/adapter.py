"""An adapter: its tensors and its checked settings."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weightship.model.lora.pattern_index import PatternIndex
from weightship.tensors.lazy import Tensor

PATTERN_FIELDS = ("rank_pattern", "alpha_pattern")
FACTORS = (".lora_A.weight", ".lora_B.weight", ".lora_embedding_A", ".lora_embedding_B")


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter.

    Attributes:
        config: The content of adapter_config.json.
        tensors: Named as PEFT saves them, without `base_model.model.`.
        weight: Multiplies every module's scale.
    """

    label: str
    config: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    weight: float = 1.0

    def modules(self, *suffixes: str) -> list[str]:
        """The modules that have a tensor with one of these endings."""
        found = (k.removesuffix(s) for k in self.tensors for s in suffixes if k.endswith(s))
        return list(dict.fromkeys(found))

    def saved(self) -> dict[str, Tensor]:
        """The tensors that replace the base's, as opposed to updating them."""
        own = re.compile(r"\.(lora_|trainable_tokens_)")
        return {key: tensor for key, tensor in self.tensors.items() if not own.search(key)}

    def rank(self, module: str) -> int:
        return self._setting("rank_pattern", module, self.config["r"])

    def scale(self, module: str) -> float:
        alpha = self._setting("alpha_pattern", module, self.config["lora_alpha"])
        rank = self.rank(module)
        return self.weight * alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def matches(self, field: str, module: str) -> dict[str, Any]:
        """The entries of `rank_pattern` or `alpha_pattern` that apply to a module, in order."""
        return {key: self.config[field][key] for key in self._indices[field].matching(module)}

    @functools.cached_property
    def _indices(self) -> dict[str, PatternIndex]:
        return {field: PatternIndex(self.config.get(field) or ()) for field in PATTERN_FIELDS}

    def _setting(self, field: str, module: str, default: Any) -> Any:
        # As in PEFT, the first pattern that matches wins, not the most specific.
        return next(iter(self.matches(field, module).values()), default)
