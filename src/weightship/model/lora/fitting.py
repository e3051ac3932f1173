"""Makes a base and an adapter fit each other as they did in training.

`fitted_to_adapter` changes the base: its class, its head and its vocabulary size.
`with_current_modules` changes the adapter, which may have been trained on modules that transformers
has since renamed or removed, on just the text model of a multimodal one, or on a whole pipeline of
sentence-transformers.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import transformers

from weightship.changes import Change, action
from weightship.checkpoints.files.known_names import CONFIG
from weightship.checkpoints.keys import plain_name
from weightship.errors import InputError, listed
from weightship.model.architecture import Architecture, architecture_of
from weightship.model.classifier import with_numbered_labels
from weightship.model.layout import layout_of, renamed_to
from weightship.model.lora.adapter import LORA_B, Adapter, PatternIndex
from weightship.model.lora.config import peft_config
from weightship.model.lora.edits import ADAPTABLE_LAYERS, Layers
from weightship.model.lora.packing import needs_packing
from weightship.model.lora.single_experts import slot_of
from weightship.model.lora.unsloth import with_plain_router
from weightship.model.model import Model
from weightship.model.runtime_tensors import runtime_tensors, with_runtime_tensors
from weightship.model.vocab_size import vocabulary_axes, with_trained_vocab_size
from weightship.progress import counted
from weightship.tensors.lazy import Tensor

# For each of PEFT's task types, transformers' mapping from a config to the class for that task.
_TASKS_WITH_NEW_HEAD = {
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
}
_OTHER_TASKS = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "FEATURE_EXTRACTION": "MODEL_MAPPING",
}
# With these, a module may have an effect although its `lora_B` is zero, or may not be a layer.
_MORE_THAN_FACTORS = ("use_dora", "lora_bias", "kasa_config", "target_parameters")
# A pipeline of sentence-transformers numbers its modules. The first holds the transformers model.
_IN_PIPELINE = re.compile(r"0\.(?:auto_)?model\.(.+)")


def fitted_to_adapter(model: Model, adapter: Adapter) -> Model:
    """Gives `model` the class, label count and vocabulary size that the adapter was trained with.

    If the adapter saved a tensor in full that the model lacks or has in another size, such as a new
    head or a resized embedding, the model gets that tensor. All other updates are left to the
    merge.
    """
    model = _as_trained_class(model, adapter)
    layers = Layers(architecture_of(model), model.tensors)
    saved = {
        target: tensor
        for key, tensor in adapter.saved().items()
        if (target := layers.find(plain_name(key))) in layers.architecture.shapes and target
    }
    before = runtime_tensors(model)
    resized = with_trained_vocab_size(model, {name: t.shape for name, t in saved.items()})
    resized = _with_trained_label_count(resized, saved)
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


def with_current_modules(adapter: Adapter, base: Model) -> tuple[Adapter, list[Change]]:
    """Renames an adapter's modules to those of `base`, and drops untrained ones that `base` lacks.

    That holds for an adapter that stays unmerged too. PEFT maps older names in its keys, but not in
    its patterns, and vLLM skips a module whose name it does not know. Nothing at all is changed if
    the base lacks every module or a trained one, for then the adapter is for another class or
    model.

    Returns:
        The adapter and the changes to report.

    Raises:
        InputError: The adapter changes a module of a pipeline other than its transformers model.
    """
    layers = Layers(architecture_of(base), base.tensors)
    _check_only_the_model_is_adapted(adapter)
    names, adapted = _current_names(adapter, layers), adapter.adapted()
    absent = {module for module in adapted if module not in names and not layers.has_layer(module)}
    if len(absent) == len(adapted) or not all(_is_untrained(adapter, module) for module in absent):
        return adapter, []  # It is for another class of this model, or for another model.
    changes = []
    if absent:
        adapter, change = _without_modules(adapter, absent)
        changes.append(change)
    if names:
        adapter = _with_renamed_modules(adapter, names, layers.architecture)
        old, new = min(names.items())
        rest = f"{len(names)} of the adapter's modules, such as `{old}` to `{new}`."
        changes.append(action("Renamed", "rename", rest))
    return adapter, changes


def without_idle_towers(adapter: Adapter, base: Model) -> tuple[Adapter, list[Change]]:
    """Drops a LoRA's untrained factors outside the language model, for which vLLM would refuse it.

    Training on text alone leaves them, if `target_modules` also matches a vision or audio tower.

    Returns:
        The adapter and the changes to report.
    """
    architecture = architecture_of(base)
    idle = {m for m in outside_language_model(adapter, architecture) if _is_untrained(adapter, m)}
    has_more_than_factors = any(map(adapter.config.get, _MORE_THAN_FACTORS)) or adapter.saved()
    if has_more_than_factors or not idle or idle == set(adapter.adapted()):
        return adapter, []
    adapter, change = _without_modules(adapter, idle)
    return _with_renamed_modules(adapter, {}, architecture), [change]


def outside_language_model(adapter: Adapter, architecture: Architecture) -> set[str]:
    """Returns the adapted modules of a multimodal model that are not its decoder's, or its head."""
    if not (decoder := _decoder_name(architecture)):
        return set()
    head = architecture.skeleton.get_output_embeddings()
    return {
        name
        for name in adapter.adapted()
        if not name.startswith(f"{decoder}.") and architecture.modules.get(name) is not head
    }


def _decoder_name(architecture: Architecture) -> str:
    """Returns the name of a multimodal model's language model, or "" for any other model."""
    if not hasattr(architecture.config, "text_config"):
        return ""
    decoder = architecture.skeleton.get_decoder()
    return next((name for name, layer in architecture.modules.items() if layer is decoder), "")


def _without_modules(adapter: Adapter, idle: set[str]) -> tuple[Adapter, Change]:
    """Returns the adapter without the modules that never ran, and the change to report."""
    tensors = {k: t for k, t in adapter.tensors.items() if _module_of(adapter, k) not in idle}
    rest = f"out {counted(len(idle), 'module')} that never ran, such as `{min(idle)}`."
    return replace(adapter, tensors=tensors), action("Left", "leave", rest)


def _as_trained_class(model: Model, adapter: Adapter) -> Model:
    """Switches the model to the transformers class that the adapter was trained on.

    That is the first of these to have every layer that the adapter targets: the class that PEFT
    recorded, the one with a new head for the adapter's `task_type` (such as
    `LlamaForSequenceClassification`), the model's own, and the usual one for another task, such as
    `CAUSAL_LM`. A class with another head loses the old head's tensors. If none fits, the model is
    returned unchanged.
    """
    own = architecture_of(model)
    task, recorded = str(adapter.config.get("task_type")), adapter.config.get("auto_mapping")

    def class_for(tasks: dict[str, str]) -> str | None:
        """Returns the name of this family's class for the adapter's task, if `tasks` lists it."""
        classes = getattr(transformers, tasks[task]) if task in tasks else {}
        found = classes.get(type(own.config), None)
        return found.__name__ if isinstance(found, type) else None

    named = recorded.get("base_model_class") if isinstance(recorded, dict) else None
    named = named if hasattr(transformers, str(named)) else None
    for name in filter(
        None, (named, class_for(_TASKS_WITH_NEW_HEAD), own.name, class_for(_OTHER_TASKS))
    ):
        candidate = model if name == own.name else replace(model, class_name=name)
        layers = Layers(architecture_of(candidate), model.tensors)
        if all(map(layers.has_layer, adapter.adapted())):
            return candidate if candidate is model else _switched_to_class(model, candidate)
    return model


def _switched_to_class(before: Model, after: Model) -> Model:
    """Returns `after` with its new class in `architectures`, and without the old class's head.

    The tensors dropped are those that the old class loads and the new one does not, such as
    `lm_head.weight`. If the new class has no head at all, as `LlamaModel` has none, `after` is
    returned unchanged.

    Args:
        before: The model as its old class.
        after: The same model with `class_name` set to the new class.
    """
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


def _with_trained_label_count(model: Model, saved: dict[str, Tensor]) -> Model:
    """Sets the number of labels to the size of the head that the adapter saved, if that differs.

    The labels are then named `LABEL_0`, `LABEL_1` and so on.

    Args:
        saved: The tensors that the adapter saved in full, by their names in the loaded model.
    """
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


def _is_untrained(adapter: Adapter, module: str) -> bool:
    """Tells whether a module has a `lora_B` that is all zero, as it is before any training."""
    factor = adapter.tensors.get(module + LORA_B)
    return factor is not None and not factor.load().any()


def _module_of(adapter: Adapter, key: str) -> str:
    """Returns the name of the base's module to which a key of an adapter's tensors belongs.

    `layers.0.q_proj.lora_A.weight` gives `layers.0.q_proj`, and `score.weight` gives `score`. A
    tensor that all layers share gives "".
    """
    owner = adapter.owner(key)
    return plain_name(key).rpartition(".")[0] if owner is None else plain_name(f"{owner}.")[:-1]


def _check_only_the_model_is_adapted(adapter: Adapter) -> None:
    """Raises InputError if an adapter around a pipeline also changes a module after the model."""
    if any(map(_IN_PIPELINE.fullmatch, adapter.tensors)):
        modules = {_module_of(adapter, k) for k in adapter.tensors if not _IN_PIPELINE.fullmatch(k)}
        if later := sorted(modules - {""}):
            raise InputError(
                f"{adapter.label} was trained around a whole sentence-transformers pipeline, and "
                f"also changes modules that lie outside its transformers model:{listed(later)}\n"
                "Load it around the pipeline with PEFT, call merge_and_unload().save_pretrained(), "
                "and release that folder."
            )


def _current_names(adapter: Adapter, layers: Layers) -> dict[str, str]:
    """Maps the adapter's module names to the base's, for the modules whose names differ.

    They differ if transformers has renamed a module since training, or if training had a wrapper
    around the model or only a part of it. Returns `{}` for an adapter that names experts one by
    one, if PEFT converts it itself.
    """
    architecture, names, has_single_experts = layers.architecture, {}, False
    for module in dict.fromkeys(_module_of(adapter, key) for key in adapter.tensors):
        if module in architecture.modules:
            continue
        match renamed_to(architecture, f"{module}.weight"):
            case (_, True):
                has_single_experts = True
            case (target, False):
                names[module] = target.removesuffix(".weight")
            case None if name := _name_in_whole_model(module, architecture):
                names[module] = name
    return {} if has_single_experts and not needs_packing(adapter, architecture) else names


def _name_in_whole_model(module: str, architecture: Architecture) -> str | None:
    """Returns the name in the base of a module that training saw under another root, or None.

    A pipeline of sentence-transformers holds the model, or only its body, under `0.model`.
    AutoModelForCausalLM loads the text model of a multimodal one alone, with its decoder under
    `model`. unsloth puts a linear layer inside a router.
    """
    candidates = [with_plain_router(module)]
    if inner := _IN_PIPELINE.fullmatch(module):
        candidates += [inner[1], f"{architecture.skeleton.base_model_prefix}.{inner[1]}"]
    elif hasattr(architecture.config, "text_config") and module.startswith("model."):
        candidates.append(_decoder_name(architecture) + module.removeprefix("model"))
    for name in candidates:
        if name != module and (name in architecture.modules or slot_of(architecture, name)):
            return name
    return None


def _with_renamed_modules(
    adapter: Adapter, names: Mapping[str, str], architecture: Architecture
) -> Adapter:
    """Returns the adapter with its modules renamed, in its tensors' keys and in its config.

    The config's patterns would no longer match, so `target_modules`, IA3's `feedforward_modules`
    and mappings such as `rank_pattern` are rewritten to list each module. `exclude_modules`,
    `layers_to_transform` and `layers_pattern` are cleared. `auto_mapping` names the base's class.

    Args:
        names: The new name for each old one.
    """
    adapted = {module: names.get(module, module) for module in adapter.adapted()}

    def current_key(key: str) -> str:
        """Renames the module in the key of a tensor."""
        module = _module_of(adapter, key)
        return names.get(module, module) + key.removeprefix(module)

    def by_module(patterns: dict[str, Any]) -> dict[str, Any]:
        """Returns a mapping such as `rank_pattern` with one entry for each renamed module."""
        if adapter.peft_type == "ADALORA":  # Its keys name tensors, and are no patterns.
            return {current_key(key): value for key, value in patterns.items()}
        index = PatternIndex(patterns)
        found = {new: index.matching(old) for old, new in adapted.items()}
        return {module: patterns[matches[0]] for module, matches in found.items() if matches}

    def current_entries(name: str) -> list[str]:
        """Renames one entry of `modules_to_save`, which is the end of a module's name."""
        inside = {old: f".{old}.".partition(f".{name}.") for old in names}
        found = {
            f".{names[old]}.".removesuffix(parts[2]) for old, parts in inside.items() if parts[1]
        }
        return sorted(each.strip(".") for each in found) or [name]

    config = dict(adapter.config)
    for field, value in adapter.config.items():
        if field in ("exclude_modules", "layers_to_transform", "layers_pattern"):
            config[field] = None
        elif field == "auto_mapping" and value:
            library = type(architecture.skeleton).__module__
            config[field] = {"base_model_class": architecture.name, "parent_library": library}
        elif field.endswith(("_pattern", "target_svd_config")) and isinstance(value, dict):
            config[field] = by_module(value)
    config["target_modules"] = sorted(
        {*adapted.values(), *_renamed_targets(adapter, names, architecture)}
    )
    if ends := config.get("feedforward_modules"):
        config["feedforward_modules"] = [
            new
            for old, new in adapted.items()
            if (re.fullmatch(ends, old) if isinstance(ends, str) else old.endswith(tuple(ends)))
        ]
    if saved := config.get("modules_to_save"):
        config["modules_to_save"] = [each for name in saved for each in current_entries(name)]
    tensors = {current_key(key): tensor for key, tensor in adapter.tensors.items()}
    return replace(adapter, config=config, tensors=tensors)


def _renamed_targets(
    adapter: Adapter, names: Mapping[str, str], architecture: Architecture
) -> set[str]:
    """Returns the new names of the layers that `target_modules` matches under their old names.

    They are found from the config and not from the tensors, so that the merge still notices a layer
    whose factors are missing from the file.

    Args:
        names: The new name for each of the adapter's old module names.
    """
    from peft.tuners.tuners_utils import check_target_module_exists

    config = peft_config(adapter)
    prefixes = {_differing_prefixes(old, new) for old, new in names.items()}
    return {
        name
        for name, layer in architecture.modules.items()
        for old, new in prefixes
        if isinstance(layer, ADAPTABLE_LAYERS) and name.startswith(new) and config.target_modules
        if check_target_module_exists(config, old + name.removeprefix(new))
    }


def _differing_prefixes(old: str, new: str) -> tuple[str, str]:
    """Cuts the common ending off two dotted names, except for the first part of that ending.

    For `model.layers.0.mlp` and `model.text.layers.0.mlp`, that leaves `model.layers` and
    `model.text.layers`.
    """
    before, after = old.split("."), new.split(".")
    while min(len(before), len(after)) > 1 and before[-2:] == after[-2:]:
        del before[-1], after[-1]
    return ".".join(before), ".".join(after)
