"""Compares a release's config and generation config with those that the live model had.

Every key counts, unless it is listed as having no effect on a served model. A key that differs is
a fault, or else something that the recipe chose, which the verdict then names.
"""

import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from weightship.checkpoints.files.known_names import CONFIG, GENERATION_CONFIG
from weightship.checkpoints.trainer_arguments import ROPE_KEYS
from weightship.checkpoints.witness import Witness
from weightship.checks.witness.config import Differences, config_differences
from weightship.checks.witness.findings import Finding, described
from weightship.model.architecture import architecture_of
from weightship.model.model import Json, Model
from weightship.model.plan import Plan
from weightship.model.private_settings import scrub
from weightship.model.vocab_size import text_config, text_section
from weightship.model.vocabulary.padding import PAD_ID, scores_by_padding
from weightship.model.vocabulary.trained import EOS_ID
from weightship.model.witnessed_settings import (
    TRAINED_GENERATION_KEYS,
    eos_of_tokenizer,
    generation_of,
    in_effect,
    is_saved_by_training,
    token_ids,
    witnessed_text_config,
)

_OF_THE_HEAD = ("id2label", "label2id", "problem_type")
_ROLES = ("bos_token_id", EOS_ID, "forced_eos_token_id", PAD_ID)
_OF_THE_TRAINING = (EOS_ID, *TRAINED_GENERATION_KEYS)
# A recipe's `generation` sets these along with the keys that it names.
_IMPLIED = ("do_sample", "forced_decoder_ids")


@dataclass(frozen=True)
class Settings:
    """What differs.

    Attributes:
        exceptions: What differs by the recipe's choice, each as a phrase for the verdict.
    """

    faults: list[Finding]
    exceptions: list[str]


def compare_settings(witness: Witness, plan: Plan, written: Model, tokens: int) -> Settings:
    """`tokens` is the first id that the recipe has added."""
    recipe = plan.inputs.settings
    model, chosen = without_recipe_changes(written, plan, witness)
    differing = _differences(witness, plan, model)
    in_source = _differences(witness, plan, plan.source.model) if differing else {}
    faults, uncarried, sampling, exceptions = [], [], [], []
    for subject, (trained, released) in differing.items():
        file, *path = subject.split(".")
        key = path[-1]
        if key in _ROLES and subject not in in_source:
            new = set(token_ids(released)) - set(token_ids(trained))
            if not new or min(new) < tokens:  # The verdict names the added tokens anyway.
                exceptions.append("the recipe's special tokens")
        elif trained is None and subject not in in_source:
            continue  # It was written for older readers.
        elif _is_the_recipes(plan, file, path):
            chosen += [] if key == "label2id" else [key if file == "config" else subject]
        elif key in _OF_THE_HEAD and plan.release.adapters:
            uncarried.append(key)
        elif file == "generation" and recipe.allow_other_base and _is_bases(plan, file):
            exceptions.append("the base's generation config")
        elif file == "generation" and _is_bases(plan, file) and key not in _OF_THE_TRAINING:
            sampling.append(subject)
        else:
            faults.append(Finding(subject, described(trained, released)))
    if chosen:
        exceptions.append(f"the recipe's {quoted(chosen)}")
    if sampling:
        exceptions.append(f"{quoted(sampling)}, for which it has the base's values")
    if uncarried:
        exceptions.append(f"{quoted(uncarried)}, for which an adapter has no file")
    return Settings(faults, list(dict.fromkeys(exceptions)))


def quoted(keys: list[str]) -> str:
    return ", ".join(f"`{key}`" for key in dict.fromkeys(keys))


def without_recipe_changes(model: Model, plan: Plan, witness: Witness) -> tuple[Model, list[str]]:
    """Takes back those keys of the recipe's `config` that training had as the input files say.

    A key that training had otherwise than the files stays: the recipe then claims to know it.
    """
    inputs = plan.inputs
    undone: list[str] = []
    original = next(filter(None, (found.json(CONFIG) for found in inputs.by_role().values())))
    for key, value in inputs.settings.config.items():
        if key in _OF_THE_HEAD:
            continue  # No output depends on them, and the files may have another head's.
        keys: Json = {key: value}
        if key in ROPE_KEYS or (isinstance(value, dict) and value.keys() & set(ROPE_KEYS)):
            section, rope = text_section(model), dict.fromkeys(ROPE_KEYS)
            keys |= rope | ({section: (keys.get(section) or {}) | rope} if section else {})
        restored = model.patched(CONFIG, functools.partial(_restore, keys, original))
        before, after = (config_differences(witness, each) for each in (model, restored))
        if after.keys() < before.keys():
            model, undone = restored, [*undone, key]
    return model, undone


def _restore(keys: Json, original: Json, config: Json) -> None:
    for key, value in keys.items():
        if key.endswith("_config") and isinstance(value, dict) and key in config:
            _restore(value, original.get(key) or {}, config[key])
        elif key in original:
            config[key] = original[key]
        else:
            config.pop(key, None)


def _is_the_recipes(plan: Plan, file: str, path: list[str]) -> bool:
    """A recipe has the last word on labels, special tokens and generation."""
    recipe, key = plan.inputs.settings, path[-1]
    if file == "generation" and recipe.generation and key in (*recipe.generation, *_IMPLIED):
        return True
    section = recipe.config.get(path[0]) if len(path) > 1 else None
    given = {*recipe.config, *(section if isinstance(section, dict) else ())}
    return key in (*_OF_THE_HEAD, *_ROLES) and bool(
        {key, key.replace("label2id", "id2label")} & given
    )


def _is_bases(plan: Plan, file: str) -> bool:
    return not is_saved_by_training(plan.inputs, CONFIG if file == "config" else GENERATION_CONFIG)


def _differences(witness: Witness, plan: Plan, model: Model) -> Differences:
    """Lists the keys that differ, less those that any training may change in memory."""
    found = {f"config.{key}": pair for key, pair in config_differences(witness, model).items()}
    released = generation_of(model) if architecture_of(model).skeleton.can_generate() else None
    if released is not None and witness.generation is not None:
        found |= _generation_differences(witness.generation, released)
    if not found:
        return {}
    eos = eos_of_tokenizer(plan.source.model)
    # A model stops at the ids of both files, and a release at its tokenizer's EOS too.
    trained_stops = {
        *token_ids(witnessed_text_config(model, witness).get(EOS_ID)),
        *token_ids((witness.generation or {}).get(EOS_ID)),
        *eos,
    }
    stops = token_ids((released or {}).get(EOS_ID))
    in_config = token_ids(getattr(text_config(model), EOS_ID, None))

    def is_routine(subject: str, before: object, after: object) -> bool:
        file, key = subject.partition(".")[0], subject.rpartition(".")[2]
        is_bases = _is_bases(plan, file)
        if key == EOS_ID and file == "generation":
            return set(token_ids(before)) <= set(stops) <= trained_stops
        if key == EOS_ID and is_bases:  # A Trainer puts its tokenizer's EOS in place of these.
            return released is None or set(token_ids(before)) <= {*stops, *in_config}
        if key == EOS_ID:
            return set(token_ids(before)) <= {*stops, *in_config} and {*in_config} <= trained_stops
        if key == "forced_eos_token_id":
            return before is not None and after in eos
        if key == PAD_ID and scores_by_padding(model):
            return before is None
        # A Trainer sets the ids to its tokenizer's, and `label2id` is made from `id2label`.
        return is_bases and key in ("bos_token_id", PAD_ID, "label2id")

    return {subject: pair for subject, pair in found.items() if not is_routine(subject, *pair)}


def _generation_differences(trained: Json, released: Json) -> Iterator[tuple[str, tuple]]:
    before, after = (in_effect(copy.deepcopy(each)) for each in (trained, released))
    scrub(before)
    scrub(after)
    for key in sorted({*before, *after}):
        if before.get(key) != after.get(key):
            yield f"generation.{key}", (before.get(key), after.get(key))
