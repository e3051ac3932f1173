"""A model's tokenizer, which is loaded through transformers but edited as JSON.

Saving it through transformers would rewrite every file in the installed version's format.
transformers is imported only when a tokenizer is loaded.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from weightship.checkpoints.files.known_names import (
    CONFIG,
    is_chat_template,
    is_tokenizer_file,
    is_vocabulary,
)
from weightship.checkpoints.tokenizer import TOKENIZER_JSON, with_added_tokens, without_merges
from weightship.model.files import TOKENIZER_CONFIG
from weightship.model.libraries import explained
from weightship.model.model import Json, Model

_SPECIAL_TOKENS_MAP = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class NewToken:
    """A token to add to a tokenizer.

    Attributes:
        special: Whether it is a special token, which decoding can skip.
    """

    id: int
    text: str
    special: bool


def has_tokenizer(model: Model) -> bool:
    """Tells whether the model's files include a vocabulary or a tokenizer_config.json."""
    # Byte-level tokenizers have no vocabulary file.
    return TOKENIZER_CONFIG in model.files or any(map(is_vocabulary, model.files))


def tokenizer_files(model: Model) -> dict[str, str]:
    """Returns the SHA-256 of each tokenizer file and chat template, by name."""
    return {
        name: file.sha256() for name, file in model.files.items() if _is_read_by_tokenizer(name)
    }


def load_tokenizer(model: Model) -> Any:
    """Loads the model's tokenizer with `AutoTokenizer`. Raises InputError if that fails."""
    from transformers import AutoTokenizer

    with (
        explained(f"transformers cannot load the tokenizer of {model.label}"),
        model.unpacked(lambda name: name == CONFIG or _is_read_by_tokenizer(name)) as folder,
    ):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=model.trust_remote_code)


def load_for_ids(model: Model) -> Any:
    """Loads the tokenizer without its BPE merges, which is faster and takes less memory.

    The result has the right ids, special tokens and chat template, but must not be used to
    tokenize.
    """
    if TOKENIZER_JSON in model.files:
        lighter = without_merges(model.files[TOKENIZER_JSON])
        model = replace(model, files={**model.files, TOKENIZER_JSON: lighter})
    return load_tokenizer(model)


def with_tokens(model: Model, tokenizer: Any, new: Sequence[NewToken]) -> Model:
    """Returns the model with the `new` tokens added to its tokenizer's files.

    These are added_tokens.json, and tokenizer.json or tokenizer_config.json or both. No tensor is
    resized.

    Args:
        tokenizer: The model's own tokenizer, as loaded before this edit.
    """
    # Tokens that only the tokenizer's class adds must be recorded too, or ids would shift.
    records = {
        index: {"content": token.content} | {flag: getattr(token, flag) for flag in _FLAGS}
        for index, token in sorted(tokenizer.added_tokens_decoder.items())
    }
    # Not normalised: a token matches as it was typed, also in the middle of a word.
    records |= {
        token.id: {"content": token.text}
        | dict.fromkeys(_FLAGS, False)
        | {"special": token.special}
        for token in new
    }

    def to_tokenizer_config(settings: Json) -> None:
        """Adds the tokens that `added_tokens_decoder` lacks to a parsed tokenizer config."""
        decoder = settings.setdefault("added_tokens_decoder", {})
        decoder |= {str(i): record for i, record in records.items() if str(i) not in decoder}

    is_fast = TOKENIZER_JSON in model.files
    if is_fast:
        edited = with_added_tokens(model.files[TOKENIZER_JSON], records)
        model = replace(model, files={**model.files, TOKENIZER_JSON: edited})
    if not is_fast or "added_tokens_decoder" in model.json(TOKENIZER_CONFIG):
        model = model.patched(TOKENIZER_CONFIG, to_tokenizer_config)
    # Readers of a SentencePiece file or a vocab.json learn of the further tokens from this.
    size = tokenizer.vocab_size
    further = {record["content"]: i for i, record in records.items() if i >= size}
    further |= {token.text: token.id for token in new}
    return model.patched(ADDED_TOKENS, lambda ids: ids.update(further))


def with_role(model: Model, role: str, token: str) -> Model:
    """Gives a token a role, such as `eos_token` or `pad_token`, in the tokenizer's files."""
    model = model.patched(TOKENIZER_CONFIG, lambda settings: settings.update({role: token}))
    if _SPECIAL_TOKENS_MAP in model.files:
        model = model.patched(_SPECIAL_TOKENS_MAP, lambda roles: roles.update({role: token}))
    return model


def _is_read_by_tokenizer(name: str) -> bool:
    """Tells whether a file is one of the tokenizer's own, or a chat template."""
    return is_tokenizer_file(name) or is_chat_template(name)
