"""The EOS and padding ids in a model's configs, and what the model computes from them.

An adapter is saved with its tokenizer but with no config. So a special token that training changed
is in the tokenizer alone, until `with_trained_roles` copies it into the configs.
"""

from weightship.changes import Change, action, remark
from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import CONFIG, GENERATION_CONFIG, is_tokenizer_file
from weightship.checkpoints.tokenizer import read_tokens
from weightship.errors import InputError
from weightship.model.architecture import architecture_of, text_config, text_config_json
from weightship.model.model import Json, Model, as_list
from weightship.model.overrides import with_generation
from weightship.model.plan import Plan
from weightship.model.vocab_size import has_audio_vocabulary, vocab_size

EOS_ID = "eos_token_id"
PAD_ID = "pad_token_id"


def with_trained_roles(model: Model, base: Checkpoint | None) -> tuple[Model, list[Change]]:
    """Copies the EOS and padding ids of a tokenizer that training saved into the model's configs.

    An EOS that differs from the base's is added to the stop ids. The padding id is set only for a
    sequence classifier whose config still has the base's. Nothing changes if the tokenizer is the
    base's own, or if the model writes audio codes, at which no token's id may stop it.

    Returns:
        The model and the changes to report.
    """
    if base is None or all(
        base.files.get(n) is f for n, f in model.files.items() if is_tokenizer_file(n)
    ):
        return model, []
    if has_audio_vocabulary(model):
        return model, []
    tokens, changes = read_tokens(model.files), []
    eos, pad = (tokens.roles.get(role, "") for role in ("eos_token", "pad_token"))
    stops = stop_ids(model)
    is_new = eos != read_tokens(base.files).roles.get("eos_token", eos)
    if is_new and eos in tokens.ids and tokens.ids[eos] not in stops:
        model = with_token_id(model, EOS_ID, [tokens.ids[eos], *stops])
        changes.append(remark(f"Generation also stops at `{eos}`, the trained tokenizer's EOS."))
    index = tokens.ids.get(pad)
    has_row = index is not None and index < (vocab_size(model) or 0)
    if has_row and index != pad_id(model) and _should_take_pad_id_from_tokenizer(model, base):
        model = with_token_id(model, PAD_ID, [tokens.ids[pad]])
        changes.append(
            action("Set", "set", f"the config's padding token to the trained tokenizer's `{pad}`.")
        )
    return model, changes


def check_padding_is_carried(plan: Plan) -> None:
    """Raises InputError if an unmerged classifier adapter would load with the wrong padding id.

    Such an adapter has no config, so loaders use the base's. A base whose config names no id
    passes, because loaders then ask for one.
    """
    model, base = plan.source.model, plan.inputs.base
    if not (plan.release.adapters and base and is_decoder_classifier(model)):
        return
    stale = _stated_pad_id(model, base.json(CONFIG) or {})
    if stale not in (None, pad_id(model)):
        raise InputError(
            f"The classifier was trained with the padding id {pad_id(model)}, but an unmerged "
            f"adapter is loaded with the config of {base.label}, which says {stale}. It would "
            "score the wrong token.\nSet lora.merge: true."
        )


def stop_ids(model: Model) -> list[int]:
    """Returns the ids at which `generate` stops: the generation config's, or else the config's."""
    in_config = getattr(text_config(model), EOS_ID, None)
    return as_list(model.json(GENERATION_CONFIG).get(EOS_ID, in_config))


def pad_id(model: Model) -> int | None:
    """Returns the padding id of the language model's config object, or None if it has none."""
    return getattr(text_config(model), PAD_ID, None)


def with_token_id(model: Model, key: str, ids: list[int]) -> Model:
    """Sets a key such as `eos_token_id` in the config, and in any generation config.

    A single id is written as a number, and several as a list. If a config also sets the key with
    `forced_` in front, such as `forced_eos_token_id`, that is set to `ids[0]`.
    """

    def set_id(config: Json) -> None:
        """Writes the ids under `key` into a parsed config and its text config, in place."""
        for holder in (config, text_config_json(model, config)):
            holder[key] = ids[0] if len(ids) == 1 else ids
            if holder.get(f"forced_{key}") is not None:
                holder[f"forced_{key}"] = ids[0]

    if GENERATION_CONFIG in model.files:
        model = model.patched(GENERATION_CONFIG, set_id)
    return model.patched(CONFIG, set_id)


def with_stop_ids(model: Model, ids: list[int], *, is_adapter: bool) -> Model:
    """Makes `ids` the ids at which generation stops, in each config that the release will have.

    An unmerged adapter has no config.json, so it gets a generation config if its base has none.
    """
    needs_file = is_adapter and GENERATION_CONFIG not in model.files
    if needs_file and architecture_of(model).skeleton.can_generate():
        model = with_generation(model, {EOS_ID: ids})
    return with_token_id(model, EOS_ID, ids)


def is_decoder_classifier(model: Model) -> bool:
    """Tells whether the model has a `score` head, as a decoder that classifies does.

    Such a classifier scores the last token that is not padding, so its output depends on the
    padding id.
    """
    return hasattr(architecture_of(model).skeleton, "score")


def has_padding_based_positions(model: Model) -> bool:
    """Tells whether the model counts token positions from its padding id, as RoBERTa does.

    With another padding id, every token would get another position.
    """
    return any(
        "pos" in name.rpartition(".")[2] and getattr(layer, "padding_idx", None) is not None
        for name, layer in architecture_of(model).modules.items()
    )


def _should_take_pad_id_from_tokenizer(model: Model, base: Checkpoint) -> bool:
    """Tells whether a classifier's `pad_token_id` should be taken from its trained tokenizer.

    A decoder's head scores the last token that is not padding, so trainers give the model their
    tokenizer's id, but an adapter saves no config to record it. So the answer is True for a
    sequence classifier that still has the base's config and padding id. The exception is one that
    has a padding id and is an encoder-decoder or counts positions from that id.
    """
    architecture = architecture_of(model)
    if not architecture.name.endswith("ForSequenceClassification") or CONFIG not in base.files:
        return False
    if model.files[CONFIG].label != base.files[CONFIG].label:
        return False
    if _stated_pad_id(model, model.json()) != _stated_pad_id(model, base.json(CONFIG) or {}):
        return False
    is_built_in = has_padding_based_positions(model) or architecture.config.is_encoder_decoder
    return pad_id(model) is None or not is_built_in


def _stated_pad_id(model: Model, config: Json) -> object:
    """Returns the language model's `pad_token_id` as written in the JSON `config`, or None.

    Unlike `pad_id`, this never gives the default of the model's config class.
    """
    return text_config_json(model, config).get(PAD_ID)
