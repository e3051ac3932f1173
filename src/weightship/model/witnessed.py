"""Takes from a witness what training had in memory and saved in no file.

A witness is a record of the live model, made by the trainer. Two things are taken from it:

Settings, since PEFT saves neither config.json nor generation_config.json. Only those that say what
the outputs mean, and how a generation starts and stops, are taken. A setting that changes what the
model computes is left to the witness check, since a difference there may as well mean that the base
is another.

Quantisation, since a QLoRA was trained against rounded base weights that no file holds.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeGuard

import torch
import transformers

from weightship.changes import Change, action
from weightship.checkpoints.files.known_names import CONFIG, GENERATION_CONFIG
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.quantised.bitsandbytes import Requantised
from weightship.checkpoints.tokenizer import read_tokens
from weightship.checkpoints.witness import EightBits, FourBits, WeightSample, Witness, read_witness
from weightship.errors import InputError
from weightship.model.architecture import (
    Architecture,
    architecture_of,
    text_config,
    text_config_json,
)
from weightship.model.assembly import stored_quantisation
from weightship.model.layout import Layout, layout_of
from weightship.model.libraries import explained
from weightship.model.model import Json, Model, as_list
from weightship.model.overrides import with_config
from weightship.model.runtime_tensors import runtime_tensors, with_runtime_tensors
from weightship.model.vocabulary.special_tokens import (
    EOS_ID,
    PAD_ID,
    is_decoder_classifier,
    pad_id,
    stop_ids,
    with_token_id,
)
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import transposed

# A classifier sets this `problem_type` in its first training step, and loaders assume it.
DEFAULT_PROBLEM_TYPE = "single_label_classification"
_PROBLEM_TYPES = (DEFAULT_PROBLEM_TYPE, "multi_label_classification", "regression")
# The settings that say what a model was trained to start from and to stop at. Lengths and sampling
# are not taken, because a training sets those for its own evaluations and samples.
TRAINED_GENERATION_KEYS = (
    "stop_strings", "decoder_start_token_id", "forced_bos_token_id", "forced_decoder_ids",
    "language", "task",
)  # fmt: skip
# Keys with these prefixes decide how `generate` runs and what it returns beside the tokens, or
# describe the file itself.
_PREFIXES_NOT_AFFECTING_TEXT = (
    "_", "transformers_version", "use_cache", "cache_", "compile_config", "disable_compile",
    "output_", "return_dict_in_generate",
)  # fmt: skip
_INT8_TABLE = tuple(code / 127 for code in range(-127, 128))


def with_witnessed_settings(model: Model, inputs: Inputs) -> tuple[Model, list[Change]]:
    """Copies settings from the witness into the model's configs, where training saved no config.

    If training saved no config.json, a decoder classifier's padding id is taken, and so are the
    labels and `problem_type` unless the adapter stays unmerged or the recipe sets them. If it saved
    no generation_config.json, settings such as the stop tokens are taken, unless the recipe sets
    `allow_other_base`.

    Returns:
        The model, and a change that lists any keys that were taken.
    """
    if inputs.witness is None or is_saved_by_training(inputs, CONFIG, GENERATION_CONFIG):
        return model, []
    witness, recipe, taken = read_witness(inputs.witness), inputs.settings, list[str]()
    if not is_saved_by_training(inputs, CONFIG):
        if recipe.lora.merge is not False:  # An adapter has no config.json to hold them.
            head = {
                k: v
                for k, v in _witnessed_head_settings(model, witness).items()
                if k not in recipe.config
            }
            model, taken = with_config(model, head), [*head]
        trained_pad = witnessed_text_config(model, witness).get(PAD_ID)
        if is_decoder_classifier(model) and _is_id(trained_pad) and trained_pad != pad_id(model):
            model, taken = with_token_id(model, PAD_ID, [trained_pad]), [*taken, PAD_ID]
    can_generate = architecture_of(model).skeleton.can_generate()
    # Another base that the recipe allows has its own way to generate.
    keeps_own = is_saved_by_training(inputs, GENERATION_CONFIG) or recipe.allow_other_base
    if (
        can_generate
        and not keeps_own
        and (generation := _witnessed_generation_settings(model, witness))
    ):
        model, taken = _with_generation_settings(model, generation), [*taken, *generation]
    if not taken:
        return model, []
    keys = ", ".join(f"`{key}`" for key in taken)
    rest = f"{keys} from the witness, as no file of the training has them."
    return model, [action("Took", "take", rest)]


def with_trained_quantisation(model: Model, inputs: Inputs) -> tuple[Model, list[Change]]:
    """Gives a QLoRA's base the quantised values that it had in training, as the witness recorded.

    This is done for `lora.merge_into: quantised`, and for `auto` if the recipe names no base. The
    model is unchanged if the adapter stays unmerged, if the checkpoint is a full model, or if the
    base is stored quantised.

    Returns:
        The model, and a change to report if its weights were rounded.

    Raises:
        InputError: The recipe asks for `quantised`, but there is no witness, or the witness shows
            no quantised weight.
    """
    recipe = inputs.settings
    assert inputs.checkpoint is not None
    is_asked = recipe.lora.merge_into == "quantised"
    is_default = recipe.lora.merge_into == "auto" and not recipe.base
    if recipe.lora.merge is False or not (is_asked or is_default):
        return model, []
    if stored_quantisation(inputs) or not inputs.checkpoint.is_adapter_alone:
        return model, []  # Its files hold the very values that training saw.
    witness = read_witness(inputs.witness) if inputs.witness else None
    if witness and (kinds := [s.kind for s in map(witness.quantisation_of, witness.weights) if s]):
        rest = f"{len(kinds)} of the base's weights the {kinds[0]} values of training."
        return as_quantised(model, witness), [action("Gave", "give", rest)]
    if not is_asked:
        return model, []
    if inputs.witness is None:
        raise InputError(
            f"lora.merge_into: quantised needs a witness in {inputs.checkpoint.label}, for nothing "
            "else records how training quantised the base.\nRecord one, or set base to a copy "
            "that was saved in 4 bits."
        )
    raise InputError(
        f"lora.merge_into is quantised, but {inputs.witness.label} shows that training held "
        "no weight in 4 bits or in 8.\nRemove lora.merge_into."
    )


def as_quantised(model: Model, witness: Witness) -> Model:
    """Returns the model with each matrix that the witness shows in 4 or 8 bits rounded likewise.

    The weights remain floats: each is lazily quantised and dequantised. One whose shape is not the
    witness's is left as it is.
    """
    layout, runtime = witness_layout(architecture_of(model), witness), runtime_tensors(model)
    tensors = layout.to_stored(runtime, runtime)
    changed = set()
    for weight in witness.weights:
        scheme, tensor = witness.quantisation_of(weight), tensors.get(weight.name)
        if (
            scheme
            and tensor is not None
            and tensor.shape == weight.shape
            and len(weight.shape) == 2
        ):
            tensors[weight.name] = _requantised(tensor, weight, scheme)
            changed.add(weight.name)
    touched = {name for name, sources in layout.sources.items() if changed.intersection(sources)}
    needed = replace(
        layout,
        renamed={name: stored for name, stored in layout.renamed.items() if name in touched},
        fused=tuple(split for split in layout.fused if split.whole in touched),
        chunked=tuple(split for split in layout.chunked if split.whole in changed),
    )
    return with_runtime_tensors(model, needed.to_runtime(tensors))


def witness_layout(architecture: Architecture, witness: Witness) -> Layout:
    """Returns the `Layout` that maps the tensors in a witness to those of the loaded model.

    The witness's tensors take the place of the stored ones. A witness from transformers 4 has older
    names, and each expert apart, just as transformers 5 stores a model on disk. One from
    transformers 5 has the loaded model's names already.
    """
    is_older = witness.libraries.get("transformers", "").startswith("4.")
    shapes = {weight.name: weight.shape for weight in witness.weights}
    same = {name: name for name in shapes if not is_older and name in architecture.shapes}
    rest = {n: torch.empty(shape, device="meta") for n, shape in shapes.items() if n not in same}
    layout = layout_of(architecture, rest)
    return replace(
        layout,
        renamed=layout.renamed | same,
        sources=layout.sources | {name: (name,) for name in same},
    )


def is_saved_by_training(inputs: Inputs, *names: str) -> bool:
    """Tells whether each file in `names` came with the checkpoint or one of `lora.adapters`."""
    trained = list(filter(None, (inputs.checkpoint, *inputs.adapters)))
    return all(any(name in found.files for found in trained) for name in names)


def witnessed_text_config(model: Model, witness: Witness) -> Json:
    """Returns the language model's part of the config that the witness recorded."""
    return text_config_json(model, witness.config)


def generation_settings(model: Model) -> Json:
    """Returns the generation settings that `from_pretrained` would give the model.

    They are those in generation_config.json, or else those that config.json implies.
    """
    if GENERATION_CONFIG in model.files:
        return model.json(GENERATION_CONFIG)
    with explained(
        f"transformers cannot read the generation settings in {model.files[CONFIG].label}"
    ):
        return transformers.GenerationConfig.from_model_config(model.json()).to_diff_dict()


def settings_affecting_text(generation: Mapping[str, Any]) -> Json:
    """Returns the entries of `generation` that affect the generated text and are not at default.

    Keys that only decide how `generate` runs, such as `use_cache`, are left out.
    """
    defaults = transformers.GenerationConfig._get_default_generation_params()
    return {
        key: value
        for key, value in generation.items()
        if value not in (None, [], defaults.get(key))
        and not key.startswith(_PREFIXES_NOT_AFFECTING_TEXT)
    }


def token_ids(value: Any) -> list[int]:
    """Returns the integer ids in a setting such as `eos_token_id`: an id, a list or None."""
    return [each for each in as_list(value) if _is_id(each)]


def eos_of_tokenizer(model: Model) -> list[int]:
    """Returns the id of the tokenizer's EOS token in a list, which is empty if there is none."""
    tokens = read_tokens(model.files)
    return token_ids(tokens.ids.get(tokens.roles.get("eos_token", "")))


def _is_id(value: Any) -> TypeGuard[int]:
    """Tells whether a value from JSON is an integer, as a token id must be. A bool is not."""
    return type(value) is int


def _witnessed_head_settings(model: Model, witness: Witness) -> Json:
    """Returns the witness's `id2label` and `problem_type`, where they differ from the model's.

    Labels are taken only if the witness has as many as the model.
    """
    config, found = architecture_of(model).config, {}
    labels = witness.config.get("id2label")
    present = {str(index): name for index, name in (config.id2label or {}).items()}
    if isinstance(labels, dict) and labels.keys() == present.keys() and labels != present:
        found["id2label"] = labels
    problem: Any = witness.config.get("problem_type")
    present_problem = getattr(config, "problem_type", None) or DEFAULT_PROBLEM_TYPE
    if problem in _PROBLEM_TYPES and problem != present_problem:
        found["problem_type"] = problem
    return found


def _witnessed_generation_settings(model: Model, witness: Witness) -> Json:
    """Returns the witness's settings for how generation starts and stops, where the model's differ.

    Examples are `decoder_start_token_id` and `stop_strings`. A value of None means that the setting
    is to be removed. `eos_token_id` lists the witness's stop ids, the tokenizer's EOS if that is
    among the model's stop ids, and any ids that training added to its model config.
    """
    present = generation_settings(model)
    trained = present if witness.generation is None else witness.generation
    before, after = settings_affecting_text(present), settings_affecting_text(trained)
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


def _with_generation_settings(model: Model, changed: Json) -> Model:
    """Writes `changed` into the model's generation_config.json, which is created if needed.

    A value of None removes that key.
    """

    def apply(generation: Json) -> None:
        """Edits a parsed generation config in place, adding the settings in `changed`."""
        generation |= generation_settings(model) | changed
        # With this key, older readers rebuild the file from config.json.
        for key in ("_from_model_config", *(k for k, value in changed.items() if value is None)):
            generation.pop(key, None)

    return model.patched(GENERATION_CONFIG, apply)


def _requantised(tensor: Tensor, weight: WeightSample, scheme: FourBits | EightBits) -> Tensor:
    """Returns a lazy tensor of the values that a weight has after quantising and dequantising it.

    Args:
        weight: The witness's record of this weight.
        scheme: How training had quantised it.
    """
    source = transposed(tensor) if scheme.is_transposed else tensor
    decoded = functools.partial(Requantised, source.shape, source.dtype, source, scheme.dtype)
    if isinstance(scheme, FourBits):
        result = decoded(
            scheme.block, scheme.table, scheme.scale_block, scheme.scale_table, weight.mean_scale
        )
    else:  # Each row is one block, with evenly spaced entries.
        result = decoded(source.shape[1], _INT8_TABLE, None, (), 0.0)
    return transposed(result) if scheme.is_transposed else result
