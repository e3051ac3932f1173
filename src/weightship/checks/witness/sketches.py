"""Compares a weight with the witness's sketch of it, in which every row counts.

A sketch holds a few randomly weighted sums for each group of rows (`client.witness.sketch`). It
shows a change in a row that none of the sampled elements lies in.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from weightship.checkpoints.witness import WeightSample
from weightship.client.witness.file import SUMS_PER_GROUP
from weightship.client.witness.sketch import (
    RowSums,
    Sketch,
    row_sums,
    row_sums_by_tile,
    rows_per_tile,
    sketch_of,
)
from weightship.client.witness.weights import Weight
from weightship.inference.on_disk import before_reading, source_of
from weightship.model.layout import Part
from weightship.tensors.dtypes import torch_dtype
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import is_contiguous

# The bound on a group's sums, in steps of the float type, times the norm of the group's elements.
# Two roundings of every element give sums with a standard deviation of 0.17 such steps.
_STEPS = 1.25
_FINEST_STEP = 2.0**-14  # Kernels add in different orders, and a GPU truncates as it adds.
_UPDATE_STEP = 2.0**-10  # A GPU may have measured an update with 10 bits.
_QUANTISED_STEP = 2.0**-6  # Kernels differ in how they round the scale of a block.
_SMALLEST_FLOAT16 = 2.0**-24


@dataclass(frozen=True)
class Mismatch:
    """The group of a weight's rows that is furthest from the witness's sketch.

    Attributes:
        rows: Which rows those are, in words.
        share: Their difference as a share of its bound. Above 1 is a fault.
        groups: How many groups of the weight are beyond their bounds.
    """

    rows: str
    share: float
    groups: int


class Sketcher:
    """Sketches a model's weights in the groups that the witness used, and each only once.

    Args:
        weights: The model's weights, by name.
        parts: For each of the witness's tensors that the model has fused with others, where it
            lies.
        new_rows: For each weight to which the recipe gave rows for new tokens: their axis, and the
            weight as it was before.
        first_new_id: The first of those rows.
    """

    def __init__(
        self,
        weights: Mapping[str, Weight],
        parts: Mapping[str, Part],
        new_rows: Mapping[str, tuple[int, Weight]],
        first_new_id: int,
    ) -> None:
        self._weights, self._parts, self._new_rows, self._first_new_id = (
            weights,
            parts,
            new_rows,
            first_new_id,
        )
        self._sketches: dict[str, Sketch | None] = {}
        self._recent: dict[str, RowSums] = {}

    def sketch(self, sample: WeightSample, name: str) -> Sketch | None:
        """Sketches the model's weight `name` in the same groups of rows as the witness's `sample`.

        A sketch is a few weighted sums for each group of rows. The result is cached. Returns None
        if `sample` has no sketch, or if its rows cannot be found in the weight.
        """
        if sample.sketch and sample.name not in self._sketches:
            rows = self._sample_row_sums(sample, name)
            self._sketches[sample.name] = sketch_of(rows, sample.sketch.group) if rows else None
        return self._sketches.get(sample.name)

    def unsketched(self) -> set[str]:
        """Returns the witness's names for the tensors whose rows could not be summed so far.

        That happens where `sketch` cannot find a tensor's rows in the model's weight, as in some
        fused ones.
        """
        return {name for name, sketch in self._sketches.items() if sketch is None}

    def row_length(self, sample: WeightSample, name: str) -> int:
        """Returns how many elements make up one row of a tensor, as the witness summed its rows.

        `sample` is the witness's record of that tensor, and `name` is the model's weight that holds
        it.
        """
        if sample.name in self._parts or self._new_rows.get(name, (0,))[0]:
            return sample.shape[-1] if len(sample.shape) > 1 else 1
        return self._weights[name].row_length

    def _sample_row_sums(self, sample: WeightSample, name: str) -> RowSums | None:
        """Returns weighted sums of each row of the model's tensor that a witness's `sample` names.

        They are taken from the model's weight `name`, or from a part of it, if transformers has
        fused several tensors into it or the recipe has added tokens. Returns None if the tensor's
        rows cannot be picked out.
        """
        weight, width = self._weights[name], self.row_length(sample, name)
        height = math.prod(sample.shape) // width
        if part := self._parts.get(sample.name):
            if width == weight.row_length and is_contiguous(part.shape, part.strides):
                first = part.offset // width
                return self._cached_row_sums(name)[first : first + height]
            if weight.update:
                return None
            values = weight.matrix().contiguous().as_strided(part.shape, part.strides, part.offset)
            return row_sums(values.reshape(-1, width))
        if name not in self._new_rows:
            return self._cached_row_sums(name)
        axis, before = self._new_rows[name]
        if axis:  # Such as BART's bias of the logits, which is one row.
            return _streamed_row_sums(before) if before.shape == sample.shape else None
        # The witness's groups may hold spare rows, which have now been given to tokens.
        return self._cached_row_sums(name).followed_by(
            _streamed_row_sums(before), self._first_new_id
        )[:height]

    def _cached_row_sums(self, name: str) -> RowSums:
        """Returns weighted sums of each row of the weight `name`, caching the last two results.

        It keeps two because a witness may list each expert on its own, which alternates between two
        stacked weights.
        """
        if name not in self._recent:
            kept = list(self._recent.items())[-1:]
            self._recent = dict([*kept, (name, _streamed_row_sums(self._weights[name]))])
        return self._recent[name]


def _streamed_row_sums(weight: Weight) -> RowSums:
    """Returns a few weighted sums of each row of a weight, with any LoRA update included.

    They are for comparing with a witness. A weight on disk is read a few rows at a time, unless it
    is transposed or transformers has rearranged it.
    """
    source = None if weight.is_input_first else source_of(weight.values())
    width = weight.row_length
    tiles = _tiles_on_disk(source, width) if source else weight.matrix().split(rows_per_tile(width))
    return weight.with_update(row_sums_by_tile(tiles, (math.prod(weight.shape) // width, width)))


def _tiles_on_disk(source: Tensor, width: int) -> Iterator[torch.Tensor]:
    """Yields a lazy tensor a few rows at a time, as matrices with `width` columns.

    If the tensor's shard is still being written, it first waits for those bytes.
    """
    if wait_for_weight := before_reading.get(None):
        wait_for_weight(source)
    read, step = source.reader(), rows_per_tile(width) * width
    for start in range(0, source.numel, step):
        yield read(start, min(start + step, source.numel)).view(-1, width)


def worst_mismatch(
    sample: WeightSample, found: Sketch, width: int, *, rounding: float, is_quantised: bool
) -> Mismatch:
    """Compares a weight's sketch with the witness's, and returns the group of rows furthest off.

    A sketch is a few weighted sums for each group of rows. There is a result even if all groups
    agree; it is a mismatch only if its `share`, the error divided by its bound, is above 1.

    Args:
        sample: The witness's record of the weight, which must have a sketch.
        found: The model's sketch, in the witness's groups.
        width: How many elements a row has.
        rounding: The epsilon of the coarsest float type that the sampled elements went through, or
            zero if they are equal.
        is_quantised: Whether training held the weight quantised, which widens the bound.
    """
    assert sample.sketch is not None
    if len(sample.sketch.squares) != len(found.squares):
        return Mismatch("its rows, which the witness counts otherwise,", math.inf, 1)
    expected = torch.as_tensor(sample.sketch.sums).view(-1, SUMS_PER_GROUP).double()
    norms = torch.stack([torch.as_tensor(sample.sketch.squares), found.squares]).double().sqrt()
    height = math.prod(sample.shape) // width
    root_count = math.sqrt(min(found.group, height) * width)

    step, norm = max(rounding, _FINEST_STEP), norms.amax(0)
    precisions = {torch_dtype(sample.sketch.precision), found.precision}
    if len(precisions) > 1:  # Rows that no sample lies in were rounded.
        step = max(step, *(torch.finfo(dtype).eps for dtype in precisions))
    if sample.update is not None:
        step = max(step, _UPDATE_STEP)
        norm = norm + root_count * torch.as_tensor(sample.update).double().square().mean().sqrt()
    if is_quantised:  # An element that lies between two entries of the table may go either way.
        step = max(step, _QUANTISED_STEP) + 1 / root_count
    bounds = _STEPS * step * norm + _SMALLEST_FLOAT16 * root_count
    shares = (found.sums - expected).square().mean(1).sqrt() / bounds
    # A stored mask holds infinities. They must be in the same groups, of which no more can be said.
    is_finite = norms.isfinite()
    shares = shares.nan_to_num(math.inf, math.inf).where(is_finite.all(0), math.inf)
    shares = shares.where(is_finite.any(0), 0.0)

    first = int(shares.argmax()) * found.group
    rows = _rows_in_words(sample.shape, height, first, min(first + found.group, height) - 1)
    return Mismatch(rows, float(shares.max()), int((shares > 1).sum()))


def _rows_in_words(shape: tuple[int, ...], height: int, first: int, last: int) -> str:
    """Describes the rows `first` to `last`, inclusive, of a tensor, as in "row 8 to row 15".

    It says "element" for a vector, and "matrix" for a stack such as a layer's experts. `shape` is
    the tensor's, and `height` is its number of rows when flattened to a matrix.
    """
    noun = "row" if len(shape) > 1 else "element"
    if len(shape) > 2 and height != shape[0]:  # A stack of matrices, such as a layer's experts.
        noun, first, last = "matrix", first * shape[0] // height, last * shape[0] // height
    return f"{noun} {first}" if first == last else f"{noun} {first} to {noun} {last}"
