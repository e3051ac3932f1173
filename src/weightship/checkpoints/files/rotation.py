"""Finds what a run's checkpoint folder has lost, or has not been given yet.

A trainer that keeps its last few checkpoints deletes the oldest file by file, in no useful order.
What is left may still load, with the base's tokenizer or template in place of the trained ones.
"""

import contextlib
import re
from collections.abc import Iterator

from weightship.checkpoints.files.known_names import (
    is_chat_template,
    is_tokenizer_file,
    is_vocabulary,
)
from weightship.checkpoints.trainers.hf_trainer import RANDOM_STATE, TRAINER_STATE
from weightship.checkpoints.training.run import is_of_another_training, was_added_later
from weightship.checkpoints.training.steps import is_step_name, real_path, series_of, step_of
from weightship.errors import InputError
from weightship.storage.folders import Folder
from weightship.storage.locate import locate
from weightship.storage.text import read_json_object

_TOKENIZER_CONFIG = "tokenizer_config.json"
_NEIGHBOURS = 2  # On each side: the nearest may be half removed as well.

# Beside the tokenizer and the template: what a model is silently another without.
_PART_OF_THE_MODEL = re.compile(
    r"((adapter|training|generation|(video_)?preprocessor|processor|sentence_bert)_)?config\.json"
    r"|modules\.json|config_sentence_transformers\.json|\d+_(Pooling|Dense)"
    r"|additional_chat_templates|(non_lora.*|.*projector.*|.*_head)\.(bin|pt|safetensors)"
)
_NEEDS_NO_VOCABULARY = re.compile(r"(ByT5|Canine|Dia|Perceiver)Tokenizer")
_OTHER_VOCABULARY = re.compile(r".*vocab.*|.*\.tokenizer|byte_maps\.json")


def loss_in(folder: Folder) -> str | None:
    """Says what a step's folder lacks and how that is known. Returns None if it seems whole.

    The text is a clause without its subject: "lacks tokenizer.json, which checkpoint-20 ... has".
    """
    is_confirmed = False
    for sibling in _neighbours(folder):
        lacking = [name for name in _parts(sibling) if name not in _parts(folder)]
        if lost := [name for name in lacking if not was_added_later(name, sibling, folder)]:
            if not is_of_another_training(folder, sibling):
                return f"lacks {', '.join(lost)}, which {_name(sibling)} beside it has"
        elif TRAINER_STATE in sibling.files:
            is_confirmed = True
    return None if is_confirmed else _half_a_tokenizer(folder) or _half_a_trainer_state(folder)


def _name(folder: Folder) -> str:
    return real_path(folder).rpartition("/")[2]


def _neighbours(folder: Folder) -> Iterator[Folder]:
    above, _, name = real_path(folder).rpartition("/")
    try:
        run = locate(above or "/").folder
    except InputError:  # Leave to read one checkpoint need not extend to the run's folder.
        return
    own = step_of(name) or 0
    alike = (each for each in run.folders if series_of(each) == series_of(name))
    steps = sorted((step_of(each) or 0, each) for each in alike if is_step_name(each))
    later = [name for step, name in steps if step > own]
    earlier = [name for step, name in reversed(steps) if step < own]
    for name in (*later[:_NEIGHBOURS], *earlier[:_NEIGHBOURS]):
        with contextlib.suppress(InputError):  # Rotated away just now.
            yield run.subfolder(name)


def _parts(folder: Folder) -> list[str]:
    return [
        name
        for name in (*folder.files, *folder.folders)
        if is_tokenizer_file(name) or is_chat_template(name) or _PART_OF_THE_MODEL.fullmatch(name)
    ]


def _half_a_tokenizer(folder: Folder) -> str | None:
    if _TOKENIZER_CONFIG not in folder.files:
        # transformers saves each of these only together with the config.
        left = {"tokenizer.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"}
        found = sorted(left.intersection(folder.files))
        return f"has {found[0]}, but no {_TOKENIZER_CONFIG}" if found else None
    if any(is_vocabulary(name) or _OTHER_VOCABULARY.fullmatch(name) for name in folder.files):
        return None
    settings = read_json_object(folder.open(_TOKENIZER_CONFIG))
    kind = str(settings.get("tokenizer_class"))
    if "auto_map" in settings or _NEEDS_NO_VOCABULARY.fullmatch(kind):
        return None
    return f"has {_TOKENIZER_CONFIG}, but no vocabulary"


def _half_a_trainer_state(folder: Folder) -> str | None:
    """Whoever slims a checkpoint deletes the random state, and not the Trainer's record alone."""
    if TRAINER_STATE in folder.files or not any(map(RANDOM_STATE.fullmatch, folder.files)):
        return None
    if any(map(is_vocabulary, folder.files)) and any(map(is_chat_template, folder.files)):
        return None
    return f"has a Trainer's random state, but no {TRAINER_STATE}, and may have lost more"
