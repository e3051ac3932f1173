"""Compares a running model's weights with the witness's samples and sketches of them.

Each weight is compared first at the sampled elements, with a tight bound, and then in every row by
its sketch. Only rounding may differ. A fault is worded with its likely cause.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from weightship.checkpoints.witness import EightBits, FourBits, WeightSample, Witness
from weightship.checks.rounding import FLOAT32_SLACK, max_rounding_error, precision_of
from weightship.checks.witness.findings import WitnessFinding
from weightship.checks.witness.sketches import Mismatch, Sketcher, worst_mismatch
from weightship.client.witness.weights import Weight, lora_scale_of, weights_of
from weightship.inference.measures import as_array, relative_error
from weightship.model.architecture import Architecture
from weightship.model.lora.unsloth import with_unsloth_layers
from weightship.model.witnessed import witness_layout
from weightship.progress import counted

_TF32_SLACK = 2.0**-9  # Of an update's largest value: a GPU may have measured it with 10 bits.
# In 4 bits, kernels differ in how they round a block's scale, and in which of two equally near
# table entries they choose. These are the relative error and the share of elements so explained.
_SCALE_SLACK = 2.0**-5
_TIED_SHARE = 2.0**-6
_INT8_ERROR = 0.1
_UNRELATED_ERROR = 0.7
_LARGEST_VALUE = 1e30  # Stands in for the infinities of a mask.


@dataclass(frozen=True)
class WeightFinding(WitnessFinding):
    """A finding on a weight that differs from the witness.

    Attributes:
        is_of_base: What differs is a weight that training left as it was, so the base may be
            another.
    """

    is_of_base: bool = False


@dataclass(frozen=True)
class Allowances:
    """What the comparison of weights must allow for, given the inputs and the recipe.

    Attributes:
        factors: The coarsest type in which an adapter's tensors were saved.
        rebuilding: For a method that rebuilds each weight from factors that it derived in training,
            the epsilon of the coarsest type in which it computed. Otherwise 0.
        vocabulary: The token axis of each tensor that the recipe gave rows for new tokens.
        first_new_id: The first of those rows.
        in_checkpoint: For each tensor that a file holds: True if that file is the checkpoint's, and
            False if it is the base's.
    """

    factors: torch.dtype
    rebuilding: float
    vocabulary: Mapping[str, int]
    first_new_id: int
    in_checkpoint: Mapping[str, bool]


@dataclass(frozen=True)
class _SamplePositions:
    """Where the elements that the witness sampled from one tensor lie in the running model.

    Attributes:
        name: The model's tensor, which transformers may have renamed or fused with others.
        rows: The row of each kept element, and `columns` its column.
        kept: A mask over the witness's samples. It leaves out those in rows given to new tokens.
    """

    name: str
    rows: torch.Tensor
    columns: torch.Tensor
    kept: torch.Tensor


class WeightComparison:
    """The comparison of one running model's weights with the witness.

    Args:
        subject: The model whose weights are checked.
        source: The unmerged source. It narrows the bound, by showing how the base was rounded, and
            helps to name causes. It also stands in for the rows that the recipe gave to new tokens.
    """

    def __init__(
        self,
        witness: Witness,
        subject: Any,
        source: Any,
        architecture: Architecture,
        allowances: Allowances,
    ) -> None:
        self._witness, self._architecture, self._allowances = witness, architecture, allowances
        self._subject, self._source = (
            {weight.name: weight for weight in weights_of(model)} for model in (subject, source)
        )
        shapes = {sample.name: sample.shape for sample in witness.weights}
        layout = with_unsloth_layers(witness_layout(architecture, witness), architecture, shapes)
        self._renamed = {stored: name for name, stored in layout.renamed.items()}
        self._parts = {part.name: (split, part) for split in layout.fused for part in split.parts}
        self._converted = {stored for sources in layout.sources.values() for stored in sources}
        parts = {name: part for name, (_, part) in self._parts.items()}
        new_rows = {
            name: (axis, self._source[name])
            for name, axis in allowances.vocabulary.items()
            if name in self._source
        }
        self._sketcher = Sketcher(self._subject, parts, new_rows, allowances.first_new_id)
        self._source_sketcher = Sketcher(self._source, parts, new_rows, allowances.first_new_id)

    def read_sketches(self) -> None:
        """Computes and caches sketches of the model's weights, to compare with the witness's later.

        A sketch is a few weighted sums for each group of rows. Weights with rows for new tokens are
        left for later. It can run on a thread beside the forward passes, since it reads the weights
        in the same order as they do.
        """
        for sample in self._witness.weights:
            positions = self._locate(sample)
            if (
                isinstance(positions, _SamplePositions)
                and positions.name not in self._allowances.vocabulary
            ):
                self._sketcher.sketch(sample, positions.name)

    @functools.cached_property
    def findings(self) -> list[WitnessFinding]:
        """Compares each tensor that the witness recorded with the model's, and lists the results.

        A tensor gets a finding whether it agrees or not. It gets none if the model does not need
        it, or if transformers has rearranged it too much to locate it (see `uncompared`).
        """
        findings = []
        for sample in self._witness.weights:
            positions = self._locate(sample)
            if isinstance(positions, WitnessFinding):
                findings.append(positions)
            elif positions:
                finding = self._compare_samples(sample, positions)
                findings.append(
                    finding if finding.is_fault else self._compare_rows(sample, positions, finding)
                )
        return findings

    def uncompared(self) -> list[str]:
        """Returns the names of the witness's tensors that could not be compared in full.

        transformers rearranged them too much when it loaded the model. The list is complete only
        once `findings` has been computed.
        """
        located = {*self._renamed, *self._parts}
        return sorted((self._converted - located) | self._sketcher.unsketched())

    def has_the_base_as_quantised(self) -> bool:
        """Tells whether the base's weights match the dequantised ones that training used.

        In each weight that training quantised, all but 1/64 of the elements that the witness
        sampled must agree to within about 3%. The result is True if training quantised nothing.
        """
        samples = (each for each in self._witness.weights if self._witness.quantisation_of(each))
        for sample in samples:
            if (
                isinstance(positions := self._locate(sample), _SamplePositions)
                and positions.name in self._source
            ):
                stored = self._source[positions.name].base(positions.rows, positions.columns)
                if not _is_decoded_alike(_finite_tensor(sample.base)[positions.kept], stored):
                    return False
        return True

    def _locate(self, sample: WeightSample) -> _SamplePositions | WitnessFinding | None:
        """Finds the elements that the witness sampled from one tensor, in the model being checked.

        transformers may have renamed or fused the tensor. Returns None if the model does not need
        it, or has rearranged it too much. Otherwise a tensor that is missing, or has another shape
        than added tokens explain, gives a failing finding.
        """
        grid = torch.cartesian_prod(torch.tensor(sample.rows), torch.tensor(sample.columns))
        flat = grid[:, 0] * math.prod(sample.shape[1:]) + grid[:, 1]
        index = torch.unravel_index(flat, sample.shape or (1,))
        name, shape = self._renamed.get(sample.name), sample.shape
        if sample.name in self._parts:
            split, part = self._parts[sample.name]
            name, shape = split.whole, split.shape
            steps = zip(index, part.strides, strict=True)
            index = torch.unravel_index(sum(i * step for i, step in steps) + part.offset, shape)  # type: ignore[arg-type]
        if name is None or name not in self._subject:
            is_excused = self._architecture.may_be_surplus(sample.name)
            if is_excused or sample.name in self._converted:
                return None
            return WitnessFinding(sample.name, "the release has no such tensor")
        if self._architecture.may_be_missing(name) and name not in self._allowances.in_checkpoint:
            return None  # Where no file has it, each load makes it up anew.
        found, axis = self._subject[name].shape, self._allowances.vocabulary.get(name)
        grown = [min(s, f) if n == axis else f for n, (s, f) in enumerate(zip(shape, found))]  # noqa: B905
        if len(found) != len(shape) or tuple(grown) != shape:
            return WitnessFinding(
                sample.name, f"had the shape {list(shape)}, and has {list(found)}"
            )
        columns = torch.zeros_like(flat)
        for along, size in zip(index[1:], found[1:], strict=True):
            columns = columns * size + along
        kept = flat >= 0 if axis is None else index[axis] < self._allowances.first_new_id
        return _SamplePositions(name, index[0][kept], columns[kept], kept)

    def _compare_samples(self, sample: WeightSample, positions: _SamplePositions) -> WitnessFinding:
        """Compares a weight's sampled elements with the witness's base values plus LoRA update.

        They may differ only by rounding. Otherwise the finding says whether the base or the update
        is off, and the likely cause.
        """
        if not len(positions.rows):  # They all lie in rows that the recipe gave to new tokens.
            return WitnessFinding(sample.name, "agrees", 0.0)
        weight, at = self._subject[positions.name], (positions.rows, positions.columns)
        base = _finite_tensor(sample.base)[positions.kept]
        update = (
            base * 0 if sample.update is None else _finite_tensor(sample.update)[positions.kept]
        )
        found = stored = _finite_tensor(weight.base(*at))
        if weight.update:
            found = stored + weight.update.at(*at)
        elif sample.update is not None and positions.name in self._source:
            stored = _finite_tensor(self._source[positions.name].base(*at))

        is_same_base = self._is_same_base(sample, base, stored)
        expected = (stored if is_same_base else base) + update
        allowed = max_rounding_error(found) if sample.update is not None else base * 0
        if sample.update is not None and not is_same_base:
            # PiSSA and its kin move a part of the base into the update, and round both.
            allowed += (
                max_rounding_error(base) + torch.finfo(precision_of(base)).eps * update.abs().max()
            )
        factors = torch.finfo(self._allowances.factors).eps
        slack = FLOAT32_SLACK * base.abs().max() + (_TF32_SLACK + 2 * factors) * update.abs().max()
        if sample.update is not None:
            # Autocast leaves the factors in the weight's own type, which may be the finer.
            rebuilding = min(self._allowances.rebuilding, torch.finfo(precision_of(base)).eps)
            slack = slack + rebuilding * base.abs().max()
        if sample.is_rescaled:
            drift = (stored - base).abs() if is_same_base else base * 0
            slack = slack + drift + (factors + _TF32_SLACK * drift.any()) * expected.abs()
        excess = ((found - expected).abs() - allowed).clamp(min=0)
        share = float((excess / slack.clamp(min=1e-30)).max())
        if share <= 1:
            return WitnessFinding(sample.name, "agrees", share)
        if is_same_base:
            text = self._explain_update_fault(
                sample, self._source.get(positions.name), update, found - stored
            )
            return WeightFinding(sample.name, text, share)
        text, is_of_base = self._explain_base_fault(
            sample, positions.name, _relative_error(base, stored)
        )
        return WeightFinding(sample.name, text, share, is_of_base)

    def _compare_rows(
        self, sample: WeightSample, positions: _SamplePositions, of_samples: WitnessFinding
    ) -> WitnessFinding:
        """Compares every row of a weight with the witness's sketch, and returns the finding.

        A sketch is a few weighted sums for each group of rows. `of_samples` is the passing finding
        on the weight's sampled elements. If rows differ, the result is a failing finding that names
        them and the likely cause. Otherwise, even with no sketch to compare, it is `of_samples`
        with the larger of the two errors.
        """
        worst = self._sketch_mismatch(self._sketcher, sample, positions)
        if worst is None or worst.share <= 1:
            return replace(of_samples, share=max(of_samples.share, worst.share if worst else 0))
        others = f" and in {counted(worst.groups - 1, 'more place')}" if worst.groups > 1 else ""
        text = f"differs in {worst.rows}{others}"
        of_source = positions.name in self._source and self._sketch_mismatch(
            self._source_sketcher, sample, positions
        )
        if of_source and of_source.share <= 1:
            cause = "the inputs are right, so the release does not answer like its source"
            return WeightFinding(sample.name, f"{text}: {cause}", worst.share)
        if self._allowances.in_checkpoint.get(positions.name):
            cause = "a change after the save, or a damaged file"
            return WeightFinding(sample.name, f"{text}: {cause}", worst.share)
        cause = "a change in memory that was not saved with the adapter, or another base"
        cause += ", or a damaged adapter" if sample.update is not None else ""
        return WeightFinding(sample.name, f"{text}: {cause}", worst.share, not sample.is_trained)

    def _sketch_mismatch(
        self, sketcher: Sketcher, sample: WeightSample, positions: _SamplePositions
    ) -> Mismatch | None:
        """Returns the group of a weight's rows that is furthest from the witness's sketch.

        A sketch is a few weighted sums for each group of rows. `sketcher` supplies the weight, from
        the model being checked or from its unmerged source. Returns None if no sketch can be
        compared.
        """
        if (sketch := sketcher.sketch(sample, positions.name)) is None:
            return None
        base = found = _finite_tensor(sample.base)[positions.kept]
        if len(positions.rows):
            found = _finite_tensor(
                self._subject[positions.name].base(positions.rows, positions.columns)
            )
        dtypes = [] if torch.equal(base, found) else [precision_of(base), precision_of(found)]
        if sample.update is not None:
            dtypes = [precision_of(base), precision_of(found), self._allowances.factors]
        return worst_mismatch(
            sample,
            sketch,
            sketcher.row_length(sample, positions.name),
            rounding=max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0),
            is_quantised=self._witness.quantisation_of(sample) is not None,
        )

    def _is_same_base(self, sample: WeightSample, base: torch.Tensor, stored: torch.Tensor) -> bool:
        """Tells whether a base weight's `stored` values equal `base`, which the witness recorded.

        They may differ by the error of training's quantisation, or by rounding if the two have
        different float types.
        """
        scheme = self._witness.quantisation_of(sample)
        if isinstance(scheme, FourBits):
            return _is_decoded_alike(base, stored)
        if isinstance(scheme, EightBits):
            return _relative_error(base, stored) <= _INT8_ERROR
        if precision_of(base) == precision_of(stored):
            return torch.equal(base, stored)
        return bool(
            ((base - stored).abs() <= max_rounding_error(base) + max_rounding_error(stored)).all()
        )

    def _explain_base_fault(
        self, sample: WeightSample, name: str, error: float
    ) -> tuple[str, bool]:
        """Explains a base weight that differs from the witness by the relative `error`.

        Returns a text such as "differs by 1.20%: another base", and whether a wrong base model
        would explain the difference.
        """
        text = "is unrelated" if error > _UNRELATED_ERROR else f"differs by {error:.2%}"
        is_saved = self._allowances.in_checkpoint.get(name, False)
        if sample.is_trained and not is_saved:
            return f"{text}; training changed it, and it was not saved with the adapter", False
        if error > _UNRELATED_ERROR:
            others = "another model" if is_saved else "another base"
            return (
                f"{text}: a tensor in the wrong place, a transposed one, or {others}",
                not is_saved,
            )
        return f"{text}: {'another step' if is_saved else 'another base'}", not is_saved

    def _explain_update_fault(
        self, sample: WeightSample, source: Weight | None, update: torch.Tensor, found: torch.Tensor
    ) -> str:
        """Returns the likely reason why a weight's LoRA update differs from the witness's.

        An example is a changed `lora_alpha`. `update` is the recorded update at the sampled
        elements, and `found` is that of the model being checked. `source` is the unmerged weight.
        """
        if sample.update is None:
            return "has an update that training's had not"
        if source is None or source.update is None:
            return "lacks the adapter's update"
        if not math.isclose(scale := lora_scale_of(source), sample.scale, rel_tol=1e-6):
            return (
                f"its update was scaled by {sample.scale:.4g}, and now by {scale:.4g}: another "
                "scale (lora_alpha, use_rslora or alpha_pattern)"
            )
        if (error := _relative_error(update, found)) > _UNRELATED_ERROR:
            return "its update is unrelated: factors in the wrong place, or another training"
        return f"its update differs by {error:.2%}: another step"


def _is_decoded_alike(base: torch.Tensor, stored: torch.Tensor) -> bool:
    """Tells whether `base` and `stored` could be one 4-bit weight, dequantised by two kernels.

    They could if all but 1/64 of the elements agree to within about 3%.
    """
    outliers = (base - stored).abs() > _SCALE_SLACK * base.abs()
    return int(outliers.sum()) <= math.ceil(_TIED_SHARE * len(base))


def _relative_error(expected: torch.Tensor, found: torch.Tensor) -> float:
    """Returns the norm of the difference as a share of that of `expected`, in float64."""
    return float(relative_error(as_array(expected), as_array(found)))


def _finite_tensor(values: Any) -> torch.Tensor:
    """Returns the values as a tensor clamped to plus or minus 1e30, with 1e30 for each NaN."""
    return (
        torch.as_tensor(values)
        .nan_to_num(_LARGEST_VALUE, _LARGEST_VALUE, -_LARGEST_VALUE)
        .clamp(-_LARGEST_VALUE, _LARGEST_VALUE)
    )
