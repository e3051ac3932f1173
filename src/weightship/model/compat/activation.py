"""Writes a reranker's activation where vLLM and older versions of sentence-transformers read it."""

from weightship.changes import Change, action
from weightship.checkpoints.files.known_names import CONFIG, SENTENCE_CONFIG
from weightship.model.model import Model

ACTIVATION_SECTION = "sentence_transformers"

_KEY = "activation_fn"
_OLDEST_KEY = "sbert_ce_default_activation_function"
_SIGMOID = "torch.nn.modules.activation.Sigmoid"


def with_activation_in_config(model: Model) -> tuple[Model, list[Change]]:
    """Copies a cross-encoder's activation into config.json, unless that implies the same one.

    sentence-transformers now saves it in a file of its own. A reader that knows only config.json
    puts the scores through a sigmoid, or through the base's activation.
    """
    config, saved = model.json(), model.json(SENTENCE_CONFIG).get(_KEY)
    section = config.get(ACTIVATION_SECTION) or {}
    implied = section.get(_KEY) or config.get(_OLDEST_KEY) or _SIGMOID
    if saved in (None, implied):
        return model, []
    renewed = {ACTIVATION_SECTION: section | {_KEY: saved}}
    model = model.patched(CONFIG, lambda each: each.update(renewed))
    return model, [action("Wrote", "write", "the scores' activation into config.json, for vLLM.")]
