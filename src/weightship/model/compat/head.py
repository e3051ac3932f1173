"""Makes a model's head and vision tower load correctly in other readers than transformers 5.

Readers differ on where the config says that the head shares the embeddings, and some assume that it
does whatever the config says. Older ones also expect other names for a vision tower.
"""

from dataclasses import replace

from weightship.changes import Change, action, remark
from weightship.checkpoints.files.known_names import CONFIG
from weightship.model.architecture import (
    Architecture,
    architecture_of,
    text_config,
    text_config_key,
)
from weightship.model.compat.config import with_older_keys
from weightship.model.compat.draft_layers import with_draft_layers_as_counted
from weightship.model.layout import layout_of
from weightship.model.model import Json, Model, config_sections
from weightship.model.plan import Plan
from weightship.model.runtime_tensors import TIE_FLAG, runtime_tensors, with_runtime_tensors
from weightship.model.vocabulary.chat_template import check_templates_terminate
from weightship.tensors.compare import same_values

_VLLM = "vLLM refuses it"
_NOT_IN_LLAMA_CPP = f"{_VLLM}, and llama.cpp and Ollama have no separate head for this family"
_DROPPED = f"{_VLLM}; llama.cpp and Ollama drop the trained head, and give wrong answers"
_BY_VERSION = (
    "vLLM refuses it, and llama.cpp and Ollama may drop the trained head and give wrong answers, "
    "unless their version has a separate head for this family"
)
# The families for which some runtime has no separate head, by their language model's type, each
# with what goes wrong.
_WHEN_UNTIED = {
    "gemma": _DROPPED,
    "gemma2": _DROPPED,
    "gemma3_text": _BY_VERSION,
    "gemma3n_text": _BY_VERSION,
    "cohere": _NOT_IN_LLAMA_CPP,
    "cohere2": _NOT_IN_LLAMA_CPP,
    "mpt": _VLLM,
}
_TOWER_CLASSES = ("CLIPVisionModel", "SiglipVisionModel", "Siglip2VisionModel")
_TOWER, _LEVEL = "vision_tower.", "vision_model."


def plan_compatible_model(plan: Plan) -> Plan:
    """Edits the planned model so that other runtimes load the same model as transformers 5 does.

    The edits, for transformers 4, vLLM and llama.cpp, cover the tie between the head and the
    embeddings, the names of a vision tower's tensors, the layers for multi-token prediction, and
    older config keys. Where no edit can help, the plan gets a warning. The release of an unmerged
    adapter is left as it is, since it is loaded with the base's config.

    Raises:
        TemplateOverLimit: A chat template would hang a server. This is checked for adapters too.
    """
    check_templates_terminate(plan.release.model)
    if plan.release.adapters:
        return plan
    model, head_changes = _with_compatible_head(plan.release.model)
    base = plan.inputs.base
    has_base_names = bool(base and model.tensors.keys() & base.weights.tensors.keys())
    model, tower_changes = _with_older_tower_names(model, has_base_names=has_base_names)
    model, draft_changes = with_draft_layers_as_counted(model, plan.inputs)
    model, key_changes = with_older_keys(model)
    changes = [*head_changes, *tower_changes, *draft_changes, *key_changes]
    return plan.after(replace(plan.release, model=model), changes)


def _with_compatible_head(model: Model) -> tuple[Model, list[Change]]:
    """Sets `tie_word_embeddings` so that all runtimes load the same output head, where possible.

    Some runtimes have no separate head for families such as Gemma. There, an untied head that
    equals the embeddings is tied again, and one that differs gets a remark. T5 and multimodal
    models have the flag set as transformers 4 expects it.

    Returns:
        The model and the changes to report.
    """
    names = _head_and_embedding(architecture_of(model))
    if names is None:
        return model, []
    config, family, changes = text_config(model), text_config(model).model_type, []
    if family == "mt5" or hasattr(config, "scale_decoder_outputs"):
        return _with_t5_tie_flag(model, *names)
    if not _is_tied(model, *names) and (family in _WHEN_UNTIED or family.startswith("gemma")):
        tensors = runtime_tensors(model)
        if same_values(*(tensors[name] for name in names)):
            model = with_runtime_tensors(model.patched(CONFIG, _set_tied), {})
            changes.append(action("Tied", "tie", "the head to the embeddings, which it equals."))
        elif family in _WHEN_UNTIED:
            changes.append(
                remark(
                    f"Not every runtime can serve this {family} model, because its head differs "
                    f"from its embeddings: {_WHEN_UNTIED[family]}. transformers serves it "
                    "rightly. To keep the two tied, adapt neither, or train with "
                    "ensure_weight_tying."
                )
            )
    return _with_tie_flag_in_text_config(model, _is_tied(model, *names)), changes


def _head_and_embedding(architecture: Architecture) -> tuple[str, str] | None:
    """Returns the state-dict names of the output head's weight and the input embedding's weight.

    Returns None if the model lacks either.
    """
    skeleton = architecture.skeleton
    try:
        layers = skeleton.get_output_embeddings(), skeleton.get_input_embeddings()
    except NotImplementedError:  # The model takes no tokens.
        return None
    names = {id(layer): f"{name}.weight" for name, layer in architecture.modules.items()}
    head, embedding = (names.get(id(layer), "") for layer in layers)
    return (head, embedding) if {head, embedding} <= architecture.shapes.keys() else None


def _is_tied(model: Model, head: str, embedding: str) -> bool:
    """Tells whether transformers would make the two named tensors share their storage."""
    return any({head, embedding} <= set(group) for group in architecture_of(model).ties)


def _set_tied(config: Json) -> None:
    """Switches `tie_word_embeddings` on in a config, and in each nested one that has it."""
    config[TIE_FLAG] = True
    for section in config_sections(config):
        if TIE_FLAG in section:
            section[TIE_FLAG] = True


def _with_tie_flag_in_text_config(model: Model, is_tied: bool) -> Model:
    """Writes `is_tied` as `tie_word_embeddings` into a multimodal model's `text_config`.

    transformers 5 reads the flag at the top, and 4 in `text_config`. The flag is added where
    `text_config` lacks it only if transformers 5 saved the config.
    """
    config = model.json()
    text = config.get("text_config") if text_config_key(model) == "text_config" else None
    is_of_5 = str(config.get("transformers_version")).startswith("5.")
    if not isinstance(text, dict) or not (TIE_FLAG in text or is_of_5):
        return model
    return model.patched(CONFIG, lambda config: config["text_config"].update({TIE_FLAG: is_tied}))


def _with_t5_tie_flag(model: Model, head: str, embedding: str) -> tuple[Model, list[Change]]:
    """Sets a T5's `tie_word_embeddings` so that transformers 4 scales the head's input as 5 does.

    Before transformers 5, that one flag both tied the head and scaled the head's input. An unscaled
    model is therefore untied, and stores its head. A scaled model whose head differs from its
    embeddings cannot be expressed, and gets a remark.

    Args:
        head: The name of the output head's weight.
        embedding: The name of the input embedding's weight.

    Returns:
        The model and the changes to report.
    """
    is_scaled = getattr(text_config(model), "scale_decoder_outputs", False)
    is_untied = model.json().get(TIE_FLAG) is False
    if text_config_key(model) or is_scaled != is_untied:
        return model, []
    tensors = runtime_tensors(model)
    if is_scaled and not same_values(tensors[head], tensors[embedding]):
        return model, [
            remark(
                "Only transformers 5 can serve this model: its head differs from its embeddings, "
                "and older readers do not scale the input of such a head, so they give wrong "
                "answers."
            )
        ]
    if not (is_scaled or TIE_FLAG in model.json()):
        return model, []  # mT5 is untied by default.
    model = model.patched(CONFIG, lambda config: config.update({TIE_FLAG: is_scaled}))
    if not is_scaled:
        model = replace(model, tensors={**model.tensors, head: tensors[head]})
    return model, [
        action("Set", "set", f"{TIE_FLAG}, by which older readers scale the head's input.")
    ]


def _with_older_tower_names(model: Model, *, has_base_names: bool) -> tuple[Model, list[Change]]:
    """Adds `vision_model.` to the stored names of a CLIP or SigLIP tower, where they lack it.

    Loaders older than transformers 5 find the vision tower only under that name, and otherwise
    leave it untrained. transformers 5 reads both names, and saves the shorter one unless it loaded
    the longer.

    Args:
        has_base_names: Whether the tensors are named as the base's. Then they keep their names, so
            that tools can compare the release with its base.

    Returns:
        The model, and a change that reports the renaming, or warns that it could not be done.
    """
    architecture = architecture_of(model)
    towers = [layer for name, layer in architecture.modules.items() if f"{name}.".endswith(_TOWER)]
    short = {name for name in model.tensors if _TOWER in name and _LEVEL not in name}
    if not (short and any(type(tower).__name__ in _TOWER_CLASSES for tower in towers)):
        return model, []
    tensors = {
        name.replace(_TOWER, _TOWER + _LEVEL) if name in short else name: tensor
        for name, tensor in model.tensors.items()
    }
    before, after = (layout_of(architecture, each).shapes for each in (model.tensors, tensors))
    if has_base_names or before != after:
        return model, [
            remark(
                "Only transformers 5 finds this model's vision tower, whose tensors are named "
                f"without `{_LEVEL}`; older readers give wrong answers about images."
            )
        ]
    return replace(model, tensors=tensors), [
        action("Named", "name", "the vision tower's tensors for older readers.")
    ]
