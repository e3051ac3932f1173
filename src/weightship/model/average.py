"""The mean of several checkpoints, each with its adapters merged.

The mean of LoRA factors would be another model: mean(B) @ mean(A) is not mean(B @ A).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from weightship.changes import action
from weightship.checkpoints.base import is_one_folder
from weightship.checkpoints.files.known_names import is_vocabulary
from weightship.checkpoints.token_ids import read_tokens
from weightship.errors import InputError, listed
from weightship.model.architecture import architecture_of
from weightship.model.assembly import in_dtype
from weightship.model.lora.merge import Update
from weightship.model.lora.planning import check_survival, plan_merge
from weightship.model.model import Model
from weightship.model.plan import Adapted, Plan
from weightship.progress import counted
from weightship.tensors.arrays import converted
from weightship.tensors.digests import place_of, recipe_digests
from weightship.tensors.dtypes import PLAIN_FLOATS
from weightship.tensors.lazy import ArrayReader, ArrayTensor, Observer, Tensor, stored_parts
from weightship.tensors.views import cast

CAUSE = "average"

# These say how a model was saved or run, and not what it computes.
_MAY_DIFFER = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "use_cache")


@dataclass(frozen=True)
class Mean(ArrayTensor):
    """Summed in float64, so that a frozen tensor comes out as it went in."""

    tag = "Mean"
    parts: tuple[Tensor, ...]

    def array_reader(self, observe: Observer | None = None) -> ArrayReader:
        readers = [cast(part, "float32").array_reader(observe) for part in self.parts]

        def read(start: int, stop: int) -> np.ndarray:
            total = readers[0](start, stop).astype(np.float64)
            for reader in readers[1:]:
                total += reader(start, stop)
            total /= len(readers)
            return converted(total.astype(np.float32), "float32", self.dtype)

        return read


def plan_average(plan: Plan) -> Plan:
    """`plan` is the newest checkpoint's, merged. It gives the files and the dtypes."""
    exact = [_merged_in_float32(each) for each in (plan, *plan.averaged)]
    for other, model in zip(plan.averaged, exact[1:], strict=True):
        if faults := [*_other_inputs(plan, other), *_other_settings(exact[0], model)]:
            raise _refusal(plan, other, faults)
    served = plan.release.model
    for member, model in zip((plan, *plan.averaged), exact, strict=True):
        if faults := list(_other_tensors(served, model)):
            raise _refusal(plan, member, faults)

    means = {
        name: Mean(tensor.shape, tensor.dtype, tuple(model.tensors[name] for model in exact))
        for name in _differing(exact)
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
            Update(before[name], replace(mean, dtype="float32"), mean.dtype)
            for name, mean in means.items()
            if name in before
        ]
        changes += check_survival(plan, updates)
    release = Adapted(replace(served, tensors={**served.tensors, **means}))
    return plan.after(release, changes, ((name, CAUSE) for name in means))


def _merged_in_float32(plan: Plan) -> Model:
    unrounded = replace(plan.source, model=in_dtype(plan.source.model, "float32"))
    return plan_merge(plan.replace(release=unrounded)).release.model


def _differing(models: Sequence[Model]) -> list[str]:
    """The others come from the same bytes in the same way, as a base's do under adapters."""
    parts = stored_parts(*(tensor for model in models for tensor in model.tensors.values()))
    places = {place_of(part): repr(place_of(part)) for part in parts}
    first, *others = (recipe_digests(model.tensors, places) for model in models)
    return [name for name in first if any(other[name] != first[name] for other in others)]


def _other_inputs(plan: Plan, other: Plan) -> Iterator[str]:
    bases = plan.inputs.base, other.inputs.base
    if bases[0] and bases[1] and plan.source.adapters and not is_one_folder(bases[0], bases[1]):
        yield f"the base: {bases[0].label} and {bases[1].label}"
    adapted = ([set(adapter.tensors) for adapter in each.source.adapters] for each in (plan, other))
    if next(adapted) != next(adapted):
        yield "the layers that their adapters change"


def _other_settings(one: Model, other: Model) -> Iterator[str]:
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


def _other_tensors(one: Model, other: Model) -> Iterator[str]:
    first, second = ({(n, t.shape) for n, t in model.tensors.items()} for model in (one, other))
    return (f"the tensor {name}" for name in sorted({name for name, _ in first ^ second}))


def _refusal(plan: Plan, other: Plan, faults: list[str]) -> InputError:
    return InputError(
        f"{plan.inputs.origin.location} and {other.inputs.origin.location} cannot be averaged. "
        f"They differ in:{listed(faults)}\nAverage checkpoints of one model."
    )
