"""Decides whether a model gets a projector file, which holds its vision tower for llama.cpp.

The file holds the tower and the projector proper, and always has the type F16. A model that gets
none is exported as its text model alone, if that loses no training.
"""

import re
from typing import Any

from weightship.changes import Change, remark
from weightship.inference.clients import has_processor
from weightship.model.architecture import architecture_of
from weightship.model.libraries import explained, torch_lock
from weightship.model.model import Model
from weightship.model.plan import Plan
from weightship.model_tasks import image_text_to_text
from weightship.model_tasks.task import AnyTask
from weightship.release.manifest import Check
from weightship.targets.gguf.vision_families import Family, family_class
from weightship.targets.target import tokenizer_of
from weightship.targets.towers import check_untrained, tower_tensors
from weightship.tensors.lazy import Tensor

# SigLIP's pooling head, whose output no language model reads.
_UNUSED = re.compile(r"\b(vision_tower|vision_model)\.head\.")
_REMOVE = "Remove gguf from the recipe."


@torch_lock()
def family_of(model: Model, task: AnyTask | None) -> Family | None:
    """Returns the family of a model that gets a projector file, and None for any other model.

    Raises InputError if transformers cannot load the model's image processor.
    """
    config = architecture_of(model).config
    family = family_class(config) if task is image_text_to_text.TASK else None
    if family is None or family.obstacle(config):
        return None
    return family(config, _load_image_processor(model), tokenizer_of(model))


@torch_lock()
def projector_tensors(model: Model) -> dict[str, Tensor]:
    """Returns the model's tensors that its projector file must hold, by their run-time names."""
    return {name: each for name, each in tower_tensors(model).items() if not _UNUSED.search(name)}


@torch_lock()
def check_nothing_lost(plan: Plan, task: AnyTask | None) -> list[Check]:
    """Raises InputError if the model gets no projector file, although its towers were trained.

    The result has a "not run" check if that cannot be known, and is empty otherwise.
    """
    model = plan.release.model
    config = architecture_of(model).config
    step = "Remove gguf from the recipe, or train the language model alone."
    if (family := family_class(config)) is None:
        why = f"weightship writes no projector file for this {plan.architecture}"
    elif obstacle := family.obstacle(config):
        why = obstacle
    elif not has_processor(model):
        why = "a projector file needs the processor's settings, and the model has none"
        step = "Save the processor beside the checkpoint, or set base to a model that has one."
    elif task is not image_text_to_text.TASK:
        why = f"only the task {image_text_to_text.TASK.name} gets a projector file"
        step = "Set task to that, or remove gguf from the recipe."
    else:
        return []
    return check_untrained(plan, "gguf", why, step)


@torch_lock()
def describe_towers(model: Model, task: AnyTask | None) -> tuple[Change, ...]:
    """Returns a remark on whether a multimodal model's GGUF files read pictures, or else ()."""
    if family := family_of(model, task):
        held = "towers, for pictures and sound" if family.hears else "vision tower, for pictures"
        older = " Older builds of llama.cpp, such as 9222, would misread them, and so refuse it."
        needs = older if family.needs_newer_build else ""
        return (remark(f"The projector file in `gguf/` holds the {held}.{needs}"),)
    if not tower_tensors(model):
        return ()
    sentences = (
        "The GGUF files hold the text model alone. llama-server refuses pictures and sound, and "
        "Ollama may answer without them."
    )
    return (remark(sentences),)


def _load_image_processor(model: Model) -> Any:
    """Loads the model's image processor alone, which needs neither torchvision nor a tokenizer."""
    from transformers import AutoImageProcessor

    with (
        explained(f"transformers cannot load the image processor of {model.label}", _REMOVE),
        model.unpacked(lambda name: name.endswith("config.json")) as folder,
    ):
        return AutoImageProcessor.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
