"""Classification heads: the names of their labels, and reward models released as classifiers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import transformers

from weightship.changes import Change, action, remark
from weightship.checkpoints import keys
from weightship.checkpoints.files.known_names import CONFIG
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.tokenizer import read_tokens
from weightship.errors import InputError
from weightship.model.architecture import architecture_of, load_config, text_config_json
from weightship.model.lora.adapter import Adapter
from weightship.model.model import SCORE_OFFSET, Json, Model
from weightship.model.runtime_tensors import runtime_tensors
from weightship.model.vocabulary.special_tokens import PAD_ID
from weightship.recipe.settings import Loading
from weightship.tensors.compare import same_samples
from weightship.tensors.lazy import Tensor

_LANGUAGE_HEADS = ("lm_head.", "embed_out.")


def with_trained_labels(
    recipe: Loading, inputs: Inputs, model: Model, adapters: Sequence[Adapter]
) -> Model:
    """Resets a classifier's label names to `LABEL_0` and so on if its head was retrained.

    This applies where config.json came with an earlier model, such as the base, whose label names
    would mislead for a new head. A config that was saved with the trained head keeps its names.

    Raises:
        InputError: The recipe's `config.id2label` has another number of labels than the head.
    """
    count = getattr(architecture_of(model).config, "num_labels", 0)
    if isinstance(given := recipe.config.get("id2label"), dict | list) and len(given) != count:
        raise InputError(
            f"config.id2label names {len(given)} labels, but the trained head has {count}."
        )
    # The last input with a config gave the names.
    found = [each for each in (inputs.base, inputs.checkpoint, *inputs.adapters) if each]
    named_by = [each for each in found if CONFIG in each.files][-1]
    if named_by is found[-1] or named_by.is_adapter_alone:
        return model
    tensors = runtime_tensors(model)
    for adapter in adapters:
        tensors |= {keys.plain_name(key): tensor for key, tensor in adapter.saved().items()}
    adapted = [f"{module}.weight" for adapter in adapters for module in adapter.adapted()]
    is_retrained = _is_head_retrained(model, named_by.weights.tensors, tensors, adapted)
    return with_numbered_labels(model, count) if is_retrained else model


def with_numbered_labels(model: Model, count: int) -> Model:
    """Returns the model with `count` labels in its config, named `LABEL_0`, `LABEL_1` and so on."""
    names = [f"LABEL_{index}" for index in range(count)]

    def name_labels(config: Json) -> None:
        config.pop("num_labels", None)
        config["id2label"] = {str(index): name for index, name in enumerate(names)}
        config["label2id"] = {name: index for index, name in enumerate(names)}

    return model.patched(CONFIG, name_labels)


def as_classifier(skeleton: Model, recipe: Loading) -> Model:
    """Edits a reward model's config so that it loads as a sequence classifier with one label.

    `skeleton` is the model before it has any tensors. For a Llama, `architectures` becomes
    `LlamaForSequenceClassification`.

    Raises:
        InputError: The adapter is to stay unmerged, or the family has no sequence classifier.
    """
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


def with_reward_scoring(model: Model, bias: tuple[Tensor, ...]) -> tuple[Model, list[Change]]:
    """Sets a reward model's padding id and score offset, and drops its language-model head.

    Training scored the last token of a text, while a classifier scores the last token that is not
    padding. So the config names a padding id only if that differs from the EOS.

    Args:
        bias: The bias of the trained value head, if it had one. The classifier has none, so the
            value is recorded as `score_offset` in the config.

    Returns:
        The model and the changes to report.
    """
    tokens = read_tokens(model.files)
    pad = tokens.roles.get("pad_token")
    pad_id = tokens.ids.get(pad) if pad and pad != tokens.roles.get("eos_token") else None
    offset = sum(float(each.load().sum()) for each in bias)

    def record(config: Json) -> None:
        for holder in (config, text_config_json(model, config)):
            holder[PAD_ID] = pad_id
        config |= {SCORE_OFFSET: offset} if offset else {}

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


def _is_head_retrained(
    model: Model, base: Mapping[str, Tensor], trained: Mapping[str, Tensor], adapted: Iterable[str]
) -> bool:
    """Tells whether an adapter targets the classification head, or its weights differ from `base`.

    Args:
        base: By stored name, the tensors of the model, usually the base, whose config.json gave the
            label names. If they lack the head, it counts as retrained.
        trained: The trained tensors, by their names in the loaded model. Only a few slices of the
            head are compared.
        adapted: The loaded model's names for the weights that adapters update.
    """
    head = _head_tensors(model)
    before = runtime_tensors(replace(model, tensors=base)) if head else {}
    return bool(set(head) & set(adapted)) or any(
        name not in before or not same_samples(trained[name], before[name])
        for name in head
        if name in trained
    )


def _head_tensors(model: Model) -> list[str]:
    """Returns the names of the classification head's tensors, which have an entry for each label.

    These are the loaded model's names, found by building the model with one more label and seeing
    which shapes change. The list is empty if the config has no `id2label`.
    """
    architecture = architecture_of(model)
    count = getattr(architecture.config, "num_labels", None)
    if not model.json().get("id2label") or not count:
        return []
    wider = architecture_of(with_numbered_labels(model, count + 1)).shapes
    return [name for name, shape in architecture.shapes.items() if wider.get(name) != shape]
