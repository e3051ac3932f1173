"""A PEFT adapter, and for a LoRA the lookup of each module's rank and alpha in its config.

A plan holds adapters, so importing this module loads neither torch nor PEFT.
"""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from weightship.checkpoints.keys import PEFT_PREFIX
from weightship.tensors.lazy import Tensor

PATTERN_FIELDS = ("rank_pattern", "alpha_pattern")
# What follows a module's name in the keys of its low-rank factors. Embeddings have their own pair.
LORA_A, LORA_B = ".lora_A.weight", ".lora_B.weight"
EMBEDDING_A, EMBEDDING_B = ".lora_embedding_A", ".lora_embedding_B"
LINEAR_FACTORS, EMBEDDING_FACTORS = (LORA_A, LORA_B), (EMBEDDING_A, EMBEDDING_B)
FACTORS = (*LINEAR_FACTORS, *EMBEDDING_FACTORS)
_PLAIN_NAME = re.compile(r"[\w.]+")
# A tensor that all layers share, such as VeRA's projections, is saved outside the model's prefix.
_SHARED = re.compile(r"base_model\.(?!model\.)")


@dataclass(frozen=True)
class Adapter:
    """A PEFT adapter: its config and its lazy tensors.

    Attributes:
        label: Where the adapter came from, for messages.
        config: The content of adapter_config.json.
        tensors: By the names under which PEFT saves them, without `base_model.model.`.
        weight: A factor on every module's scale, as given in `lora.adapters`.
        is_released: Whether users will load it, so that a check must give PEFT no help.
    """

    label: str
    config: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    weight: float = 1.0
    is_released: bool = False

    @property
    def peft_type(self) -> str:
        """The key of the adapter's method in PEFT's registry, such as "LORA" or "OFT"."""
        return str(self.config.get("peft_type", "LORA"))

    @property
    def method(self) -> str:
        """The name of the method. PEFT counts BD-LoRA as LoRA, but its factors are no matrices."""
        return "BD-LoRA" if self.config.get("use_bdlora") else self.peft_type

    @property
    def is_lora(self) -> bool:
        """Whether this is a LoRA, which is merged in tiles, and not by PEFT's layers."""
        return self.method == "LORA"

    def adapted(self) -> list[str]:
        """Returns the names of the modules that the method's own tensors belong to."""
        return self.modules(*FACTORS) if self.is_lora else [*filter(None, self.keys_by_module())]

    def owner(self, key: str) -> str | None:
        """Returns the module to which one of the method's own tensors belongs.

        That is "" for a tensor that all layers share, and None for one of the base's.
        """
        if _SHARED.match(key) and not self.is_lora:
            return ""
        match = _own_part(self.peft_type).search(key)
        return key[: match.start()] if match else None

    def keys_by_module(self) -> dict[str, list[str]]:
        """Groups the keys of the method's own tensors by their `owner`."""
        groups = defaultdict(list)
        for key in self.tensors:
            if (module := self.owner(key)) is not None:
                groups[module].append(key)
        return dict(groups)

    def modules(self, *suffixes: str) -> list[str]:
        """Returns the names of the modules that have a tensor whose key ends in one of `suffixes`.

        With `.lora_A.weight`, the key `layers.0.q_proj.lora_A.weight` gives `layers.0.q_proj`.
        """
        found = (k.removesuffix(s) for k in self.tensors for s in suffixes if k.endswith(s))
        return list(dict.fromkeys(found))

    def saved(self) -> dict[str, Tensor]:
        """Returns the tensors that the adapter saved in full, which replace the base's tensors.

        Examples are `modules_to_save`, trained biases and resized embeddings.
        """
        return {key: tensor for key, tensor in self.tensors.items() if self.owner(key) is None}

    def rank(self, module: str) -> int:
        """Returns a module's rank: its entry in `rank_pattern`, or else `r`."""
        return self._setting("rank_pattern", module, self.config["r"])

    def scale(self, module: str) -> float:
        """Returns the factor on a module's B @ A: alpha over the rank, times the adapter's weight.

        rsLoRA divides by the square root of the rank instead.
        """
        alpha = self._setting("alpha_pattern", module, self.config["lora_alpha"])
        rank = self.rank(module)
        return self.weight * alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def matches(self, field: str, module: str) -> dict[str, Any]:
        """Returns the patterns that match `module`, with their values, in the config's order.

        Args:
            field: "rank_pattern" or "alpha_pattern".
        """
        return {key: self.config[field][key] for key in self._indices[field].matching(module)}

    @functools.cached_property
    def _indices(self) -> dict[str, "PatternIndex"]:
        """For `rank_pattern` and `alpha_pattern`, an index to find the keys matching a module."""
        return {field: PatternIndex(self.config.get(field) or ()) for field in PATTERN_FIELDS}

    def _setting(self, field: str, module: str, default: Any) -> Any:
        """Returns the value of the first pattern that matches `module`, or else `default`.

        Args:
            field: "rank_pattern" or "alpha_pattern".
        """
        # As in PEFT, the first pattern that matches wins, not the most specific.
        return next(iter(self.matches(field, module).values()), default)


def name_in_file(key: str) -> str:
    """Returns the name under which PEFT saves the tensor that `Adapter.tensors` has as `key`."""
    return key if _SHARED.match(key) else PEFT_PREFIX + key


def by_key(saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors of a PEFT file by their keys in `Adapter.tensors`, and drops others."""
    keyed = ((name.removeprefix(PEFT_PREFIX), name) for name in saved)
    return {key: saved[name] for key, name in keyed if name_in_file(key) == name}


@functools.cache
def _own_part(peft_type: str) -> re.Pattern[str]:
    """Returns a pattern for the part of a key, such as `.oft_`, that marks a method's tensors."""
    prefixes = {"lora_", "trainable_tokens_"}
    if peft_type != "LORA":
        from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING

        own = f"{peft_type.lower()}_"
        prefixes = {own, PEFT_TYPE_TO_PREFIX_MAPPING.get(peft_type, own)}
    return re.compile(rf"\.(?:{'|'.join(map(re.escape, sorted(prefixes)))})")


class PatternIndex:
    """Finds the keys of a `rank_pattern` or `alpha_pattern` that match a module, as PEFT does.

    A key is a regular expression that must match the end of the module's name, from a dot on. EVA
    and similar methods write a key for every module, so trying each key on each module would take
    minutes. Keys that are plain names are therefore looked up, and only the others are tried.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._order = {pattern: position for position, pattern in enumerate(patterns)}
        # In a plain name only the dots are special: each matches any character. So for each
        # length of name, keep the positions of the dots, which many names share.
        self._dots: dict[int, set[tuple[int, ...]]] = defaultdict(set)
        self._others = {}
        for pattern in self._order:
            if _PLAIN_NAME.fullmatch(pattern):
                self._dots[len(pattern)].add(tuple(m.start() for m in re.finditer(r"\.", pattern)))
            else:
                self._others[pattern] = re.compile(rf"(.*\.)?({pattern})$")

    def matching(self, module: str) -> list[str]:
        """Returns the rank or alpha patterns that match the end of a module's name.

        They are in the order of the adapter's config.
        """
        found = {pattern for pattern, regex in self._others.items() if regex.match(module)}
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", module))):
            for dots in self._dots.get(len(module) - start, ()):
                letters = list(module[start:])
                for position in dots:
                    letters[position] = "."
                name = "".join(letters)
                if name in self._order and name not in self._others:
                    found.add(name)
        return sorted(found, key=self._order.__getitem__)


def joined_by_value(patterns: Mapping[str, Any], modules: Iterable[str]) -> dict[str, Any]:
    """Shortens a `rank_pattern` or `alpha_pattern` by joining keys that have the same value.

    `{"q_proj": 8, "v_proj": 8}` becomes `{"q_proj|v_proj": 8}`. This is for speed in PEFT, which
    compiles each pattern anew for each module once there are more than Python's cache holds. The
    patterns are returned as they are if any is more than a plain name, or if one of `modules`
    matches patterns with different values.
    """
    index, by_value = PatternIndex(patterns), defaultdict(list)
    are_plain = all(map(_PLAIN_NAME.fullmatch, patterns))
    if not are_plain or any(len({patterns[p] for p in index.matching(m)}) > 1 for m in modules):
        return dict(patterns)
    for pattern, value in patterns.items():
        by_value[value].append(pattern)
    return {"|".join(names): value for value, names in by_value.items()}
