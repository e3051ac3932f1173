"""Checks that the released tokenizer, loaded as a user would, treats text as the source's does.

What the recipe changes on purpose is allowed for: new tokens, another EOS or padding token, and
another chat template. The built-in chats are rendered with each of the model's templates.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from weightship.checkpoints.files.known_names import CONFIG
from weightship.client.witness.probes import BUILT_IN_TEXT_TOKENS, TEXTS
from weightship.client.witness.settings import chat_templates
from weightship.errors import CheckFailed, first_line, listed
from weightship.inference.clients import has_processor
from weightship.model.compat.tokenizer import is_saved_by_5
from weightship.model.files import TOKENIZER_CONFIG
from weightship.model.libraries import explained, quietly
from weightship.model.model import Model
from weightship.model.plan import Plan
from weightship.model.private_settings import without_private_tokenizer_settings
from weightship.model.vocab_size import vocab_size
from weightship.model.vocabulary.chat_template import processor_template
from weightship.model.vocabulary.tokenizer import has_tokenizer, load_tokenizer, tokenizer_files
from weightship.model_tasks.chats import CHATS
from weightship.progress import counted
from weightship.release.manifest import Check, not_run, passed

NAME = "tokenization"
_REPLACEABLE = ("eos_token", "pad_token")
_SIDES = ("padding_side", "truncation_side")
_ADDED_TOKENS_PROBED = 200
_DEFAULT, _PROCESSORS = "the chat template", "the processor's chat template"

# The text of each chat that a template takes, by the template's name and what the chat tries.
_Rendered = dict[tuple[str, str], str]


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
        # The recipe may change these tokens on purpose, so both templates are given the source's.
        tokens = {role: getattr(source, role) for role in _REPLACEABLE}
        chats = [
            _render_chats(*each, tokens) if compare_chat else {}
            for each in ((source, trained), (release, written))
        ]
        found = _compare_tokenizers(source, release, texts, replaced, *chats)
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
    source: Any,
    release: Any,
    texts: Sequence[str],
    replaced: dict[str, str],
    source_chats: _Rendered,
    release_chats: _Rendered,
) -> Check:
    """Compares two tokenizers' settings, vocabularies and treatment of the texts.

    The rendered chats and the source's last 200 added tokens are tried too. A text that holds a
    token which the recipe adds or replaces is not encoded. Returns the passed check, or raises
    CheckFailed with the differences.

    Args:
        replaced: The tokens that the recipe has put in a role such as `eos_token`, by role.
        source_chats: What the source's templates render. Empty if the recipe gives another.
        release_chats: What the release's templates render.
    """
    faults = [*_setting_faults(source, release, replaced), *_id_faults(source, release)]
    faults += _chat_faults(source_chats, release_chats)
    # A text that holds a new token is meant to change.
    new = release.get_added_vocab().keys() - source.get_added_vocab().keys()
    new |= {token for role, token in replaced.items() if token != getattr(source, role)}

    def without_new(texts: Sequence[str]) -> list[str]:
        """Returns the texts that hold none of the tokens that the recipe adds or replaces."""
        return [text for text in texts if not any(token in text for token in new)]

    kept = without_new(texts)
    added = without_new(list(source.get_added_vocab())[-_ADDED_TOKENS_PROBED:])
    for text in (*kept, *without_new([*dict.fromkeys(source_chats.values()), " ".join(added)])):
        faults += _text_faults(source, release, text)
    if faults:
        raise CheckFailed(f"The release does not tokenize like its source:{listed(faults)}")
    return passed(
        NAME,
        f"{len(kept)} texts give the same ids as before, alone and in pairs, with and without "
        f"special tokens, and decode the same{_describe_chats(source_chats)}",
    )


def _render_chats(tokenizer: Any, model: Model, tokens: dict[str, Any]) -> _Rendered:
    """Renders each built-in chat with each template of the model's tokenizer and its processor.

    A model with a processor gets each chat a second time, with its texts as lists of parts.
    `tokens` are further variables for the templates.
    """
    # None leaves the choice to transformers, which takes `tool_use` for a chat with tools.
    templates: dict[str, str | None] = {_DEFAULT: None}
    named = chat_templates(tokenizer.chat_template)
    templates |= {f"the chat template `{name}`": name for name in named if name != "default"}
    if own := processor_template(model):
        templates[_PROCESSORS] = own
    rendered = {}
    for (name, template), chat in itertools.product(templates.items(), CHATS):
        forms = (chat, chat.in_parts()) if has_processor(model) else (chat,)
        if text := "".join(each.rendered(tokenizer, template, **tokens) or "" for each in forms):
            rendered[name, chat.about] = text
    return rendered


def _chat_faults(source: _Rendered, release: _Rendered) -> Iterator[str]:
    """Yields an error line for each template that renders a chat differently in the release."""
    changed = [key for key, text in source.items() if release.get(key) != text]
    for name, keys in itertools.groupby(changed, key=lambda key: key[0]):
        yield f"{name} renders differently for {', '.join(about for _, about in keys)}"


def _describe_chats(chats: _Rendered) -> str:
    """Returns the end of the check's detail, which names the chats and templates tried."""
    if not chats:
        return ""
    names, abouts = (dict.fromkeys(each) for each in zip(*chats, strict=True))
    return f"; chats are the same in {' and '.join(names)}, for {', '.join(abouts)}"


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
