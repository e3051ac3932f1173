"""Makes a model's output head load correctly in other readers than transformers 5.

Readers differ on where the config says that the head shares the embeddings, and some assume that it
does whatever the config says. An export asks here whether its runtime is one of those.
"""

from dataclasses import replace
from typing import Literal

from weightship.changes import Change, action, remark
from weightship.checkpoints.files.known_names import CONFIG
from weightship.errors import InputError
from weightship.model.architecture import (
    Architecture,
    architecture_of,
    text_config,
    text_config_key,
)
from weightship.model.compat.vllm_backend import (
    TRANSFORMERS_BACKEND,
    has_transformers_backend,
    loses_per_layer_embeddings,
)
from weightship.model.model import Json, Model, config_sections
from weightship.model.runtime_tensors import TIE_FLAG, runtime_tensors, with_runtime_tensors
from weightship.tensors.compare import same_values

Runtime = Literal["vLLM", "SGLang", "llama.cpp", "mlx-lm"]

_ALWAYS_TIED = ("gemma", "gemma2", "cohere", "cohere2")
# By runtime, the types of language model for which its own code takes the embeddings as the head.
_WITHOUT_HEAD: dict[Runtime, tuple[str, ...]] = {
    "vLLM": (*_ALWAYS_TIED, "cohere2_moe", "gemma3_text", "gemma3n_text", "lfm2", "mpt"),
    "SGLang": (*_ALWAYS_TIED, "gemma3_text"),
    "llama.cpp": _ALWAYS_TIED,
    "mlx-lm": (*_ALWAYS_TIED, "gemma3n_text", "lfm2", "lfm2_moe"),
}


def runtimes_without_head(model: Model) -> list[Runtime]:
    """Returns the runtimes whose own code would not use the model's head, as it is not tied."""
    family = text_config(model).model_type
    runtimes = [runtime for runtime, families in _WITHOUT_HEAD.items() if family in families]
    names = _head_and_embedding(architecture_of(model)) if runtimes else None
    return runtimes if names and not _is_tied(model, *names) else []


def vllm_options(model: Model) -> tuple[str, ...]:
    """Returns the options that `vllm serve` needs to use the whole model: usually none.

    transformers' code builds the head as the config says.

    Raises:
        InputError: No option makes vLLM use the head.
    """
    if not has_transformers_backend(model):
        require_head_is_used(model, "vLLM")
    is_own_code_wrong = "vLLM" in runtimes_without_head(model) or loses_per_layer_embeddings(model)
    return TRANSFORMERS_BACKEND if is_own_code_wrong else ()


def require_head_is_used(model: Model, runtime: Runtime) -> None:
    """Raises InputError if `runtime` would answer with the embeddings in place of the head."""
    if runtime in runtimes_without_head(model):
        raise InputError(
            f"{runtime} has no separate head for a {text_config(model).model_type} model, and the "
            f"head of {model.label} differs from its embeddings.\nRemove that export from the "
            "recipe. To keep the two tied, adapt neither, or train with ensure_weight_tying."
        )


def with_compatible_head(model: Model) -> tuple[Model, list[Change]]:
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
    runtimes = runtimes_without_head(model)
    if runtimes or (family.startswith("gemma") and not _is_tied(model, *names)):
        tensors = runtime_tensors(model)
        if same_values(*(tensors[name] for name in names)):
            model = with_runtime_tensors(model.patched(CONFIG, _set_tied), {})
            changes.append(action("Tied", "tie", "the head to the embeddings, which it equals."))
        elif runtimes:
            changes.append(_untied_remark(model, runtimes))
    return _with_tie_flag_in_text_config(model, _is_tied(model, *names)), changes


def _untied_remark(model: Model, runtimes: list[Runtime]) -> Change:
    """Returns a remark on the `runtimes` that would not use the model's head, and on what does."""
    can_vllm = has_transformers_backend(model)
    in_vllm = f", or with `vllm serve {' '.join(TRANSFORMERS_BACKEND)}`" if can_vllm else ""
    return remark(
        f"The head differs from the embeddings, so the {text_config(model).model_type} code of "
        f"{', '.join(runtimes)} answers wrongly or refuses this model. Serve it with "
        f"transformers{in_vllm}."
    )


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
