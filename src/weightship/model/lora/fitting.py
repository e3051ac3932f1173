"""Sets a base up as it was when an adapter was trained: its class, head and vocabulary size."""

from dataclasses import replace

import transformers

from weightship.checkpoints.files.known_names import CONFIG
from weightship.checkpoints.keys import plain_name
from weightship.model.architecture import architecture_of
from weightship.model.assembly import main_dtype
from weightship.model.labels import with_numbered_labels
from weightship.model.layout import layout_of
from weightship.model.lora.adapter import FACTORS, Adapter
from weightship.model.lora.edits import Layers
from weightship.model.model import Model
from weightship.model.runtime import runtime_tensors, with_runtime_tensors
from weightship.model.vocab_size import fitted_to, vocabulary_axes
from weightship.tensors.lazy import Tensor

_HEADS = {
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
}
_BODIES = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "FEATURE_EXTRACTION": "MODEL_MAPPING",
}


def fitted_to_adapter(model: Model, adapter: Adapter) -> Model:
    """The base, with the adapter's own tensors where it has none of that name or size."""
    model = _as_trained_class(model, adapter)
    layers = Layers(architecture_of(model), model.tensors)
    saved = {
        target: tensor
        for key, tensor in adapter.saved().items()
        if (target := layers.find(plain_name(key))) in layers.architecture.shapes and target
    }
    before = runtime_tensors(model)
    resized = _with_labels(fitted_to(model, {name: t.shape for name, t in saved.items()}), saved)
    shapes = architecture_of(resized).shapes
    new = {
        name: tensor
        for name, tensor in saved.items()
        if tensor.shape == shapes[name]
        and (name not in before or before[name].shape != tensor.shape)
    }
    for group in layers.architecture.ties:
        # Resizing keeps the tie; a copy that training changed is put in by the merge.
        if leader := next((name for name in group if name in new), None):
            new |= {name: new[leader] for name in group if before.get(name) is before.get(leader)}
    return with_runtime_tensors(resized, new) if new else resized


def serving_dtypes(fitted: Model, base: Model) -> dict[str, str]:
    """The dtype of each stored tensor: the base's, also where the adapter brought a wider one."""
    usual = main_dtype(base.tensors)
    own = {id(tensor) for tensor in base.tensors.values()}
    return {
        name: tensor.dtype
        if id(tensor) in own or not tensor.dtype.endswith(("float16", "float32"))
        else getattr(base.tensors.get(name), "dtype", usual)
        for name, tensor in fitted.tensors.items()
    }


def _as_trained_class(model: Model, adapter: Adapter) -> Model:
    own = architecture_of(model)
    task, recorded = str(adapter.config.get("task_type")), adapter.config.get("auto_mapping")

    def class_for(tasks: dict[str, str]) -> str | None:
        classes = getattr(transformers, tasks[task]) if task in tasks else {}
        found = classes.get(type(own.config), None)
        return found.__name__ if isinstance(found, type) else None

    named = recorded.get("base_model_class") if isinstance(recorded, dict) else None
    named = named if hasattr(transformers, str(named)) else None
    for name in filter(None, (named, class_for(_HEADS), own.name, class_for(_BODIES))):
        candidate = model if name == own.name else replace(model, class_name=name)
        layers = Layers(architecture_of(candidate), model.tensors)
        if all(map(layers.has_layer, adapter.modules(*FACTORS))):
            return candidate if candidate is model else _with_class(model, candidate)
    return model


def _with_class(before: Model, after: Model) -> Model:
    old, new = architecture_of(before), architecture_of(after)
    if new.skeleton.base_model is new.skeleton:
        return after  # Only the body was trained, and the base's head stays as it is.
    used = [
        {
            source
            for sources in layout_of(each, before.tensors).sources.values()
            for source in sources
        }
        for each in (old, new)
    ]
    tensors = {name: t for name, t in before.tensors.items() if name not in used[0] - used[1]}
    after = replace(after, tensors=tensors)
    return after.patched(CONFIG, lambda config: config.update(architectures=[new.name]))


def _with_labels(model: Model, saved: dict[str, Tensor]) -> Model:
    architecture = architecture_of(model)
    labels = getattr(architecture.config, "num_labels", None)
    counts = {
        tensor.shape[0]
        for name, tensor in saved.items()
        if tensor.shape[:1] != architecture.shapes[name][:1] == (labels,)
        and tensor.shape
        and name not in vocabulary_axes(model)
    }
    return with_numbered_labels(model, counts.pop()) if len(counts) == 1 else model
