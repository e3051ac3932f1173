"""TIES and DARE: thins out the adapters' updates to a layer before they are added up.

The arithmetic is that of PEFT's `merge_utils`, on the full updates, a block of rows at a time.
"""

import functools
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from weightship.errors import InputError
from weightship.model.lora.adapter import Adapter
from weightship.model.lora.arithmetic import LowRankSum
from weightship.model.lora.edits import LORA, Edit, Layers
from weightship.model.lora.variants import layers as plain_lora
from weightship.recipe.model import Combine
from weightship.tensors.lazy import TILE_ELEMENTS, ArrayReader, ArrayTensor, Observer, Tensor
from weightship.tensors.views import cast

_LOW_BITS = 16

# Gives one block of an update, flat, by the block's number.
_Blocks = Callable[[int], np.ndarray]


def layer_seed(seed: int, target: str) -> int:
    """Each layer has its own, so that no other layer, and no order of them, changes its draws."""
    return zlib.crc32(f"{seed}:{target}".encode())


def combined_edits(
    adapters: Sequence[Adapter], edits: Sequence[Sequence[Edit]], layers: Layers, how: Combine
) -> list[Edit]:
    """Puts one edit for each layer in place of the adapters' own low-rank ones."""
    by_target: dict[str, list[tuple[Edit, float]]] = defaultdict(list)
    for adapter, own in zip(adapters, edits, strict=True):
        # Signs are elected, and entries ranked, before the adapters are weighted.
        unweighted = list(plain_lora.edits(replace(adapter, weight=1.0), layers))
        are_layers = all(edit.target in layers.architecture.shapes for edit in unweighted)
        has_parameters = len(unweighted) < sum(edit.cause == LORA for edit in own)
        if adapter.config.get("use_dora") or has_parameters or not are_layers:
            raise InputError(
                f"{adapter.label} is a DoRA, or adapts experts, which {how.method} is not defined "
                "for.\nRemove lora.combine to add the adapters up."
            )
        for edit in unweighted:
            by_target[edit.target].append((edit, adapter.weight))
    others = [edit for own in edits for edit in own if edit.cause != LORA]
    return others + [
        Edit(target, (), how.method, functools.partial(_combined, target, found, how))
        for target, found in by_target.items()
    ]


def _combined(target: str, edits: list[tuple[Edit, float]], how: Combine, base: Tensor) -> Tensor:
    sums = [each for edit, _ in edits if isinstance(each := edit.apply(base), LowRankSum)]
    return Combined(
        base.shape,
        "float32",
        base,
        tuple((each.left, each.right, each.scale) for each in sums),
        tuple(weight for _, weight in edits),
        how.density,
        layer_seed(how.seed, target) if how.drops_at_random else None,
        how.majority_sign_method if how.elects_signs else None,
    )


@dataclass(frozen=True)
class Combined(ArrayTensor):
    """base + the weighted updates, each thinned out to `density`.

    Attributes:
        updates: Each is `scale * left @ right`, with the factors as stacks of one matrix.
        seed: Entries are dropped at random, and the rest scaled up. With None the smallest go.
        election: How each entry's sign is elected. With None the updates are simply added.
    """

    tag = "Combined"
    base: Tensor
    updates: tuple[tuple[Tensor, Tensor, float], ...]
    weights: tuple[float, ...]
    density: float
    seed: int | None
    election: str | None

    def array_reader(self, observe: Observer | None = None) -> ArrayReader:
        base, thinned = cast(self.base, "float32").array_reader(observe), self._thinned(observe)
        size = self._block_size

        @functools.lru_cache(maxsize=1)
        def block(number: int) -> np.ndarray:
            return self._sum([update(number) for update in thinned])

        def read(start: int, stop: int) -> np.ndarray:
            numbers = range(start // size, -(-stop // size))
            update = np.concatenate([block(n) for n in numbers])[start % size :][: stop - start]
            return base(start, stop) + update

        return read

    @property
    def _block_size(self) -> int:
        """Fixed, since a product's last bits depend on how many rows it is computed with."""
        width = math.prod(self.shape[1:])
        return max(TILE_ELEMENTS // width, 1) * width

    def _products(self, observe: Observer | None) -> Iterator[_Blocks]:
        rows = self._block_size // math.prod(self.shape[1:])
        for left, right, scale in self.updates:
            tall, wide = (factor.load(observe)[0].float() for factor in (left, right))
            yield functools.partial(_rows_of_product, tall, wide, scale, rows)

    def _thinned(self, observe: Observer | None) -> list[_Blocks]:
        products = list(self._products(observe))
        if self.density == 1:
            return products
        if self.seed is None:
            pairs = zip(products, self._thresholds, strict=True)
            return [functools.partial(_largest, *pair) for pair in pairs]
        chance = torch.Generator().manual_seed(self.seed)
        return [functools.partial(_drawn, p, self._draw(chance), self.density) for p in products]

    @functools.cached_property
    def _thresholds(self) -> list[np.float32]:
        count, blocks = int(self.density * self.numel), -(-self.numel // self._block_size)
        return [_nth_largest(product, blocks, count) for product in self._products(None)]

    def _draw(self, chance: torch.Generator) -> list[np.ndarray]:
        """Which entries of each block stay, a bit for each. The draws go on from block to block."""
        starts = range(0, self.numel, self._block_size)
        odds = torch.full((self._block_size,), self.density, dtype=torch.float32)
        draws = (torch.bernoulli(odds[: self.numel - start], generator=chance) for start in starts)
        return [np.packbits(each.numpy() != 0) for each in draws]

    def _sum(self, updates: list[np.ndarray]) -> np.ndarray:
        weighted = [each * np.float32(w) for each, w in zip(updates, self.weights, strict=True)]
        if self.election is None:
            return functools.reduce(np.add, weighted)
        votes = updates if self.election == "total" else map(np.sign, updates)
        is_positive = functools.reduce(np.add, votes) >= 0
        total, count = np.zeros_like(updates[0]), np.zeros_like(updates[0])
        for update, addend in zip(updates, weighted, strict=True):
            agrees = ((update > 0) == is_positive) & (update != 0)
            total += addend * agrees
            count += agrees
        return total / np.maximum(count, 1)


def _rows_of_product(
    tall: torch.Tensor, wide: torch.Tensor, scale: float, rows: int, number: int
) -> np.ndarray:
    """In torch, and scaled last, as in PEFT: near the threshold, the last bit decides."""
    return (tall[number * rows : (number + 1) * rows] @ wide).mul_(scale).numpy().reshape(-1)


def _largest(product: _Blocks, threshold: np.float32, number: int) -> np.ndarray:
    values = product(number)
    return values * (np.abs(values) >= threshold)


def _drawn(product: _Blocks, kept: list[np.ndarray], density: float, number: int) -> np.ndarray:
    values = product(number)
    return values * np.unpackbits(kept[number], count=len(values)) / np.float32(density)


def _nth_largest(product: _Blocks, blocks: int, rank: int) -> np.float32:
    """The exact magnitude, in two passes and flat memory. Magnitudes sort as their bits do."""
    if rank == 0:
        return np.float32(np.inf)

    def magnitudes() -> Iterator[np.ndarray]:
        return (np.abs(product(number)).view(np.int32) for number in range(blocks))

    high, rank = _digit_at((bits >> _LOW_BITS for bits in magnitudes()), rank)
    alike = (bits[bits >> _LOW_BITS == high] - (high << _LOW_BITS) for bits in magnitudes())
    low, _ = _digit_at(alike, rank)
    return np.int32(high << _LOW_BITS | low).view(np.float32)


def _digit_at(digits: Iterator[np.ndarray], rank: int) -> tuple[int, int]:
    """The digit with this rank from the top, and its rank among those equal to it."""
    counts = np.zeros(1 << _LOW_BITS, np.int64)
    for each in digits:
        found = np.bincount(each)
        counts[: len(found)] += found
    at_least = np.cumsum(counts[::-1])[::-1]
    digit = int(np.flatnonzero(at_least >= rank)[-1])
    return digit, rank - int(at_least[digit] - counts[digit])
