"""Has unmodified transformers and PEFT load the checkpoint, as the reference for the release.

The plan's source has been through weightship's loading, so a fault there would be in the source and
the release alike. This module starts again from the input files, and takes from the plan only what
no file says. It collects what it applies on top of the files as `additions`, for the report.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, CONFIG
from weightship.checkpoints.formats.hugging_face import ADAPTER_FILES, MODEL_FILES
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.keys import has_lora
from weightship.checks.independent_reader import read_stored_tensors
from weightship.errors import Error, TransientError, first_line
from weightship.inference.building import instantiate
from weightship.model.architecture import architecture_of, without_fsdp_prefix
from weightship.model.assembly import dequantised
from weightship.model.custom_code import without_absent_code
from weightship.model.layout import layout_of
from weightship.model.lora.adapter import Adapter, by_key
from weightship.model.lora.extra_weights import with_extra_weights
from weightship.model.lora.fitting import with_current_modules
from weightship.model.lora.packing import needs_packing
from weightship.model.model import Json, Model
from weightship.model.overrides import with_config, with_trainer_settings
from weightship.model.plan import Adapted, Plan
from weightship.model.runtime_tensors import runtime_tensors
from weightship.model.witnessed import with_trained_quantisation
from weightship.recipe.settings import Lora
from weightship.storage.files import File
from weightship.storage.text import as_plain_utf8, json_file
from weightship.tensors.lazy import stored_parts

# Training sets these on the base's config, and saves no config with an adapter. Whoever loads it
# with PEFT has to give them too, by `num_labels=`, `resize_token_embeddings` and the like.
_INFERRED_KEYS = (
    "architectures vocab_size decoder_vocab_size num_labels id2label label2id problem_type "
    "pad_token_id eos_token_id forced_eos_token_id text_vocab_size vocab_size_per_layer_input"
).split()


class CannotLoadReference(Exception):
    """transformers and PEFT cannot load the checkpoint on their own. The message says why."""


@dataclass(frozen=True)
class ReferenceLoad:
    """The checkpoint as transformers and PEFT loaded it.

    Attributes:
        given: The config, tensors and adapters that the libraries were given.
        module: The running model that they made of those.
        additions: What was applied on top of the files, each as a phrase for the report.
    """

    given: Adapted
    module: Any
    additions: tuple[str, ...]


def load_reference(plan: Plan, *, streamed: bool) -> ReferenceLoad:
    """Loads the plan's input files with transformers and PEFT, with any adapters unmerged.

    With `streamed`, the weights stay on disk. Raises CannotLoadReference on any failure but a
    TransientError, which passes through so that the task is retried.
    """
    additions: list[str] = []
    try:
        model = _read_model(plan, additions)
        given = Adapted(model, tuple(_read_adapters(plan, model, additions)))
        module = instantiate(given, streamed=streamed, read_settings=_load_peft_config)
    except (CannotLoadReference, TransientError):
        raise
    except Error as error:
        raise CannotLoadReference(" ".join(str(error).split()[:30])) from error
    except Exception as error:  # Whatever the libraries raise about files that they do not know.
        raise CannotLoadReference(
            f"transformers or PEFT fail on it: {first_line(error)}"
        ) from error
    return ReferenceLoad(given, module, tuple(dict.fromkeys(additions)))


def _read_model(plan: Plan, additions: list[str]) -> Model:
    """Reads the model's config and tensors afresh from the checkpoint, or from an adapter's base.

    It then applies what the files alone do not give, such as dequantisation and the recipe's
    `config`, and appends a phrase for each such step to `additions`, for the report. Raises
    CannotLoadReference if transformers could not load these files.
    """
    inputs, planned = plan.inputs, plan.source.model
    holder = _checkpoint_with_weights(inputs)
    tensors = read_stored_tensors(holder)
    if has_lora(tensors):
        raise CannotLoadReference(f"{holder.label} holds a model and its adapter in one state dict")
    # Training may have saved a config beside its adapter.
    found = filter(None, (inputs.base, inputs.checkpoint, *inputs.adapters))
    config = [each.files[CONFIG] for each in found if CONFIG in each.files][-1]
    files = {**planned.files, CONFIG: as_plain_utf8(config)}
    model = replace(planned, label=holder.label, tensors=tensors, files=files)

    model, dropped = without_absent_code(model)
    if dropped:
        additions.append("transformers' classes in place of custom code that is absent")
    model, renamed = without_fsdp_prefix(model)
    if renamed:
        additions.append("the class's name without FSDP's prefix")
    if holder is inputs.base:
        # A config that training saved tells how it quantised the base, not how the base is stored.
        stored_as = (holder.json(CONFIG) or {}).get("quantization_config")
        model = model.patched(CONFIG, lambda each: each.update(quantization_config=stored_as))
    model, scheme = dequantised(model)
    if scheme:
        additions.append(f"weightship's dequantisation from {scheme}")
    if inputs.base or inputs.adapters:
        model = _with_inferred_settings(model, planned, additions)
    model = _with_recipe_settings(model, inputs, additions)
    model = _with_placeholders(model, planned, holder)
    model, quantised = with_trained_quantisation(model, inputs)
    if quantised:
        additions.append("the quantisation that training applied")
    return model


def _checkpoint_with_weights(inputs: Inputs) -> Checkpoint:
    """Returns the input that holds the model's weights: the checkpoint, or an adapter's base.

    Raises CannotLoadReference if transformers could not load the model from that input alone.
    """
    checkpoint = inputs.checkpoint
    assert checkpoint is not None
    if inputs.settings.fill_missing_from_base:
        raise CannotLoadReference("fill_missing_from_base completes it")
    if checkpoint.reward_bias is not None:
        raise CannotLoadReference("no class of transformers has its value head")
    if checkpoint.origin.state_key:
        raise CannotLoadReference(f"its weights lie under the key `{checkpoint.origin.state_key}`")
    holder = inputs.base if checkpoint.is_adapter_alone and inputs.base else checkpoint
    if not _is_saved_as(holder, MODEL_FILES):
        raise CannotLoadReference(f"{holder.label} is not a folder that save_pretrained wrote")
    return holder


def _is_saved_as(found: Checkpoint, names: tuple[str, ...]) -> bool:
    """Tells whether `found` has a weight file whose name starts with one of `names`.

    The answer is False unless its weights are in the safetensors or torch format.
    """
    is_known = found.weights.format in ("safetensors", "torch")
    return is_known and any(file.name.startswith(names) for file in found.weights.files)


def _with_inferred_settings(model: Model, planned: Model, additions: list[str]) -> Model:
    """Returns `model` with the config values that training changed but an adapter does not save.

    Those are keys such as `vocab_size`, `num_labels` and `pad_token_id`, at any depth. They are
    copied from `planned`, the same model as weightship loaded it. A phrase for each key that
    changes is appended to `additions`, for the report.
    """

    def adopt(config: Json, inferred: Json) -> None:
        """Sets keys such as `vocab_size` in `config` as `inferred` has them, at any depth.

        A key that `inferred` lacks is removed. Each change is noted in `additions`.
        """
        for key in _INFERRED_KEYS:
            if config.get(key) != inferred.get(key):
                additions.append(f"the trained `{key}`")
                config.pop(key, None)
                config |= {key: inferred[key]} if key in inferred else {}
        for key in config.keys() - _INFERRED_KEYS:
            if isinstance(config[key], dict) and isinstance(inferred.get(key), dict):
                adopt(config[key], inferred[key])

    return model.patched(CONFIG, lambda config: adopt(config, planned.json()))


def _with_recipe_settings(model: Model, inputs: Inputs, additions: list[str]) -> Model:
    """Returns `model` with the recipe's `config` and training's saved settings in its config.

    Training's are the RoPE settings and `problem_type`. Where both set a key, the recipe wins.
    Phrases that say which of them applied are appended to `additions`, for the report.
    """
    recipe = inputs.settings
    configured = with_config(model, recipe.config)
    trained, _ = with_trainer_settings(configured, recipe, inputs)
    if recipe.config:
        additions.append("the recipe's `config`")
    if trained is not configured:
        additions.append("the trainer's arguments")
    return with_config(trained, recipe.config)


def _with_placeholders(model: Model, planned: Model, holder: Checkpoint) -> Model:
    """Returns `model` with stand-ins for its missing or wrongly shaped tensors.

    Typically that is a head or embedding that only an adapter has in its trained size. transformers
    would otherwise initialise it in memory, before PEFT loads the adapter's over it.

    Args:
        planned: The same model as weightship loaded it, from which the stand-ins are taken.
        holder: The checkpoint or base whose files `model` was read from.

    Raises:
        CannotLoadReference: `planned` lacks such a tensor too, or found it in `holder`'s files.
    """
    architecture = architecture_of(model)
    layout = layout_of(architecture, model.tensors)
    fitting = {name for name, shape in layout.shapes.items() if shape == architecture.shapes[name]}
    tied = {name for group in architecture.ties if fitting.intersection(group) for name in group}
    lacking = architecture.shapes.keys() - fitting - (tied - layout.shapes.keys())
    lacking = {name for name in lacking if not architecture.may_be_missing(name)}
    if not lacking:
        return model
    trained = runtime_tensors(planned)
    for name in sorted(lacking):
        if name not in trained or stored_parts(trained[name])[0].file in holder.weights.files:
            raise CannotLoadReference(f"transformers does not find {name} in {holder.label}")
    replaced = {source for name in lacking for source in layout.sources.get(name, ())}
    kept = {name: tensor for name, tensor in model.tensors.items() if name not in replaced}
    return replace(model, tensors=kept | {name: trained[name] for name in sorted(lacking)})


def _read_adapters(plan: Plan, model: Model, additions: list[str]) -> Iterator[Adapter]:
    """Yields the checkpoint if it is an adapter, and then those in the recipe's `lora.adapters`.

    Each is read afresh from its files. For each adjustment, such as a weight from the recipe, a
    phrase for the report is appended to `additions`. Raises CannotLoadReference for an adapter that
    PEFT did not save.
    """
    inputs, recipe = plan.inputs, plan.inputs.settings
    assert inputs.checkpoint is not None
    own = [(inputs.checkpoint, inputs.adapter_config, 1.0)]
    further = [
        (found, found.files.get(ADAPTER_CONFIG), listed.weight)
        for found, listed in zip(inputs.adapters, recipe.lora.adapters, strict=True)
    ]
    for found, file, weight in [*(own if inputs.checkpoint.is_adapter_alone else ()), *further]:
        if file is None or not _is_saved_as(found, ADAPTER_FILES):
            raise CannotLoadReference(f"{found.label} is not a folder that PEFT wrote")
        tensors = read_stored_tensors(found)
        if len(by_key(tensors)) < len(tensors):
            raise CannotLoadReference(
                f"the tensors of {found.label} are not named as PEFT saves them"
            )
        settings = _read_adapter_settings(file, recipe.lora, additions)
        adapter = Adapter(found.label, settings, by_key(tensors), weight)
        adapter, changed = with_current_modules(adapter, model)
        if changed:
            additions.append("the adapter's modules as the model has them today")
        if needs_packing(adapter, architecture_of(model)):
            additions.append("the factors of single experts packed for the fused ones")
        additions += [f"the layers in `{path}`" for path in found.extra_weights]
        if weight != 1:
            additions.append("the recipe's weights of the adapters")
        yield with_extra_weights(recipe, found, adapter, model)


def _read_adapter_settings(file: File, lora: Lora, additions: list[str]) -> Json:
    """Returns the content of an adapter_config.json, completed from the recipe's `lora` section.

    The recipe may give a missing `lora_alpha`, or the order of the entries of `alpha_pattern` and
    `rank_pattern`. For each of those, a phrase for the report is appended to `additions`.
    """
    from peft import PeftConfig

    with tempfile.TemporaryDirectory(prefix="weightship-") as folder:
        settings = PeftConfig.from_json_file(_write_adapter_config(as_plain_utf8(file), folder))
    if lora.alpha and not settings.get("lora_alpha", True):
        settings["lora_alpha"] = lora.alpha
        additions.append("the recipe's `lora.alpha`")
    for key, given in (("alpha_pattern", lora.alpha_pattern), ("rank_pattern", lora.rank_pattern)):
        if given and given == settings.get(key):  # The same entries, in the order of training.
            settings[key] = {pattern: settings[key][pattern] for pattern in given}
            additions.append(f"the recipe's order of `{key}`")
    return settings


def _load_peft_config(adapter: Adapter) -> Any:
    """Returns the adapter's config as `PeftConfig.from_pretrained` loads it, set for inference."""
    from peft import PeftConfig

    with tempfile.TemporaryDirectory(prefix="weightship-") as folder:
        _write_adapter_config(json_file(ADAPTER_CONFIG, dict(adapter.config)), folder)
        config = PeftConfig.from_pretrained(folder)
    # Other initialisations would rewrite a base that is already as training saw it.
    config.init_lora_weights, config.inference_mode = True, True
    return config


def _write_adapter_config(adapter_config: File, folder: str) -> str:
    """Copies an adapter's config into `folder`, where PEFT can open it, and returns its path."""
    path = Path(folder, ADAPTER_CONFIG)
    path.write_bytes(adapter_config.read())
    return str(path)
