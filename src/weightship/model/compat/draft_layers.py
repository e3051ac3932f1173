"""Makes a release's config agree with its layers for multi-token prediction.

Qwen3.5, DeepSeek-V3 and others are published with such draft layers, which servers use to decode
speculatively. transformers drops their tensors on loading, and keeps their count in the config. So
a full fine-tune counts layers that it lacks, and a reader that trusts the count cannot load it.

A draft only proposes tokens, which the model then accepts or rejects. So neither an untrained draft
layer nor a missing one changes an answer.
"""

import re
from collections.abc import Iterable
from dataclasses import replace

from weightship.changes import Change, action
from weightship.checkpoints.files.known_names import CONFIG
from weightship.checkpoints.inputs import Inputs
from weightship.model.architecture import text_config, text_config_json
from weightship.model.assembly import base_model, main_dtype
from weightship.model.model import Json, Model, config_sections
from weightship.model.runtime_tensors import runtime_tensors
from weightship.model.vocab_size import vocab_size, vocabulary_axes
from weightship.progress import counted
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import cast

DRAFT_COUNT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
# Draft layers are stored under a name of their own, or are numbered on from the decoder's.
_OWN_NAME = re.compile(r"(^|\.)mtp[._]")
_DECODER_LAYER = re.compile(r"(?:model\.|language_model\.)*layers\.(\d+)\.")
# The config keys that decide the shapes in a layer.
_SHAPE_KEY = re.compile(r"(?!vocab).*(_size|hidden_layers|_experts|_heads|_dim|_rank)")


def with_draft_layers_as_counted(model: Model, inputs: Inputs) -> tuple[Model, list[Change]]:
    """Gives a model that lacks its draft layers those of the base, or else sets their count to 0.

    The base's are taken if its weights are open, and it is a model of the same shape.

    Returns:
        The model and the changes to report.
    """
    changes = []
    if not _draft_names(model, model.tensors):
        drafts = _drafts_of_base(model, inputs)
        if not drafts:
            return _with_none_counted(model)
        model = replace(model, tensors={**model.tensors, **drafts})
        rest = f"{counted(len(drafts), 'tensor')} for multi-token prediction from the base."
        changes.append(action("Took", "take", rest))
    return _with_rows_for_new_tokens(model, inputs), changes


def _draft_names(model: Model, names: Iterable[str]) -> list[str]:
    """Returns those of the stored `names` that belong to draft layers of a model like `model`."""
    depth = getattr(text_config(model), "num_hidden_layers", None)

    def is_past_the_decoder(name: str) -> bool:
        """Tells whether a tensor lies in a layer whose number is beyond the config's last."""
        layer = _DECODER_LAYER.match(name)
        return layer is not None and isinstance(depth, int) and int(layer[1]) >= depth

    return [name for name in names if _OWN_NAME.search(name) or is_past_the_decoder(name)]


def _stated_counts(model: Model) -> dict[str, object]:
    """Returns the numbers of draft layers by their config keys, with the class's default if any."""
    sections = (*config_sections(model.json()), text_config(model).to_dict())
    stated = ((key, each.get(key)) for each in sections for key in DRAFT_COUNT_KEYS)
    return {key: count for key, count in stated if count is not None}


def _drafts_of_base(model: Model, inputs: Inputs) -> dict[str, Tensor]:
    """Returns the base's draft layers in the model's dtype, or `{}` if it has none that fit."""
    counts = _stated_counts(model)
    if inputs.base is None or (counts and not any(counts.values())):
        return {}
    if not _draft_names(model, inputs.base.weights.tensors):
        return {}
    own, theirs = text_config_json(model, model.json()), _text_config_of_base(inputs)
    if not theirs or any(own.get(k, v) != v for k, v in theirs.items() if _SHAPE_KEY.fullmatch(k)):
        return {}
    base = base_model(model, inputs)[0].tensors
    usual, wanted = main_dtype(base), main_dtype(model.tensors)
    return {
        name: cast(base[name], wanted) if base[name].dtype == usual else base[name]
        for name in _draft_names(model, base)
    }


def _text_config_of_base(inputs: Inputs) -> Json:
    """Returns the language model's part of the base's config.json, or `{}` if there is no base."""
    config = (inputs.base.json(CONFIG) if inputs.base else None) or {}
    return config.get("text_config") or config


def _with_none_counted(model: Model) -> tuple[Model, list[Change]]:
    """Sets the config's number of draft layers to 0, and reports that if it was not."""
    counts = {key: count for key, count in _stated_counts(model).items() if count}
    if not counts:
        return model, []
    depth = getattr(text_config(model), "num_hidden_layers", 0)
    with_drafts = {depth + count for count in counts.values() if isinstance(count, int)}

    def count_none(config: Json) -> None:
        """Removes the draft layers from a parsed config.json, in place."""
        text = text_config_json(model, config)
        for key in counts:
            for section in [each for each in config_sections(config) if key in each] or [text]:
                section[key] = 0
        # Step 3 lists a setting for each layer, and goes on to the draft layers.
        for key, value in text.items():
            is_padded = isinstance(value, list) and len(value) in with_drafts
            if is_padded and getattr(text_config(model), key, None) != value:
                text[key] = value[:depth]

    rest = (
        f"`{min(counts)}` to 0, as the checkpoint has no layers for multi-token prediction. "
        "They are taken from `base`, if that is a folder which has them."
    )
    return model.patched(CONFIG, count_none), [action("Set", "set", rest)]


def _with_rows_for_new_tokens(model: Model, inputs: Inputs) -> Model:
    """Renews a draft layer's copies of the embedding and the head, if the vocabulary was resized.

    DeepSeek-V3 and GLM store such copies, and readers require one row for each token in them too.
    """
    size = vocab_size(model)
    published = {
        section.get("vocab_size")
        for found in filter(None, (inputs.base, inputs.checkpoint))
        for section in config_sections(found.json(CONFIG) or {})
    }
    copies = {
        name: own
        for name in _draft_names(model, model.tensors)
        for ending, own in (("embed_tokens.weight", "embed_tokens"), ("head.weight", "lm_head"))
        if name.endswith(ending) and model.tensors[name].shape[0] in published - {size}
    }
    if not copies:
        return model
    runtime, tensors = runtime_tensors(model), dict(model.tensors)
    by_module = {name.split(".")[-2]: name for name in vocabulary_axes(model)}
    for name, own in copies.items():
        tensors[name] = runtime[by_module[own]] if own in by_module else tensors[name]
    return replace(model, tensors=tensors)
