"""Loads a tokenizer through transformers, as training does.

tokenizer.json alone is not the same: most classes rebuild their pre-tokenizer, and SmolLM2's
counts differ for it.
"""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from weightship.checkpoints.companions import (
    CONFIG,
    is_chat_template,
    is_tokenizer_file,
    is_vocabulary,
)
from weightship.errors import InputError, first_line, listed
from weightship.storage.files import refuse_lfs_pointer
from weightship.storage.locate import locate
from weightship.storage.text import as_plain_utf8


def open_tokenizer(reference: str) -> Any:
    """The tokenizer of a folder or Hub id, or the one beside a file. No weights are fetched."""
    folder = locate(reference).folder
    if not any(map(is_vocabulary, folder.files)):
        raise InputError(
            f"{folder.label} holds no tokenizer. Name the model's folder or Hub id; for an "
            f"adapter, its base. What is there:{listed(folder.files)}"
        )
    with tempfile.TemporaryDirectory() as scratch:
        for name in folder.files:
            if is_tokenizer_file(name) or is_chat_template(name) or name == CONFIG:
                file = folder.open(name)
                refuse_lfs_pointer(file)
                if name.endswith((".json", ".jinja")):
                    file = as_plain_utf8(file)
                with (Path(scratch) / name).open("wb") as copy:
                    shutil.copyfileobj(file.stream(), copy)
        return load_tokenizer(Path(scratch), folder.label)


def load_tokenizer(folder: Path, label: str, *, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=trust_remote_code
        )
    # The tokenizers library raises plain Exception.
    except Exception as error:
        why = first_line(error).replace(str(folder), label)
        raise InputError(f"The tokenizer of {label} does not load: {why}") from error
