"""TIES and DARE: prunes several adapters' updates to a layer before they are added up.

The arithmetic is that of PEFT's `merge_utils`. It works on the full updates B @ A, which are
computed a block of rows at a time.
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
from weightship.model.lora.variants import plain
from weightship.recipe.settings import Combine
from weightship.tensors.lazy import TILE_ELEMENTS, ArrayReader, ArrayTensor, Observer, Tensor
from weightship.tensors.views import cast

# A float32's bits are ranked as two digits, of which the lower has this many bits.
_LOW_BITS = 16
# Takes a block's number, and returns that block of one adapter's update as a flat array.
_Blocks = Callable[[int], np.ndarray]


def combined_edits(
    adapters: Sequence[Adapter], edits: Sequence[Sequence[Edit]], layers: Layers, how: Combine
) -> list[Edit]:
    """Returns the adapters' edits, with each layer's LoRA updates combined by TIES or DARE.

    Edits of other kinds, such as to a bias, are kept as they are and come first.

    Args:
        edits: For each adapter, the edits that it would make by itself.

    Raises:
        InputError: An adapter is a DoRA, or adapts experts.
    """
    by_target: dict[str, list[tuple[Edit, float]]] = defaultdict(list)
    for adapter, own in zip(adapters, edits, strict=True):
        # Signs are elected, and entries ranked, before the adapters are weighted.
        unweighted = list(plain.edits(replace(adapter, weight=1.0), layers))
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
        Edit(target, (), how.method, functools.partial(_combined_tensor, target, found, how))
        for target, found in by_target.items()
    ]


def layer_seed(seed: int, target: str) -> int:
    """Returns the seed for DARE's random drops in one layer, from `seed` and the name `target`.

    Each layer has its own, so that its draws depend neither on other layers nor on their order.
    """
    return zlib.crc32(f"{seed}:{target}".encode())


@dataclass(frozen=True)
class Combined(ArrayTensor):
    """The lazy sum of a base tensor and several weighted updates, each pruned to `density`.

    Attributes:
        updates: For each adapter, the (left, right, scale) of its update `scale * left @ right`.
            The factors are stacks of one matrix.
        weights: The weight of each adapter.
        density: The share of each update's entries that is kept.
        seed: With a seed, entries are dropped at random and the rest scaled up (DARE). With None,
            the smallest are dropped.
        election: How each entry's sign is elected (TIES): "total" or "frequency". With None, the
            updates are simply added.
    """

    tag = "Combined"
    base: Tensor
    updates: tuple[tuple[Tensor, Tensor, float], ...]
    weights: tuple[float, ...]
    density: float
    seed: int | None
    election: str | None

    def array_reader(self, on_read: Observer | None = None) -> ArrayReader:
        """Returns a function that computes elements of `self.base` plus the TIES or DARE update."""
        base, pruned = cast(self.base, "float32").array_reader(on_read), self._pruned(on_read)
        size = self._block_size

        @functools.lru_cache(maxsize=1)
        def block(number: int) -> np.ndarray:
            """Returns the combined update for block `number` of the rows, as a flat array."""
            return self._sum([update(number) for update in pruned])

        def read(start: int, stop: int) -> np.ndarray:
            numbers = range(start // size, -(-stop // size))
            update = np.concatenate([block(n) for n in numbers])[start % size :][: stop - start]
            return base(start, stop) + update

        return read

    @property
    def _block_size(self) -> int:
        """The number of elements of an update that are computed at once, in whole rows.

        It does not depend on the range that is read, since a product's last bits depend on how many
        rows it is computed with.
        """
        width = math.prod(self.shape[1:])
        return max(TILE_ELEMENTS // width, 1) * width

    def _products(self, on_read: Observer | None) -> Iterator[_Blocks]:
        """Yields, for each adapter, a function that computes the n-th block of its update's rows.

        The update is the scaled product of the LoRA factors, before any entry is dropped.
        """
        rows = self._block_size // math.prod(self.shape[1:])
        for left, right, scale in self.updates:
            tall, wide = (factor.load(on_read)[0].float() for factor in (left, right))
            yield functools.partial(_rows_of_product, tall, wide, scale, rows)

    def _pruned(self, on_read: Observer | None) -> list[_Blocks]:
        """Returns, per adapter, a function that gives the n-th row block of its pruned update.

        Only a share of the entries, the density, is kept: the largest, or for DARE random ones,
        which are scaled up.
        """
        products = list(self._products(on_read))
        if self.density == 1:
            return products
        if self.seed is None:
            pairs = zip(products, self._thresholds, strict=True)
            return [functools.partial(_pruned_by_magnitude, *pair) for pair in pairs]
        generator = torch.Generator().manual_seed(self.seed)
        return [
            functools.partial(_pruned_at_random, p, self._draw_mask(generator), self.density)
            for p in products
        ]

    @functools.cached_property
    def _thresholds(self) -> list[np.float32]:
        """For each adapter, the magnitude below which its update's entries are dropped."""
        count, blocks = int(self.density * self.numel), -(-self.numel // self._block_size)
        return [_nth_largest(product, blocks, count) for product in self._products(None)]

    def _draw_mask(self, generator: torch.Generator) -> list[np.ndarray]:
        """Draws at random which entries of one adapter's update are kept, as DARE does.

        Returns the mask as packed bits, in one array for each block of rows. The generator runs on
        from block to block, as if the whole mask were drawn at once.
        """
        starts = range(0, self.numel, self._block_size)
        probabilities = torch.full((self._block_size,), self.density, dtype=torch.float32)
        draws = (
            torch.bernoulli(probabilities[: self.numel - start], generator=generator)
            for start in starts
        )
        return [np.packbits(each.numpy() != 0) for each in draws]

    def _sum(self, updates: list[np.ndarray]) -> np.ndarray:
        """Combines `updates`, the same block of rows from each adapter's update, into one.

        For TIES, a sign is elected for each entry, and the entry is the weighted values' mean over
        the updates that have this sign. Otherwise the result is the weighted sum.
        """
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


def _combined_tensor(
    target: str, edits: list[tuple[Edit, float]], how: Combine, base: Tensor
) -> Tensor:
    """Returns `base` plus several adapters' LoRA updates, combined by TIES or DARE, lazily.

    Args:
        target: The name of `base`, from which DARE's seed is derived.
        edits: Each adapter's edit of `target` at a weight of 1, with that adapter's weight.
    """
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


def _rows_of_product(
    tall: torch.Tensor, wide: torch.Tensor, scale: float, rows: int, number: int
) -> np.ndarray:
    """Returns block `number` of `scale * tall @ wide` as a flat array, with `rows` rows to a block.

    The product is taken in torch and scaled last, exactly as in PEFT, because for an entry near the
    pruning threshold the last bit decides whether it is kept.
    """
    return (tall[number * rows : (number + 1) * rows] @ wide).mul_(scale).numpy().reshape(-1)


def _pruned_by_magnitude(product: _Blocks, threshold: np.float32, number: int) -> np.ndarray:
    """Returns block `number` of an update, with entries of a magnitude below `threshold` zeroed.

    Args:
        product: Computes a block of rows of one adapter's update, given the block's number.
    """
    values = product(number)
    return values * (np.abs(values) >= threshold)


def _pruned_at_random(
    product: _Blocks, kept: list[np.ndarray], density: float, number: int
) -> np.ndarray:
    """Returns block `number` of an update, masked by `kept` and divided by `density`, as in DARE.

    Args:
        product: Computes a block of rows of one adapter's update, given the block's number.
        kept: For each block, the mask as packed bits.
    """
    values = product(number)
    return values * np.unpackbits(kept[number], count=len(values)) / np.float32(density)


def _nth_largest(product: _Blocks, blocks: int, rank: int) -> np.float32:
    """Returns exactly the `rank`-th largest magnitude in an update, or infinity for a rank of 0.

    Magnitudes sort as their bits do. So one pass over the blocks counts the high bits and a second
    the low bits, and memory does not grow with the update.

    Args:
        product: Computes a block of rows of one adapter's update, given the block's number.
        blocks: The number of blocks in the update.
    """
    if rank == 0:
        return np.float32(np.inf)

    def magnitudes() -> Iterator[np.ndarray]:
        """Yields the absolute values of each block of the update, as their int32 bit patterns."""
        return (np.abs(product(number)).view(np.int32) for number in range(blocks))

    high, rank = _nth_largest_digit((bits >> _LOW_BITS for bits in magnitudes()), rank)
    alike = (bits[bits >> _LOW_BITS == high] - (high << _LOW_BITS) for bits in magnitudes())
    low, _ = _nth_largest_digit(alike, rank)
    return np.int32(high << _LOW_BITS | low).view(np.float32)


def _nth_largest_digit(digits: Iterator[np.ndarray], rank: int) -> tuple[int, int]:
    """Finds the `rank`-th largest value in arrays of 16-bit integers, by counting each value.

    Returns:
        That value, and the rank that remains among the entries that are equal to it. For `[9, 5, 5,
        2]` and a rank of 3, that is `(5, 2)`.
    """
    counts = np.zeros(1 << _LOW_BITS, np.int64)
    for each in digits:
        found = np.bincount(each)
        counts[: len(found)] += found
    at_least = np.cumsum(counts[::-1])[::-1]
    digit = int(np.flatnonzero(at_least >= rank)[-1])
    return digit, rank - int(at_least[digit] - counts[digit])
