"""Reads the model card, README.md, that lies with a checkpoint."""

import re
from typing import Any

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import CARD
from weightship.errors import InputError
from weightship.recipe.yaml_text import MAX_YAML_BYTES, parse_yaml
from weightship.storage.files import File
from weightship.storage.locate import folder_above
from weightship.storage.text import read_text

_FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)
# sentence-transformers keeps the base's commit out of the front matter.
_REVISION = r"\(https://huggingface\.co/{}\) <!-- at revision ([0-9a-f]{{40}}) -->"


def card_metadata(card: File | None) -> dict[str, Any]:
    """Returns the YAML front matter of a card, or {} if none can be read."""
    try:
        front = card and _FRONT_MATTER.match(_text_of(card))
        metadata = parse_yaml(front[1], CARD) if front else None
    except InputError:  # It is prose for people, and no loader would stop at it either.
        return {}
    return metadata if isinstance(metadata, dict) else {}


def base_in_card(checkpoint: Checkpoint) -> str | None:
    """Returns the one `base_model` that a checkpoint's card names, with any `@revision`, or None.

    The Trainer and TRL write one card for a whole training, in the folder above its checkpoints. So
    that card counts for a checkpoint with a step number, unless its own names a base.
    """
    if name := _named_base(checkpoint.card):
        return name
    above = None if checkpoint.origin.step is None else folder_above(checkpoint.location.folder)
    return _named_base(above.open(CARD)) if above and CARD in above.files else None


def _named_base(card: File | None) -> str | None:
    """Returns the base that a card names, or None if it names none, or several as a merge does."""
    name = card_metadata(card).get("base_model")
    name = name[0] if isinstance(name, list) and len(name) == 1 else name
    if not (card and isinstance(name, str) and name.strip() and name.isprintable()):
        return None
    revision = re.search(_REVISION.format(re.escape(name)), _text_of(card))
    return f"{name}@{revision[1]}" if revision else name


def _text_of(card: File) -> str:
    """Returns a card's text, or raises InputError if it has more than 16 MiB."""
    return read_text(card, 16 * MAX_YAML_BYTES)
