"""Compares a tokenizer with what the witness recorded of training's."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers import ProcessorMixin

from weightship.checkpoints.witness import Text
from weightship.checks.tokenization import load_as_user
from weightship.checks.witness.findings import Finding
from weightship.client.witness.settings import chat_templates
from weightship.client.witness.text import encoded, rendered_chat, vocabulary_digest
from weightship.model.files import CHAT_TEMPLATE
from weightship.model.libraries import explained
from weightship.model.plan import Plan

_CHAT_TEMPLATE = "the chat template"


def text_faults(text: Text, source: Any, plan: Plan, folder: Path) -> list[Finding]:
    """What neither the source's tokenizer nor the one in `folder` does as training's did.

    A recipe may change the source's on purpose, or put back what the checkpoint did not save.
    """
    if plan.inputs.chat_template:
        text = text.model_copy(update={"chats": (), "templates": {}, "processor_templates": {}})
    suspects = {fault.subject for fault in _faults(text, source)}
    faults = []
    if suspects:
        released = load_as_user(folder, plan.source.model.trust_remote_code)
        faults = [fault for fault in _faults(text, released) if fault.subject in suspects]
    if any(fault.subject == _CHAT_TEMPLATE for fault in faults):
        return faults
    return [*faults, *_faults_of_template_files(text, folder)]


def _faults_of_template_files(text: Text, folder: Path) -> Iterator[Finding]:
    """A processor reads its templates from files, which it shares with the tokenizer."""
    trained = text.processor_templates or (
        text.templates if (folder / CHAT_TEMPLATE).exists() else {}
    )
    if trained:
        with explained("transformers cannot read the release's chat templates"):
            settings = ProcessorMixin.get_processor_dict(folder)[0]
        if saved := chat_templates(settings.get("chat_template")):
            yield from _template_faults(trained, saved)


def _template_faults(trained: Mapping[str, str], released: Mapping[str, str]) -> Iterator[Finding]:
    for name in sorted({*trained, *released}):
        was, now = trained.get(name, ""), released.get(name, "")
        if was != now:
            which = "" if name == "default" else f"`{name}` "
            texts = f"{_around_difference(was, now)}, and is {_around_difference(now, was)}"
            yield Finding(_CHAT_TEMPLATE, f"{which}was {texts}")


def _faults(text: Text, tokenizer: Any) -> Iterator[Finding]:
    if vocabulary_digest(tokenizer, text.size) != text.vocabulary:
        yield Finding("the vocabulary", f"does not start with the {text.size:,} trained tokens")
    if text.eos_token and tokenizer.eos_token != text.eos_token:
        yield Finding("eos_token", f"was {text.eos_token!r}, and is {tokenizer.eos_token!r}")
    if text.chats and (chat := rendered_chat(tokenizer)) not in text.chats:
        now = "renders none" if chat is None else _around_difference(chat, text.chats[0])
        was = _around_difference(text.chats[0], chat or "")
        yield Finding(_CHAT_TEMPLATE, f"rendered {was}, and now {now}")
    elif text.templates:
        present = chat_templates(tokenizer.chat_template)
        # Saving a processor writes its templates over its tokenizer's.
        if present not in (
            text.processor_templates or None,
            text.templates | text.processor_templates,
        ):
            yield from _template_faults(text.templates, present)
    for probe in text.texts:
        if (ids := encoded(tokenizer, probe.text, probe.is_framed)) != list(probe.ids):
            was, now = _around_difference(probe.ids, ids), _around_difference(ids, probe.ids)
            yield Finding(f"the text {probe.text[:40]!r}", f"had the ids {was}, and has {now}")


def _around_difference(shown: Any, other: Any) -> str:
    pairs = enumerate(zip(shown, other, strict=False))
    first = next((n for n, (one, two) in pairs if one != two), min(len(shown), len(other)))
    reach = 30 if isinstance(shown, str) else 4
    part = shown[max(first - reach, 0) : first + reach]
    return "..." * (first > reach) + repr(part if isinstance(part, str) else list(part))
