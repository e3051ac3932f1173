"""Takes credentials and this machine's paths out of the settings that a release carries."""

import re
from typing import Any

from weightship.checkpoints.files.known_names import TRAINING_CONFIG, is_tokenizer_file
from weightship.model.model import Model, as_list

# Not `eos_token` and its kin.
_CREDENTIAL = re.compile(
    r"(.*_)?((hf|hub|auth|access|api)_token|api_key|password|secret(_key)?)|token", re.IGNORECASE
)
# A trainer's config is free-form, so there anything that may be or lead to a secret goes.
_SUSPECT_KEY = re.compile(r"(?i).*(secret|passw|credential|auth|key$|(?<!_)token$).*")
_SUSPECT_TEXT = re.compile(r"(?i)://|\s/\w|\bhf_\w{8}|--\S*(token|key|passw|secret)")


def without_private_settings(model: Model) -> Model:
    for name in model.files:
        is_config = name.endswith(("config.json", "config_sentence_transformers.json"))
        if (
            is_config
            and not is_tokenizer_file(name)
            and model.files[name].read().lstrip()[:1] == b"{"
        ):
            model = model.patched(name, scrub)
    return model.patched(TRAINING_CONFIG, _drop_suspects)


def _drop_suspects(settings: Any) -> None:
    if isinstance(settings, dict):
        for key, value in list(settings.items()):
            texts = [each for each in as_list(value) if isinstance(each, str)]
            if texts and (_SUSPECT_KEY.fullmatch(key) or any(map(_SUSPECT_TEXT.search, texts))):
                del settings[key]
    if isinstance(settings, dict | list):
        for value in settings.values() if isinstance(settings, dict) else settings:
            _drop_suspects(value)


def scrub(settings: Any) -> None:
    """Edits JSON in place. Of an absolute path, the last name is kept."""
    if isinstance(settings, dict):
        for key in [
            k for k, v in settings.items() if isinstance(v, str) and _CREDENTIAL.fullmatch(k)
        ]:
            del settings[key]
    if isinstance(settings, dict | list):
        for key, value in settings.items() if isinstance(settings, dict) else enumerate(settings):
            if key in ("id2label", "label2id", "stop_strings"):
                continue
            if isinstance(value, str) and re.match(r"(/|~/|[A-Z]:\\)[^/\\]+[/\\]", value):
                settings[key] = re.split(r"[/\\]", value.rstrip("/\\"))[-1]
            scrub(value)
