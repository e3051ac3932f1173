"""Chooses a release's config, tokenizer and other files from the checkpoint's and the base's."""

from collections.abc import Mapping

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import (
    ADAPTER_CONFIG,
    is_chat_template,
    is_licence,
    is_tokenizer_file,
    is_vocabulary,
)
from weightship.checkpoints.tokenizer import read_tokens
from weightship.errors import InputError, listed
from weightship.storage.files import File, MemoryFile, refuse_lfs_pointer
from weightship.storage.text import as_plain_utf8, read_json, read_json_object

TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"


def overlay(base: Mapping[str, File], trained: Mapping[str, File]) -> dict[str, File]:
    """Lays the files that training saved over the base's, and returns the files to release.

    A trained file replaces the base's file of the same name. A tokenizer, the chat templates and a
    subfolder are each taken whole, never mixed from the two. The base's chat template is kept if
    the trained tokenizer has none. An adapter's own config and model card are left out.

    Raises:
        InputError: A trained config, tokenizer file or template is unreadable.
    """
    # A part in a folder of its own, such as a sentence transformer's module, is taken whole too.
    parts = {name.partition("/")[0] for name in trained if "/" in name and not is_licence(name)}
    files = {name: file for name, file in base.items() if name.partition("/")[0] not in parts}
    if any(map(is_vocabulary, trained)):
        files = {name: file for name, file in files.items() if not is_tokenizer_file(name)}
        if isinstance(template := _template_in_config(base), str):
            files.setdefault(
                CHAT_TEMPLATE, MemoryFile(CHAT_TEMPLATE, template.encode(errors="replace"))
            )
    if any(map(is_chat_template, trained)) or _template_in_config(trained):
        files = {name: file for name, file in files.items() if not is_chat_template(name)}
    # An adapter's model card describes an adapter.
    skipped = (ADAPTER_CONFIG, "README.md") if ADAPTER_CONFIG in trained else ()
    return files | {name: _validated(name, f) for name, f in trained.items() if name not in skipped}


def files_of_further_adapter(
    adapter: Checkpoint, current: Mapping[str, File], *, is_trained: bool
) -> Mapping[str, File]:
    """Returns the files of an adapter in `lora.adapters`, without its tokenizer if that is stale.

    A Trainer saves the stock tokenizer with every adapter, and that must not replace a trained one.
    The adapter's tokenizer is kept if it extends the one in `current`, or equals it while
    `is_trained` is false. Any other that adds no token is left out, with its chat template.

    Args:
        current: The files that have been chosen so far.
        is_trained: Whether the checkpoint brought a tokenizer of its own.

    Raises:
        InputError: Neither tokenizer's tokens and ids are contained in the other's.
    """
    if not any(map(is_vocabulary, adapter.files)):
        return adapter.files
    own, known = read_tokens(adapter.files).ids, read_tokens(current).ids
    if own.items() > known.items() or (own == known and not is_trained):
        return adapter.files
    if not own.items() <= known.items():
        differing = sorted(token for token in own if known.get(token) != own[token])
        raise InputError(
            f"The tokenizer of {adapter.label} gives other ids than the one before it:"
            f"{listed(differing)}\nThese adapters cannot share one model."
        )
    return {
        name: file
        for name, file in adapter.files.items()
        if not (is_tokenizer_file(name) or is_chat_template(name))
    }


def _template_in_config(files: Mapping[str, File]) -> object:
    """Returns the `chat_template` value in tokenizer_config.json, or None if there is none."""
    settings = read_json_object(files[TOKENIZER_CONFIG]) if TOKENIZER_CONFIG in files else {}
    return settings.get("chat_template")


def _validated(name: str, file: File) -> File:
    """Checks that a config, tokenizer file or chat template is readable, and returns the file.

    JSON and Jinja files among those are re-encoded as plain UTF-8. Any other kind of file is
    returned unchecked.

    Raises:
        InputError: The file is a Git LFS pointer, or a config that is not valid JSON.
    """
    if not (is_tokenizer_file(name) or is_chat_template(name) or name.endswith("config.json")):
        return file
    refuse_lfs_pointer(file)
    if name.endswith("config.json"):
        read_json(file)
    return as_plain_utf8(file) if name.endswith((".json", ".jinja")) else file
