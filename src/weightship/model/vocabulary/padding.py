"""What a model computes from the padding id in its config."""

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import CONFIG
from weightship.errors import InputError
from weightship.model.architecture import architecture_of
from weightship.model.model import Json, Model
from weightship.model.plan import Plan
from weightship.model.vocab_size import text_config, text_settings

PAD_ID = "pad_token_id"


def pad_id(model: Model) -> int | None:
    return getattr(text_config(model), PAD_ID, None)


def scores_by_padding(model: Model) -> bool:
    """Says whether a model is a decoder's classifier, which scores the last unpadded token."""
    return hasattr(architecture_of(model).skeleton, "score")


def counts_positions_from_padding(model: Model) -> bool:
    """As RoBERTa does: with another id, every token would get another position."""
    return any(
        "pos" in name.rpartition(".")[2] and getattr(layer, "padding_idx", None) is not None
        for name, layer in architecture_of(model).modules.items()
    )


def takes_padding_from_tokenizer(model: Model, base: Checkpoint) -> bool:
    """Whether it is a classifier whose config says nothing of the padding that training used.

    A decoder's head scores the last token that is not padding, so trainers give the model their
    tokenizer's id. A config that training saved holds that already, as may the recipe's.
    """
    architecture = architecture_of(model)
    if not architecture.name.endswith("ForSequenceClassification") or CONFIG not in base.files:
        return False
    is_bases = model.files[CONFIG].label == base.files[CONFIG].label
    if not is_bases or _stated(model, model.json()) != _stated(model, base.json(CONFIG) or {}):
        return False
    is_built_in = counts_positions_from_padding(model) or architecture.config.is_encoder_decoder
    return pad_id(model) is None or not is_built_in


def check_padding_is_carried(plan: Plan) -> None:
    """An unmerged adapter has no config. Where the base's names no id, loaders ask for one."""
    model, base = plan.source.model, plan.inputs.base
    if not (plan.release.adapters and base and scores_by_padding(model)):
        return
    stale = _stated(model, base.json(CONFIG) or {})
    if stale not in (None, pad_id(model)):
        raise InputError(
            f"The classifier was trained with the padding id {pad_id(model)}, but an unmerged "
            f"adapter is loaded with the config of {base.label}, which says {stale}. It would "
            "score the wrong token.\nSet lora.merge: true."
        )


def _stated(model: Model, config: Json) -> object:
    """Returns the padding id that a config's JSON states, where `pad_id` may give a default."""
    return text_settings(model, config).get(PAD_ID)
