"""Applies a recipe's `vocab` section: new tokens and their rows, special tokens, the template.

A new token gets a row in every tensor that has one for each token. That row starts as the mean of
the trained rows, or of the rows of the token's description.
"""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from weightship.changes import Change, action, remark
from weightship.chat_templates import ChatRejected, TemplateOverLimit, render_chat
from weightship.errors import InputError, listed
from weightship.markdown import code
from weightship.model.architecture import architecture_of, text_config
from weightship.model.compat.tokenizer import with_appended_eos_kept
from weightship.model.lora.adapter import Adapter
from weightship.model.lora.extra_weights import with_saved_tensors
from weightship.model.model import Model
from weightship.model.plan import NEW_ROWS, Adapted, Plan
from weightship.model.runtime_tensors import runtime_tensors, with_runtime_tensors
from weightship.model.vocab_size import (
    PER_LAYER_SIZE,
    has_audio_vocabulary,
    vocab_size,
    vocabulary_axes,
    with_vocab_size,
)
from weightship.model.vocabulary.chat_template import with_chat_template
from weightship.model.vocabulary.special_tokens import (
    PAD_ID,
    has_padding_based_positions,
    pad_id,
    stop_ids,
    with_stop_ids,
    with_token_id,
)
from weightship.model.vocabulary.tokenizer import (
    NewToken,
    has_tokenizer,
    load_for_ids,
    load_tokenizer,
    with_role,
    with_tokens,
)
from weightship.progress import counted
from weightship.recipe.settings import Vocab
from weightship.tensors.arithmetic import MeanRows
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import rows_of, stacked, transposed


def plan_vocabulary(vocab: Vocab, plan: Plan) -> Plan:
    """Returns the plan with the recipe's `vocab` section applied to the release.

    The edited tokenizer is loaded afterwards, to check that it gives the intended ids.

    Raises:
        InputError: The model has no tokenizer, the section does not fit the model, or the tokenizer
            cannot be extended by editing its files.
    """
    # Two functions, so that the first tokenizer is freed before the second is loaded.
    extended, ids = _apply_vocab(vocab, plan)
    _check_tokenizer(vocab, extended.release.model, ids)
    return extended


def _apply_vocab(vocab: Vocab, plan: Plan) -> tuple[Plan, dict[str, int]]:
    """Applies the recipe's `vocab` section to the plan's release.

    It adds the new tokens and their embedding rows, and then sets the stop tokens, the padding
    token and the chat template.

    Returns:
        The edited plan, and the id that every token should now have.
    """
    model, adapters = plan.release.model, plan.release.adapters
    if not has_tokenizer(model):
        raise InputError(
            f"The recipe has a vocab section, but {model.label} has no tokenizer.\n"
            "Save the tokenizer beside it, or set base to a folder that has one."
        )
    _check_suits_audio_vocabulary(vocab, model, is_adapter=bool(adapters))
    tokenizer = load_tokenizer(model) if vocab.describe else load_for_ids(model)
    ids = tokenizer.get_vocab()
    old_size = max(ids.values()) + 1
    new, first = _new_tokens(vocab, model, ids)
    ids |= {token.text: token.id for token in new}
    changes = list(_describe_tokens(vocab, new))

    grown: list[str] = []
    rows, size = vocab_size(model) or 0, max(ids.values()) + 1
    # Some tokenizers are published with special tokens that have no row, which a role needs.
    in_roles = (vocab.eos_token, vocab.pad_token, *vocab.extra_stop_tokens)
    asked = (*vocab.add_tokens, *vocab.add_special_tokens, *in_roles)
    lacks_row = any(ids.get(token, 0) >= rows > 0 for token in asked)
    if new or lacks_row or (vocab.pad_to_multiple and size > rows):
        described = _description_ids(vocab, new, tokenizer, rows)
        new_rows = _NewRows(min(old_size, rows), min(first, rows), size, described)
        model, grown = _grown_model(with_tokens(model, tokenizer, new), new_rows)
        adapters = tuple(_grown_adapter(each, model, grown, new_rows) for each in adapters)
        if new_rows.first < size:
            changes.append(
                remark(
                    f"Ids {new_rows.first} to {size - 1} start at the mean of the real rows"
                    f"{', or of their descriptions' if described else ''}; "
                    f"the model has {max(rows, size)} rows."
                )
            )
    else:
        _description_ids(vocab, new, tokenizer, rows)  # Only to refuse an invalid `vocab.describe`.

    if vocab.eos_token or vocab.extra_stop_tokens:
        kept = _stops_to_keep(vocab, model, tokenizer, ids, trained=min(old_size, rows))
        model = _with_stops(vocab, model, ids, kept, is_adapter=bool(adapters))
        changes += _describe_stops(vocab, kept)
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


def _check_suits_audio_vocabulary(vocab: Vocab, model: Model, *, is_adapter: bool) -> None:
    """Raises InputError if the model writes audio codes, and `vocab` does not suit that."""
    if not has_audio_vocabulary(model):
        return
    name = architecture_of(model).name
    if vocab.eos_token or vocab.extra_stop_tokens:
        raise InputError(
            f"{name} writes audio codes, so no token of its tokenizer can stop it.\n"
            "Remove vocab.eos_token and vocab.extra_stop_tokens."
        )
    if is_adapter and (vocab.add_tokens or vocab.add_special_tokens or vocab.pad_to_multiple):
        raise InputError(
            f"Tokens cannot be added to an unmerged adapter of {name}: on its base, "
            "resize_token_embeddings would resize the audio codes.\nSet lora.merge: true."
        )


def _new_tokens(vocab: Vocab, model: Model, ids: Mapping[str, int]) -> tuple[list[NewToken], int]:
    """Chooses an id for each token in the recipe's `vocab` section that the tokenizer lacks.

    Placeholders such as `<|pad_token_7|>` are added too. They fill the gap up to any higher id that
    the config uses, such as a CTC blank, and pad the vocabulary to `pad_to_multiple`.

    Args:
        ids: The tokenizer's present vocabulary.

    Returns:
        The tokens to add, and the first id whose embedding row is to be initialised. If there are
        tokens to add, that id comes after the gap.
    """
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
    """Yields the value of each integer config key like `pad_token_id` or `image_token_index`.

    Both the model's config and its language model's are read, so an id may come twice.
    """
    for config in (architecture_of(model).config, text_config(model)):
        for key, value in config.to_dict().items():
            if key.endswith(("_token_id", "_token_index")) and isinstance(value, int):
                yield value


def _description_ids(
    vocab: Vocab, new: list[NewToken], tokenizer: Any, rows: int
) -> dict[int, list[int]]:
    """Maps the id of each new token in the recipe's `vocab.describe` to its description's ids.

    A described token's embedding starts as the mean of the embeddings of those ids.

    Args:
        rows: The model's vocabulary size. An id that has no embedding row is left out.

    Raises:
        InputError: A described token is not among those to add, or its description has no tokens.
    """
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


@dataclass(frozen=True)
class _NewRows:
    """Says which rows of a per-token tensor are new, and what they start as.

    Attributes:
        real: The number of leading rows that belong to real tokens, and so were trained. A new row
            is their mean.
        first: The first new id.
        stop: One past the last new id.
        described: For some new ids, the tokens whose mean the row takes instead.
    """

    real: int
    first: int
    stop: int
    described: Mapping[int, Sequence[int]]

    def added_to(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """Returns `tensor`, such as an embedding, with rows for the new tokens along `axis`.

        Each new row is a mean of existing ones. The result is lazy, and grows if `tensor` is too
        short. Spare rows that it has at the new ids are overwritten, and any beyond are kept.
        """
        if axis:
            return transposed(self.added_to(transposed(tensor)))

        def mean_of(rows: Tensor, count: int) -> Tensor:
            """Returns a lazy tensor of `count` rows, each the mean of `rows`."""
            return MeanRows((count, *tensor.shape[1:]), tensor.dtype, rows)

        real, length = rows_of(tensor, 0, self.real), tensor.shape[0]
        parts, done = [rows_of(tensor, 0, self.first)], self.first
        for index, tokens in sorted(self.described.items()):
            rows = stacked([rows_of(tensor, token, token + 1) for token in tokens], tensor.dtype)
            parts += [mean_of(real, index - done), mean_of(rows, 1)]
            done = index + 1
        parts += [mean_of(real, self.stop - done), rows_of(tensor, min(self.stop, length), length)]
        return stacked(parts, tensor.dtype)


def _grown_model(model: Model, new: _NewRows) -> tuple[Model, list[str]]:
    """Adds rows for the new tokens to the embeddings, the head and any other per-token tensor.

    Returns:
        The model, with `vocab_size` updated, and the names of the tensors that got the rows.

    Raises:
        InputError: The model's tensors do not have exactly one row for each token.
    """
    size, runtime, axes = vocab_size(model), runtime_tensors(model), vocabulary_axes(model)
    axes = {name: axis for name, axis in axes.items() if name in runtime}
    odd = [name for name, axis in axes.items() if runtime[name].shape[axis] != size]
    if size is None or not axes or odd:
        raise InputError(
            f"Tokens cannot be added to {model.label}: {', '.join(odd) or 'it'} does not have one "
            "row for each token.\nRemove the vocab section, and resize the model before training."
        )
    per_layer = getattr(text_config(model), PER_LAYER_SIZE, size)
    if per_layer < min(size, new.stop) and getattr(
        text_config(model), "hidden_size_per_layer_input", 0
    ):
        raise InputError(
            f"Tokens cannot be added to {model.label}: it reads no text from id {per_layer} on, "
            "where the codes of its pictures and sound begin.\nRemove them from the vocab section, "
            "and use tokens such as <unused0>."
        )
    grown = {name: new.added_to(runtime[name], axis) for name, axis in axes.items()}
    return with_runtime_tensors(with_vocab_size(model, max(size, new.stop)), grown), list(axes)


def _grown_adapter(adapter: Adapter, grown: Model, names: list[str], new: _NewRows) -> Adapter:
    """Gives an unmerged adapter the rows for new tokens, since its base will not have them.

    The adapter gets the grown embeddings and head in full, and its own factors for those layers are
    grown to match.

    Args:
        grown: The model, which has the new rows already.
        names: The names of the tensors of `grown` that got new rows.

    Raises:
        InputError: The adapter is a DoRA on one of those tensors.
    """
    runtime, tensors = runtime_tensors(grown), dict(adapter.tensors)
    for name in names:
        module, _, leaf = name.rpartition(".")
        if f"{module}.lora_magnitude_vector" in tensors:
            raise InputError(
                f"Tokens cannot be added under the unmerged DoRA on {module}.\n"
                "Set lora.merge: true."
            )
        # A mean of merged rows is the merge of the means.
        own = {name: 0, f"{module}.base_layer.{leaf}": 0, f"{module}.lora_B.{leaf}": 0}
        if leaf == "weight":
            own |= {f"{module}.lora_embedding_A": 1, f"{module}.token_adapter.base_layer.weight": 0}
        tensors |= {key: new.added_to(tensors[key], own[key]) for key in own if key in tensors}
    adapter = replace(adapter, tensors=tensors)
    return with_saved_tensors(adapter, {name: runtime[name] for name in names})


def _id_of(token: str, key: str, ids: Mapping[str, int]) -> int:
    """Returns the id of `token` in `ids`, or raises InputError if it is not there.

    The error names `key`, the recipe's key that gave the token, and suggests a similar token.
    """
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
    """Returns those of the model's current stop ids that remain under the recipe's `vocab`.

    All remain if the recipe sets no `eos_token`, and none if it sets one that the model was trained
    with. If it sets a newly added token, all remain along with the tokenizer's old EOS, because the
    model has not learnt to produce the new one.

    Args:
        trained: The number of leading ids that the model was trained with.
    """
    if not vocab.eos_token:
        return stop_ids(model)
    if _id_of(vocab.eos_token, "vocab.eos_token", ids) < trained:
        return []
    return [index for index in (*stop_ids(model), tokenizer.eos_token_id) if index is not None]


def _with_stops(
    vocab: Vocab, model: Model, ids: Mapping[str, int], kept: list[int], *, is_adapter: bool
) -> Model:
    """Applies the recipe's `eos_token` and `extra_stop_tokens` to the tokenizer and the configs.

    `eos_token_id` becomes the new EOS if there is one, then the earlier stop ids in `kept`, then
    the extra ones.
    """
    extra = [_id_of(token, "vocab.extra_stop_tokens", ids) for token in vocab.extra_stop_tokens]
    stops = [*kept, *extra]
    if vocab.eos_token:
        stops.insert(0, ids[vocab.eos_token])
        model = with_appended_eos_kept(with_role(model, "eos_token", vocab.eos_token))
    return with_stop_ids(model, list(dict.fromkeys(stops)), is_adapter=is_adapter)


def _with_padding(token: str, model: Model, ids: Mapping[str, int]) -> Model:
    """Makes a token the padding token, in the tokenizer and in the configs.

    The configs of a model that writes audio codes are left alone, as `generate` pads those codes.

    Raises:
        InputError: The token is unknown, or another padding id would change the model's outputs.
    """
    index = _id_of(token, "vocab.pad_token", ids)
    if has_audio_vocabulary(model):
        return with_role(model, "pad_token", token)
    if architecture_of(model).name.endswith("CTC") and index != text_config(model).pad_token_id:
        raise InputError(
            "vocab.pad_token: a CTC model's padding token is its blank, and must stay."
        )
    if index != pad_id(model) and has_padding_based_positions(model):
        raise InputError(
            f"vocab.pad_token: {architecture_of(model).name} counts positions from its padding "
            "id, so another would change every answer.\nRemove vocab.pad_token."
        )
    return with_token_id(with_role(model, "pad_token", token), PAD_ID, [index])


def _check_tokenizer(vocab: Vocab, model: Model, ids: Mapping[str, int]) -> None:
    """Raises InputError unless the model's edited tokenizer has exactly the vocabulary `ids`.

    The edited files are really loaded, because each tokenizer class reads them in its own way. If
    the recipe sets a chat template, that must also render a simple chat.
    """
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


def _describe_tokens(vocab: Vocab, new: list[NewToken]) -> Iterator[Change]:
    """Yields one change that names the first 30 added tokens, and one that counts placeholders.

    Placeholders are the tokens that only pad the vocabulary. Either change is left out if there are
    no such tokens.
    """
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


def _describe_stops(vocab: Vocab, kept: list[int]) -> Iterator[Change]:
    """Yields the changes that tell the user of the stop tokens that the recipe's `vocab` sets.

    `kept` has the earlier stop ids that remain.
    """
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
