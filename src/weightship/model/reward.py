"""A language model with a reward head, as transformers' sequence classifier."""

from dataclasses import replace

import transformers

from weightship.changes import Change, action, remark
from weightship.checkpoints.files.known_names import CONFIG
from weightship.checkpoints.token_ids import read_tokens
from weightship.errors import InputError
from weightship.model.architecture import load_config
from weightship.model.labels import with_numbered_labels
from weightship.model.model import Json, Model
from weightship.model.vocab_size import text_settings
from weightship.model.vocabulary.padding import PAD_ID
from weightship.recipe.model import Loading
from weightship.tensors.lazy import Tensor

_LANGUAGE_HEADS = ("lm_head.", "embed_out.")


def as_classifier(skeleton: Model, recipe: Loading) -> Model:
    """Makes a reward model's config that of its family's sequence classifier, with one label."""
    if recipe.lora.merge is False:
        raise InputError(
            f"{skeleton.label} is a reward model, whose head no loader of adapters would find.\n"
            "Remove lora.merge: false."
        )
    config = load_config(skeleton)
    found = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)
    if found is None:
        raise InputError(
            f"{skeleton.label} is a reward model, but transformers has no sequence classifier for "
            f"{config.model_type}."
        )
    classifier = skeleton.patched(CONFIG, lambda each: each.update(architectures=[found.__name__]))
    return with_numbered_labels(classifier, 1)


def scoring_as_trained(model: Model, bias: tuple[Tensor, ...]) -> tuple[Model, list[Change]]:
    """Sets a reward model's padding id and score offset, and drops its language head.

    Training scored the last token of a text. A classifier scores the last that is no padding.
    """
    tokens = read_tokens(model.files)
    pad = tokens.roles.get("pad_token")
    pad_id = tokens.ids.get(pad) if pad and pad != tokens.roles.get("eos_token") else None
    offset = sum(float(each.load().sum()) for each in bias)

    def record(config: Json) -> None:
        for holder in (config, text_settings(model, config)):
            holder[PAD_ID] = pad_id
        config |= {"score_offset": offset} if offset else {}

    changes = [action("Made", "make", "the value head the score of a sequence classifier.")]
    if offset:
        changes.append(
            remark(
                f"That class has no bias, so each score is the trained one less {offset:.6g}, "
                "which is `score_offset` in config.json. Differences between scores are the "
                "trained ones."
            )
        )
    if pad_id is None:
        changes.append(
            remark(
                "The tokenizer has no padding token apart from its EOS, so the config names none: "
                "score one text at a time, or add one with `vocab.pad_token`."
            )
        )
    tensors = {n: t for n, t in model.tensors.items() if not n.startswith(_LANGUAGE_HEADS)}
    return replace(model, tensors=tensors).patched(CONFIG, record), changes
