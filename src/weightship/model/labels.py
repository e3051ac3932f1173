"""A classifier's label names, which hold only for the head that they came with."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from weightship.checkpoints import keys
from weightship.checkpoints.files.known_names import CONFIG
from weightship.checkpoints.inputs import Inputs
from weightship.errors import InputError
from weightship.model.architecture import architecture_of
from weightship.model.lora.adapter import FACTORS, Adapter
from weightship.model.model import Json, Model
from weightship.model.runtime import runtime_tensors
from weightship.recipe.model import Loading
from weightship.tensors.compare import same_samples
from weightship.tensors.lazy import Tensor


def with_numbered_labels(model: Model, count: int) -> Model:
    names = [f"LABEL_{index}" for index in range(count)]

    def name_labels(config: Json) -> None:
        config.pop("num_labels", None)
        config["id2label"] = {str(index): name for index, name in enumerate(names)}
        config["label2id"] = {name: index for index, name in enumerate(names)}

    return model.patched(CONFIG, name_labels)


def with_trained_labels(
    recipe: Loading, inputs: Inputs, model: Model, adapters: Sequence[Adapter]
) -> Model:
    """The base's names are for the base's head. A config that training saved has the right ones."""
    count = getattr(architecture_of(model).config, "num_labels", 0)
    if isinstance(given := recipe.config.get("id2label"), dict | list) and len(given) != count:
        raise InputError(
            f"config.id2label names {len(given)} labels, but the trained head has {count}."
        )
    # The last input with a config gave the names.
    found = [each for each in (inputs.base, inputs.checkpoint, *inputs.adapters) if each]
    named_by = [each for each in found if CONFIG in each.files][-1]
    if named_by is found[-1] or named_by.is_adapter_alone:
        return model
    tensors = runtime_tensors(model)
    for adapter in adapters:
        tensors |= {keys.plain_name(key): tensor for key, tensor in adapter.saved().items()}
    adapted = [f"{module}.weight" for adapter in adapters for module in adapter.modules(*FACTORS)]
    is_retrained = _is_head_retrained(model, named_by.weights.tensors, tensors, adapted)
    return with_numbered_labels(model, count) if is_retrained else model


def _head_tensors(model: Model) -> list[str]:
    """The run-time tensors that have an entry for each label."""
    architecture = architecture_of(model)
    count = getattr(architecture.config, "num_labels", None)
    if not model.json().get("id2label") or not count:
        return []
    wider = architecture_of(with_numbered_labels(model, count + 1)).shapes
    return [name for name, shape in architecture.shapes.items() if wider.get(name) != shape]


def _is_head_retrained(
    model: Model, base: Mapping[str, Tensor], trained: Mapping[str, Tensor], adapted: Iterable[str]
) -> bool:
    """`base` is by stored name, and may be empty; `trained` and `adapted` by run-time name."""
    head = _head_tensors(model)
    before = runtime_tensors(replace(model, tensors=base)) if head else {}
    return bool(set(head) & set(adapted)) or any(
        name not in before or not same_samples(trained[name], before[name])
        for name in head
        if name in trained
    )
