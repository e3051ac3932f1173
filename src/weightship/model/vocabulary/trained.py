"""What a tokenizer that training saved means for the release's other files."""

from collections.abc import Mapping

from weightship.changes import Change, action, remark
from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import (
    CONFIG,
    GENERATION_CONFIG,
    is_chat_template,
    is_tokenizer_file,
    is_vocabulary,
)
from weightship.checkpoints.token_ids import read_tokens
from weightship.errors import InputError, listed
from weightship.model.model import Json, Model, as_list
from weightship.model.vocab_size import text_config, text_settings, vocab_size
from weightship.model.vocabulary.padding import PAD_ID, pad_id, takes_padding_from_tokenizer
from weightship.storage.files import File

EOS_ID = "eos_token_id"


def files_of_further_adapter(
    adapter: Checkpoint, current: Mapping[str, File], *, is_trained: bool
) -> Mapping[str, File]:
    """A Trainer saves the stock tokenizer with every adapter; it must not replace a trained one."""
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


def with_trained_roles(model: Model, base: Checkpoint | None) -> tuple[Model, list[Change]]:
    """An adapter is saved with no config, so a role that training changed is in no config yet."""
    if base is None or all(
        base.files.get(n) is f for n, f in model.files.items() if is_tokenizer_file(n)
    ):
        return model, []
    tokens, changes = read_tokens(model.files), []
    eos, pad = (tokens.roles.get(role, "") for role in ("eos_token", "pad_token"))
    stops = stop_ids(model)
    is_new = eos != read_tokens(base.files).roles.get("eos_token", eos)
    if is_new and eos in tokens.ids and tokens.ids[eos] not in stops:
        model = with_token_id(model, EOS_ID, [tokens.ids[eos], *stops])
        changes.append(remark(f"Generation also stops at `{eos}`, the trained tokenizer's EOS."))
    index = tokens.ids.get(pad)
    has_row = index is not None and index < (vocab_size(model) or 0)
    if has_row and index != pad_id(model) and takes_padding_from_tokenizer(model, base):
        model = with_token_id(model, PAD_ID, [tokens.ids[pad]])
        changes.append(
            action("Set", "set", f"the config's padding token to the trained tokenizer's `{pad}`.")
        )
    return model, changes


def stop_ids(model: Model) -> list[int]:
    """Returns the ids at which `generate` stops: the generation config's, or else the config's."""
    in_config = getattr(text_config(model), EOS_ID, None)
    return as_list(model.json(GENERATION_CONFIG).get(EOS_ID, in_config))


def with_token_id(model: Model, key: str, ids: list[int]) -> Model:
    """Sets a key such as `eos_token_id` in the config and the generation config alike."""

    def set_id(config: Json) -> None:
        for holder in (config, text_settings(model, config)):
            holder[key] = ids[0] if len(ids) == 1 else ids
            if holder.get(f"forced_{key}") is not None:
                holder[f"forced_{key}"] = ids[0]

    if GENERATION_CONFIG in model.files:
        model = model.patched(GENERATION_CONFIG, set_id)
    return model.patched(CONFIG, set_id)
