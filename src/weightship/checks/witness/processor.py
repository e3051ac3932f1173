"""Compares how a release prepares images, video and sound with what training's processor did."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from weightship.checks.witness.findings import Finding, described
from weightship.client.witness.settings import processor_settings
from weightship.model.libraries import quietly
from weightship.model.model import Json, Model
from weightship.model.private_settings import scrub

_PROCESSOR_CONFIG = "processor_config.json"
_PREPROCESSOR_CONFIG = "preprocessor_config.json"
# For each part of a processor: its loader, and the files that hold it where it is saved apart.
_PARTS = {
    "image_processor": ("AutoImageProcessor", (_PREPROCESSOR_CONFIG,)),
    "feature_extractor": ("AutoFeatureExtractor", (_PREPROCESSOR_CONFIG,)),
    "video_processor": (
        "AutoVideoProcessor",
        ("video_preprocessor_config.json", _PREPROCESSOR_CONFIG),
    ),
}
# These name classes, which differ with the libraries that are installed.
_CLASS_KEYS = ("processor_class", "auto_map", *(f"{part}_type" for part in _PARTS))


@dataclass(frozen=True)
class Processing:
    """`skipped` says which settings could not be compared, and why."""

    faults: list[Finding]
    skipped: list[str]


def compare_processor(trained: Json, written: Model, folder: Path) -> Processing:
    """`written` has the files that lie in `folder`."""
    whole = written.json(_PROCESSOR_CONFIG)
    if not (whole or any(written.json(name) for _, names in _PARTS.values() for name in names)):
        return Processing([], ["the release has no processor"])
    faults, unknown = [], []
    own = {key: value for key, value in trained.items() if key not in _PARTS}
    parts = {part: trained[part] for part in _PARTS if isinstance(trained.get(part), dict)}
    for part, settings in {"processor": own, **parts}.items():
        expected = _stated(settings)
        scrub(expected)  # As the release's files were.
        found = whole if part == "processor" else _as_saved(part, written)
        if any(found.get(key) != value for key, value in expected.items()):
            # A file may leave a key to its default, or spell it in an older way.
            if (loaded := _as_loaded(part, folder, written.trust_remote_code)) is None:
                found = {k: v for k, v in found.items() if _is_of_one_kind(v, expected.get(k))}
                unknown += [f"{part}.{key}" for key in expected if key not in found]
            else:
                found = loaded
        faults += [
            Finding(f"{part}.{key}", described(value, found[key]))
            for key, value in expected.items()
            if key in found and _stated(found[key]) != value
        ]
    why = f"the processor cannot be loaded here, to compare {', '.join(unknown[:3])} and the like"
    return Processing(faults, [why] if unknown else [])


def _stated(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {
        key: _stated(value)
        for key, value in settings.items()
        if value is not None and key not in _CLASS_KEYS and not key.startswith("_")
    }


def _is_of_one_kind(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return _stated(one).keys() == other.keys()
    return type(one) is type(other) or {type(one), type(other)} == {int, float}


def _as_saved(part: str, written: Model) -> Json:
    places = (written.json(_PROCESSOR_CONFIG).get(part), *map(written.json, _PARTS[part][1]))
    return next((each for each in places if each and isinstance(each, dict)), {})


def _as_loaded(part: str, folder: Path, trust_remote_code: bool) -> Json | None:
    """Returns None where transformers cannot load it, as a video's without torchvision."""
    loader = _PARTS[part][0] if part in _PARTS else "AutoProcessor"
    with contextlib.suppress(Exception), quietly():
        loaded = getattr(transformers, loader).from_pretrained(
            folder, trust_remote_code=trust_remote_code
        )
        settings = processor_settings(loaded) or {}
        return settings[part] if part in _PARTS else settings
    return None
