"""Compares how a release prepares its inputs with what the witness recorded in training.

`compare_tokenizer` covers text: the vocabulary, the token ids and the chat templates.
`compare_processor` covers the settings for images, video and sound.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers import ProcessorMixin

from weightship.checkpoints.witness import Text
from weightship.checks.tokenization import load_released_tokenizer
from weightship.checks.witness.findings import WitnessFinding, describe_change
from weightship.client.witness.settings import (
    chat_templates,
    encode_text,
    processor_settings,
    render_probe_chat,
    vocabulary_digest,
)
from weightship.model.files import CHAT_TEMPLATE
from weightship.model.libraries import explained, quietly
from weightship.model.model import Json, Model
from weightship.model.plan import Plan
from weightship.model.private_settings import scrub

_CHAT_TEMPLATE = "the chat template"

_PROCESSOR_CONFIG = "processor_config.json"
_PREPROCESSOR_CONFIG = "preprocessor_config.json"
# For each part of a processor: its loader, and the files that hold it where it is saved apart.
_PROCESSOR_PARTS = {
    "image_processor": ("AutoImageProcessor", (_PREPROCESSOR_CONFIG,)),
    "feature_extractor": ("AutoFeatureExtractor", (_PREPROCESSOR_CONFIG,)),
    "video_processor": (
        "AutoVideoProcessor",
        ("video_preprocessor_config.json", _PREPROCESSOR_CONFIG),
    ),
}
# These name classes, which differ with the libraries that are installed.
_CLASS_KEYS = ("processor_class", "auto_map", *(f"{part}_type" for part in _PROCESSOR_PARTS))


def compare_tokenizer(text: Text, source: Any, plan: Plan, folder: Path) -> list[WitnessFinding]:
    """Compares the tokenizer and chat templates with the witness, and returns the differences.

    A difference counts only if both the source's tokenizer and the release's show it. A recipe may
    change the source's tokenizer on purpose, or put back what the checkpoint did not save. The
    release's template files are compared too. If the recipe gives a chat template of its own, no
    template is compared.

    Args:
        text: What the witness recorded of training's tokenizer.
        source: The source's tokenizer.
        folder: Where the release's files lie.
    """
    if plan.inputs.chat_template:
        text = text.model_copy(update={"chats": (), "templates": {}, "processor_templates": {}})
    suspects = {fault.subject for fault in _tokenizer_faults(text, source)}
    faults = []
    if suspects:
        released = load_released_tokenizer(folder, plan.source.model.trust_remote_code)
        faults = [fault for fault in _tokenizer_faults(text, released) if fault.subject in suspects]
    if any(fault.subject == _CHAT_TEMPLATE for fault in faults):
        return faults
    return [*faults, *_template_file_faults(text, folder)]


@dataclass(frozen=True)
class ProcessorComparison:
    """How a release's processor differs from training's.

    Attributes:
        skipped: Which settings could not be compared, and why.
    """

    faults: list[WitnessFinding]
    skipped: list[str]


def compare_processor(trained: Json, written: Model, folder: Path) -> ProcessorComparison:
    """Compares the image, video and audio processor settings in the witness with the release's.

    The saved files are compared first. Only if they differ is the processor loaded.

    Args:
        trained: The settings that the witness recorded.
        written: The release's model, with the files that lie in `folder`.
    """
    whole = written.json(_PROCESSOR_CONFIG)
    if not (
        whole or any(written.json(name) for _, names in _PROCESSOR_PARTS.values() for name in names)
    ):
        return ProcessorComparison([], ["the release has no processor"])
    faults, unknown = [], []
    own = {key: value for key, value in trained.items() if key not in _PROCESSOR_PARTS}
    parts = {
        part: trained[part] for part in _PROCESSOR_PARTS if isinstance(trained.get(part), dict)
    }
    for part, settings in {"processor": own, **parts}.items():
        expected = _comparable_settings(settings)
        scrub(expected)  # As the release's files were.
        found = whole if part == "processor" else _saved_settings(part, written)
        if any(found.get(key) != value for key, value in expected.items()):
            # A file may leave a key to its default, or spell it in an older way.
            if (loaded := _loaded_settings(part, folder, written.trust_remote_code)) is None:
                found = {k: v for k, v in found.items() if _has_same_form(v, expected.get(k))}
                unknown += [f"{part}.{key}" for key in expected if key not in found]
            else:
                found = loaded
        faults += [
            WitnessFinding(f"{part}.{key}", describe_change(value, found[key]))
            for key, value in expected.items()
            if key in found and _comparable_settings(found[key]) != value
        ]
    why = f"the processor cannot be loaded here, to compare {', '.join(unknown[:3])} and the like"
    return ProcessorComparison(faults, [why] if unknown else [])


def _template_file_faults(text: Text, folder: Path) -> Iterator[WitnessFinding]:
    """Yields a finding for each chat template in `folder` that differs from training's.

    `text` is the witness's record of the tokenizer and its templates. The files are read as a
    transformers processor reads them. Nothing is yielded unless both sides have templates.
    Training's are its processor's, or failing that its tokenizer's if `folder` has a
    chat_template.jinja.
    """
    trained = text.processor_templates or (
        text.templates if (folder / CHAT_TEMPLATE).exists() else {}
    )
    if trained:
        with explained("transformers cannot read the release's chat templates"):
            settings = ProcessorMixin.get_processor_dict(folder)[0]
        if saved := chat_templates(settings.get("chat_template")):
            yield from _template_faults(trained, saved)


def _template_faults(
    trained: Mapping[str, str], released: Mapping[str, str]
) -> Iterator[WitnessFinding]:
    """Yields a finding for each chat template whose text differs in `trained` and `released`.

    Both map a template's name to its text. A template that only one of them has counts too.
    """
    for name in sorted({*trained, *released}):
        was, now = trained.get(name, ""), released.get(name, "")
        if was != now:
            which = "" if name == "default" else f"`{name}` "
            texts = f"{_around_difference(was, now)}, and is {_around_difference(now, was)}"
            yield WitnessFinding(_CHAT_TEMPLATE, f"{which}was {texts}")


def _tokenizer_faults(text: Text, tokenizer: Any) -> Iterator[WitnessFinding]:
    """Yields a finding for each way in which `tokenizer` differs from the witness's record, `text`.

    That covers the vocabulary, the EOS token, the chat template and the ids of the test texts.
    """
    if vocabulary_digest(tokenizer, text.size) != text.vocabulary:
        yield WitnessFinding(
            "the vocabulary", f"does not start with the {text.size:,} trained tokens"
        )
    if text.eos_token and tokenizer.eos_token != text.eos_token:
        yield WitnessFinding("eos_token", f"was {text.eos_token!r}, and is {tokenizer.eos_token!r}")
    if text.chats and (chat := render_probe_chat(tokenizer)) not in text.chats:
        now = "renders none" if chat is None else _around_difference(chat, text.chats[0])
        was = _around_difference(text.chats[0], chat or "")
        yield WitnessFinding(_CHAT_TEMPLATE, f"rendered {was}, and now {now}")
    elif text.templates:
        present = chat_templates(tokenizer.chat_template)
        # Saving a processor writes its templates over its tokenizer's.
        if present not in (
            text.processor_templates or None,
            text.templates | text.processor_templates,
        ):
            yield from _template_faults(text.templates, present)
    for probe in text.texts:
        if (ids := encode_text(tokenizer, probe.text, probe.is_framed)) != list(probe.ids):
            was, now = _around_difference(probe.ids, ids), _around_difference(ids, probe.ids)
            yield WitnessFinding(
                f"the text {probe.text[:40]!r}", f"had the ids {was}, and has {now}"
            )


def _around_difference(shown: Any, other: Any) -> str:
    """Quotes `shown`, a text or list of ids, around its first difference from `other`.

    The quote has up to 30 characters, or 4 ids, on either side.
    """
    pairs = enumerate(zip(shown, other, strict=False))
    first = next((n for n, (one, two) in pairs if one != two), min(len(shown), len(other)))
    reach = 30 if isinstance(shown, str) else 4
    part = shown[max(first - reach, 0) : first + reach]
    return "..." * (first > reach) + repr(part if isinstance(part, str) else list(part))


def _comparable_settings(settings: Any) -> Any:
    """Returns a processor's settings without the entries that should not be compared, at any depth.

    Those are None values, keys that start with `_`, and class names such as `processor_class`.
    """
    if not isinstance(settings, dict):
        return settings
    return {
        key: _comparable_settings(value)
        for key, value in settings.items()
        if value is not None and key not in _CLASS_KEYS and not key.startswith("_")
    }


def _has_same_form(one: Any, other: Any) -> bool:
    """Tells whether two processor settings have the same form, so that they can be compared.

    Two dicts must have the same keys. Other values must have one type, or both be numbers. `224`
    and `{"height": 224, "width": 224}` differ in form.
    """
    if isinstance(one, dict) and isinstance(other, dict):
        return _comparable_settings(one).keys() == other.keys()
    return type(one) is type(other) or {type(one), type(other)} == {int, float}


def _saved_settings(part: str, written: Model) -> Json:
    """Returns the settings of a processor's `part`, such as "image_processor", from the JSON files.

    It looks in the processor_config.json of `written`, and then in the part's own files. The result
    is empty if none holds them.
    """
    candidates = (
        written.json(_PROCESSOR_CONFIG).get(part),
        *map(written.json, _PROCESSOR_PARTS[part][1]),
    )
    return next((each for each in candidates if each and isinstance(each, dict)), {})


def _loaded_settings(part: str, folder: Path, trust_remote_code: bool) -> Json | None:
    """Loads a processor's `part` from `folder` with transformers, and returns its settings.

    `part` is a name such as "image_processor", or "processor" for the whole. Returns None if
    transformers cannot load it, as with a video processor without torchvision.
    """
    loader = _PROCESSOR_PARTS[part][0] if part in _PROCESSOR_PARTS else "AutoProcessor"
    with contextlib.suppress(Exception), quietly():
        loaded = getattr(transformers, loader).from_pretrained(
            folder, trust_remote_code=trust_remote_code
        )
        settings = processor_settings(loaded) or {}
        return settings[part] if part in _PROCESSOR_PARTS else settings
    return None
