"""Takes from a witness the settings that training had in memory and saved in no file.

PEFT saves neither config.json nor generation_config.json. Only settings that say what the outputs
mean, and how a generation starts and stops, are taken. One that changes what the model computes is
left to the witness check, since the witness of another base would have it otherwise too.
"""

from collections.abc import Mapping
from typing import Any, TypeGuard

import transformers

from weightship.changes import Change, action
from weightship.checkpoints.files.known_names import CONFIG, GENERATION_CONFIG
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.token_ids import read_tokens
from weightship.checkpoints.witness import Witness, read_witness
from weightship.model.architecture import architecture_of
from weightship.model.libraries import explained
from weightship.model.model import Json, Model, as_list
from weightship.model.settings import with_config
from weightship.model.vocab_size import text_config, text_settings
from weightship.model.vocabulary.padding import PAD_ID, pad_id, scores_by_padding
from weightship.model.vocabulary.trained import EOS_ID, stop_ids, with_token_id

# A classifier sets this in its first training step, and its loaders assume it.
USUAL_PROBLEM = "single_label_classification"
_PROBLEMS = (USUAL_PROBLEM, "multi_label_classification", "regression")
# What a model was trained to start from and to stop at. Lengths and sampling are not taken: a
# training sets those for its own evaluations and samples.
TRAINED_GENERATION_KEYS = (
    "stop_strings", "decoder_start_token_id", "forced_bos_token_id", "forced_decoder_ids",
    "language", "task",
)  # fmt: skip
# These decide how `generate` runs and what it returns beside the tokens, or describe the file.
_NOT_OF_THE_TEXT = (
    "_", "transformers_version", "use_cache", "cache_", "compile_config", "disable_compile",
    "output_", "return_dict_in_generate",
)  # fmt: skip


def with_witnessed_settings(model: Model, inputs: Inputs) -> tuple[Model, list[Change]]:
    """Takes from the witness what training saved in no file. The recipe's settings come later."""
    if inputs.witness is None or is_saved_by_training(inputs, CONFIG, GENERATION_CONFIG):
        return model, []
    witness, recipe, taken = read_witness(inputs.witness), inputs.settings, list[str]()
    if not is_saved_by_training(inputs, CONFIG):
        if recipe.lora.merge is not False:  # An adapter has no config.json to hold them.
            head = {k: v for k, v in _of_the_head(model, witness).items() if k not in recipe.config}
            model, taken = with_config(model, head), [*head]
        trained_pad = witnessed_text_config(model, witness).get(PAD_ID)
        if scores_by_padding(model) and _is_id(trained_pad) and trained_pad != pad_id(model):
            model, taken = with_token_id(model, PAD_ID, [trained_pad]), [*taken, PAD_ID]
    can_generate = architecture_of(model).skeleton.can_generate()
    # Another base that the recipe allows has its own way to generate.
    keeps_own = is_saved_by_training(inputs, GENERATION_CONFIG) or recipe.allow_other_base
    if can_generate and not keeps_own and (generation := _of_generation(model, witness)):
        model, taken = _with_generation(model, generation), [*taken, *generation]
    if not taken:
        return model, []
    keys = ", ".join(f"`{key}`" for key in taken)
    rest = f"{keys} from the witness, as no file of the training has them."
    return model, [action("Took", "take", rest)]


def is_saved_by_training(inputs: Inputs, *names: str) -> bool:
    trained = list(filter(None, (inputs.checkpoint, *inputs.adapters)))
    return all(any(name in found.files for found in trained) for name in names)


def witnessed_text_config(model: Model, witness: Witness) -> Json:
    """Returns the language model's part of the config that the witness recorded."""
    return text_settings(model, witness.config)


def generation_of(model: Model) -> Json:
    """Returns the settings that `from_pretrained` gives `generate`."""
    if GENERATION_CONFIG in model.files:
        return model.json(GENERATION_CONFIG)
    with explained(
        f"transformers cannot read the generation settings in {model.files[CONFIG].label}"
    ):
        return transformers.GenerationConfig.from_model_config(model.json()).to_diff_dict()


def in_effect(generation: Mapping[str, Any]) -> Json:
    """Keeps the settings that make `generate` write another text than its defaults would."""
    defaults = transformers.GenerationConfig._get_default_generation_params()
    return {
        key: value
        for key, value in generation.items()
        if value not in (None, [], defaults.get(key)) and not key.startswith(_NOT_OF_THE_TEXT)
    }


def token_ids(value: Any) -> list[int]:
    """Reads a setting such as `eos_token_id`, which is an id, a list of them, or None."""
    return [each for each in as_list(value) if _is_id(each)]


def eos_of_tokenizer(model: Model) -> list[int]:
    tokens = read_tokens(model.files)
    return token_ids(tokens.ids.get(tokens.roles.get("eos_token", "")))


def _is_id(value: Any) -> TypeGuard[int]:
    return type(value) is int


def _of_the_head(model: Model, witness: Witness) -> Json:
    config, found = architecture_of(model).config, {}
    labels = witness.config.get("id2label")
    present = {str(index): name for index, name in (config.id2label or {}).items()}
    if isinstance(labels, dict) and labels.keys() == present.keys() and labels != present:
        found["id2label"] = labels
    problem: Any = witness.config.get("problem_type")
    if problem in _PROBLEMS and problem != (getattr(config, "problem_type", None) or USUAL_PROBLEM):
        found["problem_type"] = problem
    return found


def _of_generation(model: Model, witness: Witness) -> Json:
    """Returns the trained generation settings that the model has otherwise. None unsets one."""
    present = generation_of(model)
    trained = present if witness.generation is None else witness.generation
    before, after = in_effect(present), in_effect(trained)
    changed = {
        key: trained.get(key)
        for key in TRAINED_GENERATION_KEYS
        if before.get(key) != after.get(key)
    }
    eos = [index for index in eos_of_tokenizer(model) if index in stop_ids(model)]
    known = token_ids(getattr(text_config(model), EOS_ID, None))
    in_config = token_ids(witnessed_text_config(model, witness).get(EOS_ID))
    new = [index for index in in_config if index not in known]
    stops = list(dict.fromkeys([*token_ids(trained.get(EOS_ID)), *eos, *new]))
    if stops and set(stops) != set(token_ids(present.get(EOS_ID))):
        changed[EOS_ID] = stops
    return changed


def _with_generation(model: Model, changed: Json) -> Model:
    """Writes these settings into generation_config.json, which the model need not have yet."""

    def apply(generation: Json) -> None:
        generation |= generation_of(model) | changed
        # With this key, older readers rebuild the file from config.json.
        for key in ("_from_model_config", *(k for k, value in changed.items() if value is None)):
            generation.pop(key, None)

    return model.patched(GENERATION_CONFIG, apply)
