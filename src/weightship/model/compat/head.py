"""Whether the head shares the embedding: readers differ on where that is said, and on caring."""

from dataclasses import replace

from weightship.changes import Change, action, remark
from weightship.checkpoints.files.known_names import CONFIG
from weightship.model.architecture import Architecture, architecture_of
from weightship.model.model import Json, Model, sections
from weightship.model.runtime import TIE_FLAG, runtime_tensors, with_runtime_tensors
from weightship.model.vocab_size import text_config, text_section
from weightship.tensors.compare import same_values

_VLLM = "vLLM refuses it"
_NOT_IN_LLAMA_CPP = f"{_VLLM}, and llama.cpp and Ollama have no separate head for this family"
_DROPPED = f"{_VLLM}; llama.cpp and Ollama drop the trained head, and give wrong answers"
_BY_VERSION = (
    "vLLM refuses it, and llama.cpp and Ollama may drop the trained head and give wrong answers, "
    "unless their version has a separate head for this family"
)
# The families that some runtime has no separate head for, by their language model's type.
_WHEN_UNTIED = {
    "gemma": _DROPPED,
    "gemma2": _DROPPED,
    "gemma3_text": _BY_VERSION,
    "gemma3n_text": _BY_VERSION,
    "cohere": _NOT_IN_LLAMA_CPP,
    "cohere2": _NOT_IN_LLAMA_CPP,
    "mpt": _VLLM,
}


def with_readable_head(model: Model) -> tuple[Model, list[Change]]:
    names = _head_and_embedding(architecture_of(model))
    if names is None:
        return model, []
    config, family, changes = text_config(model), text_config(model).model_type, []
    if family == "mt5" or hasattr(config, "scale_decoder_outputs"):
        return _with_t5_flag(model, *names)
    if not _is_tied(model, *names) and (family in _WHEN_UNTIED or family.startswith("gemma")):
        tensors = runtime_tensors(model)
        if same_values(*(tensors[name] for name in names)):
            model = with_runtime_tensors(model.patched(CONFIG, _tie), {})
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
    return _with_nested_flag(model, _is_tied(model, *names)), changes


def _head_and_embedding(architecture: Architecture) -> tuple[str, str] | None:
    skeleton = architecture.skeleton
    try:
        layers = skeleton.get_output_embeddings(), skeleton.get_input_embeddings()
    except NotImplementedError:  # The model takes no tokens.
        return None
    names = {id(layer): f"{name}.weight" for name, layer in architecture.modules.items()}
    head, embedding = (names.get(id(layer), "") for layer in layers)
    return (head, embedding) if {head, embedding} <= architecture.shapes.keys() else None


def _is_tied(model: Model, head: str, embedding: str) -> bool:
    return any({head, embedding} <= set(group) for group in architecture_of(model).ties)


def _tie(config: Json) -> None:
    config[TIE_FLAG] = True
    for section in sections(config):
        if TIE_FLAG in section:
            section[TIE_FLAG] = True


def _with_nested_flag(model: Model, is_tied: bool) -> Model:
    """transformers 5 reads a multimodal model's flag at the top, and 4 in `text_config`."""
    config = model.json()
    text = config.get("text_config") if text_section(model) == "text_config" else None
    is_of_5 = str(config.get("transformers_version")).startswith("5.")
    if not isinstance(text, dict) or not (TIE_FLAG in text or is_of_5):
        return model
    return model.patched(CONFIG, lambda config: config["text_config"].update({TIE_FLAG: is_tied}))


def _with_t5_flag(model: Model, head: str, embedding: str) -> tuple[Model, list[Change]]:
    """Before transformers 5, T5's one flag both tied the head and scaled the head's input."""
    is_scaled = getattr(text_config(model), "scale_decoder_outputs", False)
    is_untied = model.json().get(TIE_FLAG) is False
    if text_section(model) or is_scaled != is_untied:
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
