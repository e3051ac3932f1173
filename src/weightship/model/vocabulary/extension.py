"""Applies a recipe's `vocab` section to a model."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from weightship.changes import Change, action, remark
from weightship.chat_templates import ChatRejected, TemplateOverLimit, render_chat
from weightship.errors import InputError, listed
from weightship.markdown import code
from weightship.model.architecture import architecture_of
from weightship.model.compat.tokenizer_config import appending_the_trained_eos
from weightship.model.files import with_chat_template
from weightship.model.model import Model
from weightship.model.plan import NEW_ROWS, Adapted, Plan
from weightship.model.vocab_size import text_config, vocab_size
from weightship.model.vocabulary.new_rows import NewRows
from weightship.model.vocabulary.padding import PAD_ID, counts_positions_from_padding, pad_id
from weightship.model.vocabulary.rows import grown_adapter, grown_model
from weightship.model.vocabulary.tokenizer import (
    NewToken,
    has_tokenizer,
    load_for_ids,
    load_tokenizer,
    with_role,
    with_tokens,
)
from weightship.model.vocabulary.trained import EOS_ID, stop_ids, with_token_id
from weightship.progress import counted
from weightship.recipe.model import Vocab


def extend(vocab: Vocab, plan: Plan) -> Plan:
    # Two functions, so that the first tokenizer is freed before the second is loaded.
    extended, ids = _edit(vocab, plan)
    _check_tokenizer(vocab, extended.release.model, ids)
    return extended


def _edit(vocab: Vocab, plan: Plan) -> tuple[Plan, dict[str, int]]:
    model, adapters = plan.release.model, plan.release.adapters
    if not has_tokenizer(model):
        raise InputError(
            f"The recipe has a vocab section, but {model.label} has no tokenizer.\n"
            "Save the tokenizer beside it, or set base to a folder that has one."
        )
    tokenizer = load_tokenizer(model) if vocab.describe else load_for_ids(model)
    ids = tokenizer.get_vocab()
    old_size = max(ids.values()) + 1
    new, first = _new_tokens(vocab, model, ids)
    ids |= {token.text: token.id for token in new}
    changes = list(_describe(vocab, new))

    grown: list[str] = []
    rows, size = vocab_size(model) or 0, max(ids.values()) + 1
    if new or (vocab.pad_to_multiple and size > rows):
        described = _described(vocab, new, tokenizer, rows)
        new_rows = NewRows(min(old_size, rows), min(first, rows), size, described)
        model, grown = grown_model(with_tokens(model, tokenizer, new), new_rows)
        adapters = tuple(grown_adapter(each, model, grown, new_rows) for each in adapters)
        if new_rows.first < size:
            changes.append(
                remark(
                    f"Ids {new_rows.first} to {size - 1} start at the mean of the real rows"
                    f"{', or of their descriptions' if described else ''}; "
                    f"the model has {max(rows, size)} rows."
                )
            )
    else:
        _described(vocab, new, tokenizer, rows)

    if vocab.eos_token or vocab.extra_stop_tokens:
        kept = _stops_to_keep(vocab, model, tokenizer, ids, trained=min(old_size, rows))
        model = _with_stops(vocab, model, ids, kept)
        changes += _describe_stops(vocab, tokenizer, kept)
    if vocab.pad_token:
        model = _with_padding(vocab.pad_token, model, ids)
        changes.append(action("Set", "set", f"the padding token to `{vocab.pad_token}`."))
    if plan.inputs.chat_template:
        model = with_chat_template(model, plan.inputs.chat_template)
        changes.append(
            action("Set", "set", f"the chat template from {plan.inputs.chat_template.label}.")
        )
    causes = ((name, NEW_ROWS) for name in grown)
    return plan.after(Adapted(model, adapters), changes, causes), ids


def _new_tokens(vocab: Vocab, model: Model, ids: Mapping[str, int]) -> tuple[list[NewToken], int]:
    """The tokens to add, and the first id whose rows are to be set."""
    size = max(ids.values()) + 1
    wanted = dict.fromkeys((*vocab.add_tokens, *vocab.add_special_tokens))
    missing = [text for text in wanted if text not in ids]
    multiple = vocab.pad_to_multiple or 1
    if not missing and size % multiple == 0:
        return [], size
    # The config may give meaning to ids that the tokenizer lacks, such as a CTC blank.
    reserved = [index for index in _ids_in_config(model) if index < (vocab_size(model) or 0)]
    first = max([size, *(index + 1 for index in reserved)])
    texts = dict(enumerate(missing, first))
    roles = {*vocab.add_special_tokens, vocab.eos_token, vocab.pad_token}
    new = [
        NewToken(index, texts.get(index, f"<|pad_token_{index}|>"), texts.get(index, "") in roles)
        for index in range(size, -(-(first + len(missing)) // multiple) * multiple)
    ]
    return new, first


def _ids_in_config(model: Model) -> Iterator[int]:
    for config in (architecture_of(model).config, text_config(model)):
        for key, value in config.to_dict().items():
            if key.endswith(("_token_id", "_token_index")) and isinstance(value, int):
                yield value


def _described(
    vocab: Vocab, new: list[NewToken], tokenizer: Any, rows: int
) -> dict[int, list[int]]:
    if stray := vocab.describe.keys() - {*vocab.add_tokens, *vocab.add_special_tokens}:
        raise InputError(f"vocab.describe names tokens that are not added:{listed(sorted(stray))}")
    described = {}
    for token in new:
        if token.text in vocab.describe:
            pieces = tokenizer.encode(vocab.describe[token.text], add_special_tokens=False)
            described[token.id] = [piece for piece in pieces if piece < rows]
            if not described[token.id]:
                raise InputError(f"vocab.describe: the text for {token.text} has no tokens.")
    return described


def _id_of(token: str, key: str, ids: Mapping[str, int]) -> int:
    if token not in ids:
        similar = [known for known in ids if known[:1] == token[:1]]
        close = difflib.get_close_matches(token, similar, n=1, cutoff=0.8)
        raise InputError(
            f"{key} {token} is not in the vocabulary.\n"
            + (f"Did you mean {close[0]}? Otherwise add" if close else "Add")
            + " it with vocab.add_special_tokens."
        )
    return ids[token]


def _stops_to_keep(
    vocab: Vocab, model: Model, tokenizer: Any, ids: Mapping[str, int], trained: int
) -> list[int]:
    """The model has never produced a token past the `trained` ids, so cannot stop at that alone."""
    if not vocab.eos_token:
        return stop_ids(model)
    if _id_of(vocab.eos_token, "vocab.eos_token", ids) < trained:
        return []
    return [index for index in (*stop_ids(model), tokenizer.eos_token_id) if index is not None]


def _with_stops(vocab: Vocab, model: Model, ids: Mapping[str, int], kept: list[int]) -> Model:
    extra = [_id_of(token, "vocab.extra_stop_tokens", ids) for token in vocab.extra_stop_tokens]
    stops = [*kept, *extra]
    if vocab.eos_token:
        stops.insert(0, ids[vocab.eos_token])
        model = appending_the_trained_eos(with_role(model, "eos_token", vocab.eos_token))
    return with_token_id(model, EOS_ID, list(dict.fromkeys(stops)))


def _with_padding(token: str, model: Model, ids: Mapping[str, int]) -> Model:
    index = _id_of(token, "vocab.pad_token", ids)
    if architecture_of(model).name.endswith("CTC") and index != text_config(model).pad_token_id:
        raise InputError(
            "vocab.pad_token: a CTC model's padding token is its blank, and must stay."
        )
    if index != pad_id(model) and counts_positions_from_padding(model):
        raise InputError(
            f"vocab.pad_token: {architecture_of(model).name} counts positions from its padding "
            "id, so another would change every answer.\nRemove vocab.pad_token."
        )
    return with_token_id(with_role(model, "pad_token", token), PAD_ID, [index])


def _check_tokenizer(vocab: Vocab, model: Model, ids: Mapping[str, int]) -> None:
    """Loads the edited files, because each tokenizer class reads them in its own way."""
    tokenizer = load_for_ids(model)
    found = tokenizer.get_vocab()
    if found != ids:
        wrong = sorted(
            token for token in found.keys() | ids.keys() if found.get(token) != ids.get(token)
        )
        raise InputError(
            f"The {type(tokenizer).__name__} of {model.label} cannot be extended by editing its "
            f"files; these tokens would get other ids:{listed(wrong)}\n"
            "Add the tokens with transformers before training."
        )
    if vocab.chat_template:
        try:
            render_chat(tokenizer, [{"role": "user", "content": "Hello"}])
        except (ChatRejected, TemplateOverLimit) as error:
            raise InputError(
                f"The chat template {vocab.chat_template} does not render: {error}"
            ) from error


def _describe(vocab: Vocab, new: list[NewToken]) -> Iterator[Change]:
    asked = {*vocab.add_tokens, *vocab.add_special_tokens}
    if added := [code(token.text) for token in new if token.text in asked]:
        more = f" and {len(added) - 30} more" if len(added) > 30 else ""
        yield action(
            "Added", "add", f"{counted(len(added), 'token')}: {' '.join(added[:30])}{more}."
        )
    if len(new) > len(added):
        yield action(
            "Padded",
            "pad",
            f"the tokenizer to {new[-1].id + 1} with {len(new) - len(added)} placeholders.",
        )


def _describe_stops(vocab: Vocab, tokenizer: Any, kept: list[int]) -> Iterator[Change]:
    if vocab.eos_token:
        yield action("Set", "set", f"the end-of-sequence token to {code(vocab.eos_token)}.")
    if vocab.extra_stop_tokens:
        yield remark(f"Generation also stops at {' '.join(map(code, vocab.extra_stop_tokens))}.")
    if vocab.eos_token and kept:
        yield (
            remark(
                f"Generation still stops at the trained ids {sorted(set(kept))}, because the "
                f"model has not learnt to produce {code(vocab.eos_token)}."
            )
        )
        return
    old = tokenizer.eos_token
    is_dropped = vocab.eos_token and old not in (None, vocab.eos_token, *vocab.extra_stop_tokens)
    if is_dropped and not vocab.chat_template and old in str(tokenizer.chat_template or ""):
        yield (
            remark(
                f"Generation no longer stops at {code(old)}, with which the chat template ends "
                "turns; vocab.extra_stop_tokens would keep it."
            )
        )
