"""Knows when vLLM can run transformers' code for a model, and when its own code would be wrong."""

from weightship.changes import Change, remark
from weightship.model.architecture import architecture_of, text_config
from weightship.model.model import Model

TRANSFORMERS_BACKEND = ("--model-impl", "transformers")

_ATTENTION = {"full_attention", "sliding_attention"}


def has_transformers_backend(model: Model) -> bool:
    """Tells whether vLLM can run the model with transformers' code, which takes only attention."""
    kinds = set(getattr(text_config(model), "layer_types", None) or ())
    return architecture_of(model).skeleton.is_backend_compatible() and kinds <= _ATTENTION


def loses_per_layer_embeddings(model: Model) -> bool:
    """Tells whether the model is Gemma 3n's text part alone, which vLLM's own code gets wrong.

    That code looks the per-layer embeddings up only in the multimodal model.
    """
    return architecture_of(model).name == "Gemma3nForCausalLM"


def remarks_on_own_code(model: Model) -> list[Change]:
    """Returns a remark if vLLM's own code would leave out a part of the model, and else none."""
    if not loses_per_layer_embeddings(model):
        return []
    return [
        remark(
            "vLLM's own code leaves out this model's per-layer embeddings, and answers wrongly. "
            f"Serve it with `vllm serve {' '.join(TRANSFORMERS_BACKEND)}`."
        )
    ]
