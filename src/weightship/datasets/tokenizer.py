"""Opens a tokenizer through transformers, as training does.

Loading tokenizer.json alone would not give the same counts: most classes rebuild their
pre-tokenizer, and SmolLM2's counts differ because of that.
"""

from typing import Any

from weightship.checkpoints.files.known_names import (
    CONFIG,
    is_chat_template,
    is_tokenizer_file,
    is_vocabulary,
)
from weightship.errors import InputError, listed
from weightship.model.model import Model
from weightship.model.vocabulary.tokenizer import has_tokenizer, load_tokenizer
from weightship.storage.files import refuse_lfs_pointer
from weightship.storage.locate import locate
from weightship.storage.text import as_plain_utf8


def open_tokenizer(reference: str, *, trust_remote_code: bool = False) -> Any:
    """Loads the tokenizer of a folder or Hub id, or the one beside a file. It fetches no weights.

    Raises InputError if there is no tokenizer, or only its settings with no vocabulary.
    """
    folder = locate(reference).folder
    files = {}
    for name in folder.files:
        is_code = trust_remote_code and name.endswith(".py")
        if is_tokenizer_file(name) or is_chat_template(name) or name == CONFIG or is_code:
            refuse_lfs_pointer(file := folder.open(name))
            files[name] = as_plain_utf8(file) if name.endswith((".json", ".jinja")) else file
    model = Model(folder.label, {}, files, trust_remote_code)
    if has_tokenizer(model):
        tokenizer = load_tokenizer(model)
        # From its settings alone, transformers builds a tokenizer that knows no words.
        if any(map(is_vocabulary, files)) or not hasattr(tokenizer, "backend_tokenizer"):
            return tokenizer
    raise InputError(
        f"{folder.label} holds no tokenizer to measure the dataset with. Name a model that has "
        f"one; for an adapter, its base. What is there:{listed(folder.files)}"
    )
