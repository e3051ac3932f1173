"""Finds what a run's checkpoint folder has lost, or has not been given yet.

A trainer that keeps its last few checkpoints deletes the oldest file by file, in no useful order.
What is left may still load, with the base's tokenizer or template in place of the trained ones.
"""

import contextlib
import os
import re
from collections.abc import Iterator

from weightship.checkpoints.files.known_names import (
    is_chat_template,
    is_tokenizer_file,
    is_vocabulary,
)
from weightship.errors import InputError
from weightship.references import is_url
from weightship.storage.folders import Folder
from weightship.storage.locate import locate
from weightship.storage.text import read_json_object

TRAINER_STATE = "trainer_state.json"
TRAINING_ARGUMENTS = "training_args.bin"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_NEIGHBOURS = 2  # On each side: the nearest may be half removed as well.

_NUMBERED = re.compile(r"((?:checkpoint|ckpt|(?:global_)?step|epoch|iter)[-_=]?)([0-9]{1,18})")
_RANDOM_STATE = re.compile(r"rng_state(_\d+)?\.pth")
# Beside the tokenizer and the template: what a model is silently another without.
_PART_OF_THE_MODEL = re.compile(
    r"((adapter|training|generation|(video_)?preprocessor|processor|sentence_bert)_)?config\.json"
    r"|modules\.json|config_sentence_transformers\.json|\d+_(Pooling|Dense)"
    r"|additional_chat_templates|(non_lora.*|.*projector.*|.*_head)\.(bin|pt|safetensors)"
)
_NEEDS_NO_VOCABULARY = re.compile(r"(ByT5|Canine|Dia|Perceiver)Tokenizer")
_OTHER_VOCABULARY = re.compile(r".*vocab.*|.*\.tokenizer|byte_maps\.json")


def numbered_folder(folder: Folder) -> Folder | None:
    """The run's `checkpoint-N` that this folder is, or lies in, as a named adapter does."""
    if folder.commit:
        return None
    path = _real_path(folder)
    above, _, name = path.rpartition("/")
    if _NUMBERED.fullmatch(above.rpartition("/")[2]):
        return locate(above).folder
    return folder if _NUMBERED.fullmatch(name) else None


def loss_in(folder: Folder) -> str | None:
    """What a numbered folder lacks and how that is known, to follow "it"."""
    is_confirmed = False
    for sibling in _neighbours(folder):
        lacking = [name for name in _parts(sibling) if name not in _parts(folder)]
        if lost := [name for name in lacking if not _was_added_later(name, sibling, folder)]:
            if not _is_of_another_run(folder, sibling):
                return f"lacks {', '.join(lost)}, which {_name(sibling)} beside it has"
        elif TRAINER_STATE in sibling.files:
            is_confirmed = True
    return None if is_confirmed else _half_a_tokenizer(folder) or _half_a_trainer_state(folder)


def _real_path(folder: Folder) -> str:
    return folder.label if is_url(folder.label) else os.path.realpath(folder.label)


def _name(folder: Folder) -> str:
    return _real_path(folder).rpartition("/")[2]


def _neighbours(folder: Folder) -> Iterator[Folder]:
    above, _, name = _real_path(folder).rpartition("/")
    own = _NUMBERED.fullmatch(name)
    assert own
    try:
        run = locate(above or "/").folder
    except InputError:  # Leave to read one checkpoint need not extend to the run's folder.
        return
    found = map(_NUMBERED.fullmatch, run.folders)
    steps = sorted((int(match[2]), match[0]) for match in found if match and match[1] == own[1])
    later = [name for step, name in steps if step > int(own[2])]
    earlier = [name for step, name in reversed(steps) if step < int(own[2])]
    for name in (*later[:_NEIGHBOURS], *earlier[:_NEIGHBOURS]):
        with contextlib.suppress(InputError):  # Rotated away just now.
            yield run.subfolder(name)


def _parts(folder: Folder) -> list[str]:
    return [
        name
        for name in (*folder.files, *folder.folders)
        if is_tokenizer_file(name) or is_chat_template(name) or _PART_OF_THE_MODEL.fullmatch(name)
    ]


def _was_added_later(name: str, sibling: Folder, folder: Folder) -> bool:
    """Whether a person put it into the sibling, after both had been saved."""
    with contextlib.suppress(InputError):  # A folder, or no Trainer's checkpoint.
        saved = max(each.open(TRAINER_STATE).written_at for each in (sibling, folder))
        return sibling.open(name).written_at > saved
    return False


def _is_of_another_run(folder: Folder, sibling: Folder) -> bool:
    """A later run into the same folder may save other files. Its arguments differ too."""
    if TRAINER_STATE in folder.files:
        with contextlib.suppress(InputError):  # One of them has none.
            own, other = (found.open(TRAINING_ARGUMENTS).sha256() for found in (folder, sibling))
            return own != other
    return False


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
    if TRAINER_STATE in folder.files or not any(map(_RANDOM_STATE.fullmatch, folder.files)):
        return None
    if any(map(is_vocabulary, folder.files)) and any(map(is_chat_template, folder.files)):
        return None
    return f"has a Trainer's random state, but no {TRAINER_STATE}, and may have lost more"
