"""Plans the mean of several checkpoints, each with its adapters merged first.

The mean of LoRA factors would be another model: mean(B) @ mean(A) is not mean(B @ A).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from weightship.changes import action
from weightship.checkpoints.base import has_same_weight_files
from weightship.checkpoints.files.known_names import is_vocabulary
from weightship.checkpoints.tokenizer import read_tokens
from weightship.errors import InputError, listed
from weightship.model.architecture import architecture_of
from weightship.model.assembly import in_dtype
from weightship.model.lora.merge import WeightUpdate
from weightship.model.lora.planning import check_retained_share, plan_merge
from weightship.model.model import Model
from weightship.model.plan import Adapted, Plan
from weightship.progress import counted
from weightship.tensors.arrays import convert_dtype
from weightship.tensors.digests import derivation_digests, extent_of
from weightship.tensors.dtypes import PLAIN_FLOATS
from weightship.tensors.lazy import ArrayReader, ArrayTensor, Observer, Tensor, stored_parts
from weightship.tensors.views import cast

# The entry in `Plan.causes` for an averaged tensor. tensors.parquet stores it as spelt here.
_CAUSE = "average"
# These config keys say how a model was saved or run, and not what it computes.
_MAY_DIFFER = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache")


@dataclass(frozen=True)
class Mean(ArrayTensor):
    """The element-wise mean of tensors of one shape, computed lazily.

    The sum is taken in float64, so that the mean of equal tensors is exactly that tensor.
    """

    tag = "Mean"
    parts: tuple[Tensor, ...]

    def array_reader(self, on_read: Observer | None = None) -> ArrayReader:
        """Returns a function that computes a range of the mean's elements, rounded to `dtype`."""
        readers = [cast(part, "float32").array_reader(on_read) for part in self.parts]

        def read(start: int, stop: int) -> np.ndarray:
            total = readers[0](start, stop).astype(np.float64)
            for reader in readers[1:]:
                total += reader(start, stop)
            total /= len(readers)
            return convert_dtype(total.astype(np.float32), "float32", self.dtype)

        return read


def plan_average(plan: Plan) -> Plan:
    """Plans the release as the mean of the newest checkpoint and those in `plan.averaged`.

    Each checkpoint is merged in float32 before the mean is taken, so that only the mean is rounded
    to the serving dtype.

    Args:
        plan: The newest checkpoint's plan, already merged. The release takes its files and dtypes,
            and its tensors that are not floats.

    Raises:
        InputError: The checkpoints are not of one model, or rounding would erase most of the
            adapters' mean update.
    """
    _refuse_trained_modules(plan)
    exact = [_merged_in_float32(each) for each in (plan, *plan.averaged)]
    for other, model in zip(plan.averaged, exact[1:], strict=True):
        if faults := [*_input_differences(plan, other), *_settings_differences(exact[0], model)]:
            raise _cannot_average_error(plan, other, faults)
    served = plan.release.model
    for member, model in zip((plan, *plan.averaged), exact, strict=True):
        if faults := list(_tensor_differences(served, model)):
            raise _cannot_average_error(plan, member, faults)

    means = {
        name: Mean(tensor.shape, tensor.dtype, tuple(model.tensors[name] for model in exact))
        for name in _names_that_may_differ(exact)
        if (tensor := served.tensors[name]).dtype in PLAIN_FLOATS
    }
    names = ", ".join(f"`{each.inputs.origin.name}`" for each in (plan, *plan.averaged))
    merged = ", each after its merge" if plan.source.adapters else ""
    changes = [
        action("Averaged", "average", f"{counted(len(means), 'tensor')} over {names}{merged}.")
    ]
    if plan.source.adapters:
        before = plan.source.model.tensors
        updates = [
            WeightUpdate(before[name], replace(mean, dtype="float32"), mean.dtype)
            for name, mean in means.items()
            if name in before
        ]
        changes += check_retained_share(plan, updates)
    release = Adapted(replace(served, tensors={**served.tensors, **means}))
    return plan.after(release, changes, ((name, _CAUSE) for name in means))


def _refuse_trained_modules(plan: Plan) -> None:
    """Raises InputError if the checkpoints differ in weights that lie beside the model's own.

    An embedder's Dense layer is such a file. The release would take the newest checkpoint's alone.
    """

    def digests(member: Plan) -> dict[str, str]:
        files = member.release.model.files.items()
        return {name: f.sha256() for name, f in files if name.endswith((".safetensors", ".bin"))}

    newest = digests(plan)
    for other in plan.averaged:
        if differing := newest.items() ^ digests(other).items():
            raise InputError(
                f"The checkpoints have different weights in {min(differing)[0]}, and only the "
                "model's own can be averaged.\nRemove average."
            )


def _merged_in_float32(plan: Plan) -> Model:
    """Returns the plan's trained model in float32, with any adapters merged without rounding."""
    unrounded = replace(plan.source, model=in_dtype(plan.source.model, "float32"))
    return plan_merge(plan.replace(release=unrounded)).release.model


def _names_that_may_differ(models: Sequence[Model]) -> list[str]:
    """Returns the names of the tensors that may differ between the models. No weight is read.

    Every other tensor is computed from the same stored bytes in the same way in each model, as a
    base's frozen weights are under adapters, so it needs no averaging.
    """
    parts = stored_parts(*(tensor for model in models for tensor in model.tensors.values()))
    extents = {extent_of(part): repr(extent_of(part)) for part in parts}
    first, *others = (derivation_digests(model.tensors, extents) for model in models)
    return [name for name in first if any(other[name] != first[name] for other in others)]


def _input_differences(plan: Plan, other: Plan) -> Iterator[str]:
    """Yields a phrase if two plans' adapters have different bases, and one if their layers differ.

    The phrases go into the error that says why two checkpoints cannot be averaged.
    """
    bases = plan.inputs.base, other.inputs.base
    if (
        bases[0]
        and bases[1]
        and plan.source.adapters
        and not has_same_weight_files(bases[0], bases[1])
    ):
        yield f"the base: {bases[0].label} and {bases[1].label}"
    adapted = ([set(adapter.tensors) for adapter in each.source.adapters] for each in (plan, other))
    if next(adapted) != next(adapted):
        yield "the layers that their adapters change"


def _settings_differences(one: Model, other: Model) -> Iterator[str]:
    """Yields a phrase for each config key in which two models differ, and one if their tokens do.

    Keys that do not affect what a model computes, such as `transformers_version`, are ignored.
    """
    first, second = (architecture_of(model).config.to_dict() for model in (one, other))
    for key in sorted((first.keys() | second.keys()) - {*_MAY_DIFFER}):
        if repr(first.get(key)) != repr(second.get(key)):
            yield f"{key} in the config: {first.get(key)!r:.80} and {second.get(key)!r:.80}"
    files = [
        {name: file.sha256() for name, file in model.files.items() if is_vocabulary(name)}
        for model in (one, other)
    ]
    if files[0] != files[1] and read_tokens(one.files).ids != read_tokens(other.files).ids:
        yield "the tokens of their tokenizers"


def _tensor_differences(one: Model, other: Model) -> Iterator[str]:
    """Yields a phrase for each tensor that only one model has, or that has two different shapes."""
    first, second = ({(n, t.shape) for n, t in model.tensors.items()} for model in (one, other))
    return (f"the tensor {name}" for name in sorted({name for name, _ in first ^ second}))


def _cannot_average_error(plan: Plan, other: Plan, differences: list[str]) -> InputError:
    """Returns the error that lists what keeps two checkpoints from being averaged."""
    return InputError(
        f"{plan.inputs.origin.location} and {other.inputs.origin.location} cannot be averaged. "
        f"They differ in:{listed(differences)}\nAverage checkpoints of one model."
    )
