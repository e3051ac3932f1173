"""Compares the witness's samples and sketch of each weight with a model's, but for rounding."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from weightship.checkpoints.witness import EightBits, FourBits, WeightSample, Witness
from weightship.checks.rounding import FLOAT32_SLACK, precision_of, relative_error, rounding
from weightship.checks.witness.findings import Finding
from weightship.checks.witness.sketches import Mismatch, Sketcher, mismatch
from weightship.client.witness.weights import Weight, scale_of, weights_of
from weightship.model.architecture import Architecture
from weightship.model.witnessed import witness_layout
from weightship.progress import counted

_TF32_SLACK = 2.0**-9  # Of an update's largest value: a GPU may have measured it with 10 bits.
# Kernels differ in how they round a block's scale, and in where a tie between two entries goes.
_SCALE_SLACK = 2.0**-5
_TIES = 2.0**-6
_INT8_ERROR = 0.1
_UNRELATED = 0.7
_LIMIT = 1e30  # Stands in for the infinities of a mask.


@dataclass(frozen=True)
class WeightFinding(Finding):
    """`is_of_base`: what differs is a weight that training left as it was."""

    is_of_base: bool = False


@dataclass(frozen=True)
class Allowances:
    """What the inputs and the recipe mean for the comparison.

    Attributes:
        factors: The coarsest type in which an adapter's tensors were saved.
        vocabulary: The axis of each tensor that the recipe gave rows for new tokens.
        tokens: The first of those rows.
        in_checkpoint: For each tensor that a file holds: is that the checkpoint's, or the base's?
    """

    factors: torch.dtype
    vocabulary: Mapping[str, int]
    tokens: int
    in_checkpoint: Mapping[str, bool]


@dataclass(frozen=True)
class _Place:
    """Where samples lie in the tensor `name`. `kept` says which of the witness's they are."""

    name: str
    rows: torch.Tensor
    columns: torch.Tensor
    kept: torch.Tensor


class Comparison:
    """The weights of `subject` against the witness.

    `source` narrows the bound, by showing how the base was rounded, and names causes. It also
    stands in for the rows that the recipe gave to new tokens.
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
        layout = witness_layout(architecture, witness)
        self._renamed = {stored: name for name, stored in layout.renamed.items()}
        self._parts = {part.name: (split, part) for split in layout.fused for part in split.parts}
        self._converted = {stored for sources in layout.sources.values() for stored in sources}
        parts = {name: part for name, (_, part) in self._parts.items()}
        new_rows = {
            name: (axis, self._source[name])
            for name, axis in allowances.vocabulary.items()
            if name in self._source
        }
        self._sketcher = Sketcher(self._subject, parts, new_rows, allowances.tokens)
        self._source_sketcher = Sketcher(self._source, parts, new_rows, allowances.tokens)

    def read_sketches(self) -> None:
        """Reads the subject's weights in the model's order, as a pass beside the others."""
        for sample in self._witness.weights:
            place = self._place(sample)
            if isinstance(place, _Place) and place.name not in self._allowances.vocabulary:
                self._sketcher.sketch(sample, place.name)

    @functools.cached_property
    def findings(self) -> list[Finding]:
        """One for each tensor, unless it is `uncompared` or of no use to the model."""
        findings = []
        for sample in self._witness.weights:
            place = self._place(sample)
            if isinstance(place, Finding):
                findings.append(place)
            elif place:
                finding = self._compare(sample, place)
                findings.append(
                    finding if finding.is_fault else self._by_rows(sample, place, finding)
                )
        return findings

    def uncompared(self) -> list[str]:
        """Names the tensors that transformers has rearranged too much for `findings` to cover."""
        placed = {*self._renamed, *self._parts}
        return sorted((self._converted - placed) | self._sketcher.unsketched())

    def has_the_base_as_quantised(self) -> bool:
        """Whether the source's weights are those that training decoded, as in a 4-bit base."""
        samples = (each for each in self._witness.weights if self._witness.quantisation_of(each))
        for sample in samples:
            if isinstance(place := self._place(sample), _Place) and place.name in self._source:
                stored = self._source[place.name].base(place.rows, place.columns)
                if not _is_decoded_alike(_finite(sample.base)[place.kept], stored):
                    return False
        return True

    def _place(self, sample: WeightSample) -> _Place | Finding | None:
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
            return Finding(sample.name, "the release has no such tensor")
        if self._architecture.may_be_missing(name) and name not in self._allowances.in_checkpoint:
            return None  # Where no file has it, each load makes it up anew.
        found, axis = self._subject[name].shape, self._allowances.vocabulary.get(name)
        grown = [min(s, f) if n == axis else f for n, (s, f) in enumerate(zip(shape, found))]  # noqa: B905
        if len(found) != len(shape) or tuple(grown) != shape:
            return Finding(sample.name, f"had the shape {list(shape)}, and has {list(found)}")
        columns = torch.zeros_like(flat)
        for along, size in zip(index[1:], found[1:], strict=True):
            columns = columns * size + along
        kept = flat >= 0 if axis is None else index[axis] < self._allowances.tokens
        return _Place(name, index[0][kept], columns[kept], kept)

    def _compare(self, sample: WeightSample, place: _Place) -> Finding:
        if not len(place.rows):  # They all lie in rows that the recipe gave to new tokens.
            return Finding(sample.name, "agrees", 0.0)
        weight, at = self._subject[place.name], (place.rows, place.columns)
        base = _finite(sample.base)[place.kept]
        update = base * 0 if sample.update is None else _finite(sample.update)[place.kept]
        found = stored = _finite(weight.base(*at))
        if weight.update:
            found = stored + weight.update.at(*at)
        elif sample.update is not None and place.name in self._source:
            stored = _finite(self._source[place.name].base(*at))

        is_same_base = self._is_same(sample, base, stored)
        expected = (stored if is_same_base else base) + update
        allowed = rounding(found) if sample.update is not None else base * 0
        if sample.update is not None and not is_same_base:
            # PiSSA and its kin move a part of the base into the update, and round both.
            allowed += rounding(base) + torch.finfo(precision_of(base)).eps * update.abs().max()
        factors = torch.finfo(self._allowances.factors).eps
        slack = FLOAT32_SLACK * base.abs().max() + (_TF32_SLACK + 2 * factors) * update.abs().max()
        if sample.is_rescaled:
            drift = (stored - base).abs() if is_same_base else base * 0
            slack = slack + drift + (factors + _TF32_SLACK * drift.any()) * expected.abs()
        excess = ((found - expected).abs() - allowed).clamp(min=0)
        share = float((excess / slack.clamp(min=1e-30)).max())
        if share <= 1:
            return Finding(sample.name, "agrees", share)
        if is_same_base:
            text = self._about_update(sample, self._source.get(place.name), update, found - stored)
            return WeightFinding(sample.name, text, share)
        text, is_of_base = self._about_base(sample, place.name, relative_error(base, stored))
        return WeightFinding(sample.name, text, share, is_of_base)

    def _by_rows(self, sample: WeightSample, place: _Place, of_samples: Finding) -> Finding:
        """Compares every row of a weight whose samples agree."""
        worst = self._mismatch(self._sketcher, sample, place)
        if worst is None or worst.share <= 1:
            return replace(of_samples, share=max(of_samples.share, worst.share if worst else 0))
        others = f" and in {counted(worst.groups - 1, 'more place')}" if worst.groups > 1 else ""
        text = f"differs in {worst.rows}{others}"
        of_source = place.name in self._source and self._mismatch(
            self._source_sketcher, sample, place
        )
        if of_source and of_source.share <= 1:
            cause = "the inputs are right, so the release does not answer like its source"
            return WeightFinding(sample.name, f"{text}: {cause}", worst.share)
        if self._allowances.in_checkpoint.get(place.name):
            cause = "a change after the save, or a damaged file"
            return WeightFinding(sample.name, f"{text}: {cause}", worst.share)
        cause = "a change in memory that was not saved with the adapter, or another base"
        cause += ", or a damaged adapter" if sample.update is not None else ""
        return WeightFinding(sample.name, f"{text}: {cause}", worst.share, not sample.is_trained)

    def _mismatch(self, sketcher: Sketcher, sample: WeightSample, place: _Place) -> Mismatch | None:
        if (sketch := sketcher.sketch(sample, place.name)) is None:
            return None
        base = found = _finite(sample.base)[place.kept]
        if len(place.rows):
            found = _finite(self._subject[place.name].base(place.rows, place.columns))
        dtypes = [] if torch.equal(base, found) else [precision_of(base), precision_of(found)]
        if sample.update is not None:
            dtypes = [precision_of(base), precision_of(found), self._allowances.factors]
        return mismatch(
            sample,
            sketch,
            sketcher.row_length(sample, place.name),
            rounding=max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0),
            is_quantised=self._witness.quantisation_of(sample) is not None,
        )

    def _is_same(self, sample: WeightSample, base: torch.Tensor, stored: torch.Tensor) -> bool:
        scheme = self._witness.quantisation_of(sample)
        if isinstance(scheme, FourBits):
            return _is_decoded_alike(base, stored)
        if isinstance(scheme, EightBits):
            return relative_error(base, stored) <= _INT8_ERROR
        if precision_of(base) == precision_of(stored):
            return torch.equal(base, stored)
        return bool(((base - stored).abs() <= rounding(base) + rounding(stored)).all())

    def _about_base(self, sample: WeightSample, name: str, error: float) -> tuple[str, bool]:
        text = "is unrelated" if error > _UNRELATED else f"differs by {error:.2%}"
        is_saved = self._allowances.in_checkpoint.get(name, False)
        if sample.is_trained and not is_saved:
            return f"{text}; training changed it, and it was not saved with the adapter", False
        if error > _UNRELATED:
            others = "another model" if is_saved else "another base"
            return (
                f"{text}: a tensor in the wrong place, a transposed one, or {others}",
                not is_saved,
            )
        return f"{text}: {'another step' if is_saved else 'another base'}", not is_saved

    def _about_update(
        self, sample: WeightSample, source: Weight | None, update: torch.Tensor, found: torch.Tensor
    ) -> str:
        if sample.update is None:
            return "has an update that training's had not"
        if source is None or source.update is None:
            return "lacks the adapter's update"
        if not math.isclose(scale := scale_of(source), sample.scale, rel_tol=1e-6):
            return (
                f"its update was scaled by {sample.scale:.4g}, and now by {scale:.4g}: another "
                "scale (lora_alpha, use_rslora or alpha_pattern)"
            )
        if (error := relative_error(update, found)) > _UNRELATED:
            return "its update is unrelated: factors in the wrong place, or another training"
        return f"its update differs by {error:.2%}: another step"


def _is_decoded_alike(base: torch.Tensor, stored: torch.Tensor) -> bool:
    strays = (base - stored).abs() > _SCALE_SLACK * base.abs()
    return int(strays.sum()) <= math.ceil(_TIES * len(base))


def _finite(values: Any) -> torch.Tensor:
    return torch.as_tensor(values).nan_to_num(_LIMIT, _LIMIT, -_LIMIT).clamp(-_LIMIT, _LIMIT)
