"""Removes credentials and this machine's paths from the settings that a release carries."""

import re
from typing import Any

from weightship.checkpoints.files.known_names import TRAINING_CONFIG, is_tokenizer_file
from weightship.model.files import TOKENIZER_CONFIG
from weightship.model.model import Json, Model, as_list

# Keys that hold a credential. `eos_token` and the other special tokens must not match.
_CREDENTIAL = re.compile(
    r"(.*_)?((hf|hub|auth|access|api)_token|api_key|password|secret(_key)?)|token", re.IGNORECASE
)
# A trainer's config is free-form, so anything in it that may be or lead to a secret is removed.
_SUSPECT_KEY = re.compile(r"(?i).*(secret|passw|credential|auth|key$|(?<!_)token$).*")
_SUSPECT_TEXT = re.compile(r"(?i)://|\s/\w|\bhf_\w{8}|--\S*(token|key|passw|secret)")
_TOKENIZER_CREDENTIALS = ("token", "use_auth_token", "proxies")


def without_private_settings(model: Model) -> Model:
    """Returns the model with its configs' credentials removed, and local paths cut to a name.

    The trainer's own config, which is free-form, also loses each setting that may hold a secret,
    such as a URL. The tokenizer's files are left to `without_private_tokenizer_settings`.
    """
    for name in model.files:
        is_config = name.endswith(("config.json", "config_sentence_transformers.json"))
        if (
            is_config
            and not is_tokenizer_file(name)
            and model.files[name].read().lstrip()[:1] == b"{"
        ):
            model = model.patched(name, scrub)
    return model.patched(TRAINING_CONFIG, _drop_possible_secrets)


def without_private_tokenizer_settings(model: Model) -> Model:
    """Returns the model with credentials and local paths removed from tokenizer_config.json.

    transformers saves whatever the tokenizer was loaded with, including paths and the Hub's token.
    A path that names one of the model's own files is kept.
    """

    def is_private(key: str, value: object) -> bool:
        """Tells whether a setting is a credential, or a path to none of the model's files."""
        if key.endswith(("_file", "_path", "_dir")):
            return isinstance(value, str) and value not in model.files
        return key in _TOKENIZER_CREDENTIALS and isinstance(value, str | dict)

    def forget(settings: Json) -> None:
        """Deletes the credentials and local paths from a parsed tokenizer config, in place."""
        for key in [key for key, value in settings.items() if is_private(key, value)]:
            del settings[key]

    return model.patched(TOKENIZER_CONFIG, forget)


def scrub(settings: Any) -> None:
    """Deletes the credentials in parsed JSON, and shortens paths: `/home/me/base` becomes `base`.

    The JSON is edited in place, at every depth. Labels and stop strings are left alone, whatever
    they look like.
    """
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


def _drop_possible_secrets(settings: Any) -> None:
    """Deletes, in place and at every depth, each text setting whose key or value hints at a secret.

    Suspect values are URLs, paths within a command line, Hub tokens, and options such as `--token`.
    """
    if isinstance(settings, dict):
        for key, value in list(settings.items()):
            texts = [each for each in as_list(value) if isinstance(each, str)]
            if texts and (_SUSPECT_KEY.fullmatch(key) or any(map(_SUSPECT_TEXT.search, texts))):
                del settings[key]
    if isinstance(settings, dict | list):
        for value in settings.values() if isinstance(settings, dict) else settings:
            _drop_possible_secrets(value)
