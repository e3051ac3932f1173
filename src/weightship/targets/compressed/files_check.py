"""Checks what a server reads from an FP8 or int8 folder beside the weights. No model is run."""

from dataclasses import replace
from pathlib import Path

from weightship.checkpoints.files.known_names import CONFIG, open_auxiliary_files
from weightship.checks.task_answers import ask
from weightship.errors import CheckFailed, first_line
from weightship.inference.clients import Runnable
from weightship.model.architecture import attention_window, text_config
from weightship.model.libraries import quietly, torch_lock
from weightship.model.model import Model
from weightship.model_tasks.text_generation import UNDATED, is_chat_task
from weightship.release.manifest import Check, passed
from weightship.storage.folders import LocalFolder
from weightship.targets.chat_prompts import check_prompts
from weightship.targets.target import Reference


@torch_lock()
def check_files(folder: Path, reference: Reference) -> list[Check]:
    """Checks that the export has the saved model's prompts, stop tokens and attention window.

    Only those that the model has are checked. A difference raises CheckFailed.
    """
    saved = reference.model
    exported = replace(saved, files=open_auxiliary_files(LocalFolder(folder)))
    chats = (
        _check_chats(Runnable(exported, folder), reference) if is_chat_task(reference.task) else []
    )
    return [*chats, *_check_window(folder.name, saved, exported)]


def _check_chats(export: Runnable, reference: Reference) -> list[Check]:
    """Checks that the export's own tokenizer prompts as the saved one, and that replies end."""
    label = export.folder.name
    examples, expected = reference.answers(UNDATED)
    try:
        with quietly():
            export = replace(export, tokenizer=export.load_tokenizer())
    except Exception as error:  # A tokenizer's own class may raise anything.
        raise CheckFailed(
            f"transformers cannot load the tokenizer of {label}/: {first_line(error)}"
        ) from None
    found = ask(UNDATED, export, examples)
    check = check_prompts(label, "transformers", examples, expected, found)
    # A server stops at the tokenizer's EOS too, but `generate` does not.
    try:
        with quietly():
            UNDATED.check_release(export)
    except CheckFailed as error:
        raise CheckFailed(f"In {label}/: {error}") from None
    return [check]


def _check_window(label: str, saved: Model, exported: Model) -> list[Check]:
    """Checks that transformers reads the same attention window from both configs, in each layer.

    A window is thousands of tokens long, far beyond any probe.
    """
    if (window := attention_window(saved)) is None:
        return []
    plain = exported.patched(CONFIG, lambda config: config.pop("quantization_config"))
    kinds = [getattr(text_config(each), "layer_types", None) for each in (saved, plain)]
    if attention_window(plain) != window or kinds[0] != kinds[1]:
        raise CheckFailed(f"{label}/{CONFIG} has lost the attention window of {window:,} tokens.")
    return [passed(f"{label} attention window", f"the same layers attend to {window:,} tokens")]
