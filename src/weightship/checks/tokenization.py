"""Checks that the released tokenizer, loaded as a user would, treats text as the source's does.

What the recipe changes on purpose is allowed for: new tokens, another EOS or padding token, and
another chat template.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from weightship.checkpoints.files.known_names import CONFIG
from weightship.client.witness.probes import BUILT_IN_TEXT_TOKENS, TEXTS
from weightship.client.witness.settings import render_probe_chat
from weightship.errors import CheckFailed, first_line, listed
from weightship.model.compat.tokenizer import is_saved_by_5
from weightship.model.files import TOKENIZER_CONFIG
from weightship.model.libraries import explained, quietly
from weightship.model.model import Model
from weightship.model.plan import Plan
from weightship.model.private_settings import without_private_tokenizer_settings
from weightship.model.vocab_size import vocab_size
from weightship.model.vocabulary.tokenizer import has_tokenizer, load_tokenizer, tokenizer_files
from weightship.progress import counted
from weightship.release.manifest import Check, not_run, passed

NAME = "tokenization"
_REPLACEABLE = ("eos_token", "pad_token")
_SIDES = ("padding_side", "truncation_side")
_ADDED_TOKENS_PROBED = 200


@dataclass(frozen=True)
class TokenizationResult:
    """The result of the tokenization check, with what the checks of the models need from it.

    Attributes:
        ids: The probe texts, as the source's tokenizer encodes them.
        source_vocab_size: How many token ids both the source's tokenizer and its model know.
        source: The source's tokenizer, or None if the model has none.
        release: The release's tokenizer, or None likewise.
        is_changed: Whether the recipe has added or replaced a token, or the chat template.
    """

    check: Check
    ids: list[int]
    source_vocab_size: int
    source: Any = None
    release: Any = None
    is_changed: bool = False


def check(plan: Plan, written: Model, folder: Path, prompts: Sequence[str]) -> TokenizationResult:
    """Checks that the release's tokenizer encodes and decodes like the source's.

    Changes that the recipe asks for, such as new tokens, are allowed; any other raises CheckFailed.
    The result also has both tokenizers and the ids of the test texts, for later checks. For a model
    without a tokenizer, the check is reported as not run.

    Args:
        written: The release's model, with the files that lie in `folder`.
        prompts: The recipe's probe texts. If there are none, built-in texts are used.
    """
    rows, texts = vocab_size(plan.source.model) or 0, prompts or TEXTS
    if not has_tokenizer(plan.source.model):
        return TokenizationResult(not_run(NAME, "the model has no tokenizer"), [], rows)
    # transformers 5 would take a `use_auth_token` for a special token.
    trained = without_private_tokenizer_settings(plan.source.model)
    if plan.release.adapters and is_saved_by_5(trained):
        # It names its own class, which the base's config.json might overrule.
        trained = replace(trained, files={n: f for n, f in trained.files.items() if n != CONFIG})
    try:
        release = load_released_tokenizer(folder, written.trust_remote_code)
    except Exception as error:
        load_tokenizer(trained)  # If that fails too, the input is at fault.
        raise CheckFailed(
            f"transformers cannot load the release's tokenizer: {first_line(error)}"
        ) from error
    is_same = not plan.release.adapters and _tokenizer_identity(trained) == _tokenizer_identity(
        written
    )
    source = release if is_same else load_tokenizer(trained)

    before, planned = (each.json(TOKENIZER_CONFIG) for each in (trained, plan.release.model))
    replaced = {
        role: token
        for role in _REPLACEABLE
        if isinstance(token := planned.get(role), str) and token != before.get(role)
    }
    with explained(f"The tokenizer of {trained.label} fails", "Check its tokenizer_config.json."):
        compare_chat = plan.inputs.chat_template is None
        found = _compare_tokenizers(source, release, texts, replaced, compare_chat=compare_chat)
        ids = [index for text in texts for index in source.encode(text, add_special_tokens=False)]
    ids = ids if prompts else ids[:BUILT_IN_TEXT_TOKENS]
    is_changed = bool(replaced) or not compare_chat or len(release) != len(source)
    return TokenizationResult(found, ids, min(rows, len(source)), source, release, is_changed)


def load_released_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    """Loads the tokenizer from a release's folder with `AutoTokenizer`, as a user would."""
    from transformers import AutoTokenizer

    with quietly():
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def _tokenizer_identity(model: Model) -> object:
    """Returns a value that is equal for two models only if they would load the same tokenizer.

    It holds the hashes of the tokenizer's files, and the config's `model_type` and
    `tokenizer_class`.
    """
    return tokenizer_files(model), [model.json().get(k) for k in ("model_type", "tokenizer_class")]


def _compare_tokenizers(
    source: Any, release: Any, texts: Sequence[str], replaced: dict[str, str], *, compare_chat: bool
) -> Check:
    """Compares two tokenizers' settings, vocabularies and treatment of the texts.

    A rendered chat and the source's last 200 added tokens are tried too. A text that holds a token
    which the recipe adds or replaces is skipped. Returns the passed check, or raises CheckFailed
    with the differences.

    Args:
        replaced: The tokens that the recipe has put in a role such as `eos_token`, by role.
        compare_chat: False if the recipe gives another chat template.
    """
    faults = [*_setting_faults(source, release, replaced), *_id_faults(source, release)]
    rendered = _render_chat(source, source) if compare_chat else None
    if rendered:
        if _render_chat(release, source) != rendered:
            faults.append("the chat template renders differently")
        texts = (*texts, rendered)
    # A text that holds a new token is meant to change.
    new = release.get_added_vocab().keys() - source.get_added_vocab().keys()
    new |= {token for role, token in replaced.items() if token != getattr(source, role)}

    def without_new(texts: Sequence[str]) -> list[str]:
        """Returns the texts that hold none of the tokens that the recipe adds or replaces."""
        return [text for text in texts if not any(token in text for token in new)]

    kept = without_new(texts)
    added = without_new(list(source.get_added_vocab())[-_ADDED_TOKENS_PROBED:])
    for text in (*kept, *without_new([" ".join(added)])):
        faults += _text_faults(source, release, text)
    if faults:
        raise CheckFailed(f"The release does not tokenize like its source:{listed(faults)}")
    with_chat = ", a rendered chat among them," if rendered in kept else ""
    return passed(
        NAME,
        f"{len(kept)} texts{with_chat} give the same ids as before, alone and in pairs, with and "
        "without special tokens, and decode the same",
    )


def _setting_faults(source: Any, release: Any, replaced: dict[str, str]) -> Iterator[str]:
    """Yields an error line for each special token or side setting that the release has changed.

    The side settings are `padding_side` and `truncation_side`. `replaced` has the tokens that the
    recipe changes on purpose, by role such as `eos_token`; those are expected in place of the
    source's.
    """
    expected = source.special_tokens_map | {side: getattr(source, side) for side in _SIDES}
    found = release.special_tokens_map | {side: getattr(release, side) for side in _SIDES}
    for key in sorted(expected.keys() | found.keys()):
        if (wanted := replaced.get(key, expected.get(key))) != found.get(key):
            yield f"{key} is {found.get(key)!r}, not {wanted!r}"


def _id_faults(source: Any, release: Any) -> Iterator[str]:
    """Yields one error line if any token of `source` is missing in `release`, or has another id."""
    if source is not release:
        ids = release.get_vocab()
        if moved := [token for token, i in source.get_vocab().items() if ids.get(token) != i]:
            yield f"{counted(len(moved), 'token')} have lost their ids, such as {min(moved)!r}"


def _text_faults(source: Any, release: Any, text: str) -> Iterator[str]:
    """Yields an error line if the tokenizers `source` and `release` treat `text` differently.

    It tries encoding and decoding, with and without special tokens, and encoding as a pair. Only
    the first difference is reported, and another EOS id does not count as one.
    """
    ids = source.encode(text, add_special_tokens=False)
    uses: dict[str, Callable[[Any], object]] = {
        "": lambda each: each.encode(text, add_special_tokens=False),
        " with special tokens": lambda each: each.encode(text),
        " as a pair": lambda each: dict(each(text, text)),
        " decoded": lambda each: each.decode(ids),
        " decoded without special tokens": lambda each: each.decode(ids, skip_special_tokens=True),
    }
    for how, use in uses.items():
        before, after = (_result_or_error(use, each) for each in (source, release))
        if before != after and _replace_eos_id(before, source, release) != after:
            yield f"{text[:40]!r}{how} was {_abbreviated(before)}, and is now {_abbreviated(after)}"
            return


def _result_or_error(use: Callable[[Any], object], tokenizer: Any) -> object:
    """Returns `use(tokenizer)`, or the class name of the exception if that call raises."""
    try:
        return use(tokenizer)
    except Exception as error:  # Not every tokenizer takes pairs.
        return type(error).__name__


def _replace_eos_id(outcome: object, source: Any, release: Any) -> object:
    """Returns the ids in `outcome` with the EOS id of `source` replaced by that of `release`.

    Some tokenizer classes end a text with whichever token is the EOS, which the recipe may replace.
    `outcome` is a list of ids or a dict with `input_ids`; anything else is returned as it is.
    """
    if isinstance(outcome, dict):
        return outcome | {"input_ids": _replace_eos_id(outcome["input_ids"], source, release)}
    if isinstance(outcome, list):
        old, new = source.eos_token_id, release.eos_token_id
        return [new if index == old else index for index in outcome]
    return outcome


def _abbreviated(outcome: object) -> str:
    """Returns a value's repr for a message, with the middle cut out if it is long."""
    text = repr(outcome)
    return text if len(text) < 90 else f"{text[:55]} ... {text[-25:]}"


def _render_chat(tokenizer: Any, source: Any) -> str | None:
    """Renders a short chat with the tokenizer's template. Returns None if it renders none.

    The template gets the EOS and padding tokens of `source`, since the recipe may change those on
    purpose.
    """
    tokens = {role: getattr(source, role) for role in _REPLACEABLE}
    return render_probe_chat(tokenizer, **tokens)
