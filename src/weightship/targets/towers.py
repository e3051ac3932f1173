"""Finds a multimodal model's towers, and refuses to leave a trained one out of an export.

A tower is a part that turns pictures or sound into embeddings, with the projector that follows it.
An export of the text model alone holds none of that.
"""

from collections.abc import Mapping

from weightship.errors import InputError, listed
from weightship.model.architecture import architecture_of, text_config_key
from weightship.model.layout import runtime_name
from weightship.model.model import Model
from weightship.model.plan import Plan
from weightship.release.manifest import Check, not_run
from weightship.tensors.compare import differing_samples
from weightship.tensors.lazy import Tensor


def tower_tensors(model: Model) -> dict[str, Tensor]:
    """Returns the tensors outside the model's language model and its head, by run-time name."""
    if text_config_key(model) is None:
        return {}
    architecture = architecture_of(model)
    text = (architecture.skeleton.get_decoder(), architecture.skeleton.get_output_embeddings())
    prefixes = tuple(
        f"{name}." if name else ""
        for name, module in architecture.modules.items()
        if module in text
    )
    return {
        name: tensor
        for name, tensor in _by_runtime_name(model, model.tensors).items()
        if not name.startswith(prefixes)
    }


def check_untrained(plan: Plan, label: str, why: str, step: str) -> list[Check]:
    """Raises InputError if the model's towers, which an export lacks, differ from the base's.

    Without the base's weights to show that, the result is a "not run" check that says so.

    Args:
        label: The export's folder, such as "gguf".
        why: Why the towers are left out, as a clause.
        step: What the user can do about a trained one, as a sentence.
    """
    model, base = plan.release.model, plan.inputs.base
    if not (towers := tower_tensors(model)):
        return []
    untrained = _by_runtime_name(model, base.weights.tensors if base else {})
    # Without a base, an adapter that is merged here still shows against the unmerged source.
    before = _by_runtime_name(model, plan.source.model.tensors) | untrained
    if trained := list(differing_samples(towers, before)):
        raise InputError(
            f"{label} would lose part of the training, since {why}. These tensors differ from the "
            f"base's:{listed(trained)}\n{step}"
        )
    if towers.keys() <= untrained.keys():
        return []
    unknown = (
        f"`{label}/` lacks the model's towers for pictures or sound, since {why}. Any training "
        "of them is lost. To have that checked, set base to a folder with the base's weights"
    )
    return [not_run(f"{label} towers", unknown)]


def _by_runtime_name(model: Model, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns those of the `stored` tensors that the model loads, under their run-time names."""
    architecture = architecture_of(model)
    named = ((runtime_name(architecture, name), tensor) for name, tensor in stored.items())
    return {name: tensor for name, tensor in named if name}
