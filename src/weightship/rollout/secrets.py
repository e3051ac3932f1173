"""Keeps the secrets that a recipe's `rollout` may hold out of messages and records.

Nothing tells a token that is written into a command from any other word, so every longer word of
the command, and of the server's address beyond its host, counts as one.
"""

import os
import re
from urllib.parse import urlsplit

from weightship.recipe.commands import PLACEHOLDER
from weightship.recipe.publishing import Publishing
from weightship.recipe.variables import Variables, hide_values, make_quotable, variables_in
from weightship.redaction import redacted

_SECRET_NAME = re.compile(r"TOKEN|KEY|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_LONGER_WORD = re.compile(r"""[^\s'"=:,;@/\\(){}\[\]]{6,}""")
_MIN_SECRET_LENGTH = 6  # Such variables also hold switches, as in TOKENIZERS_PARALLELISM=false.


def quotable_output(text: str, recipe: Publishing) -> str:
    """Returns what `rollout.command` printed, without secrets, so that an error may quote it."""
    assert recipe.rollout
    # A word such as {release}/gguf/Modelfile is a path, and an error about it should be readable.
    arguments = [word for word in recipe.rollout.command[1:] if not PLACEHOLDER.match(word)]
    return _without_words_of(
        " ".join([*arguments, _private_part_of_address(recipe)]),
        make_quotable(text, _secret_variables(recipe)),
    )


def quotable_finding(text: str, recipe: Publishing) -> str:
    """Returns a message of the server's check without secrets. It may quote the server."""
    shown = redacted(hide_values(text, _secret_variables(recipe)))
    return _without_words_of(_private_part_of_address(recipe), shown)


def _secret_variables(recipe: Publishing) -> Variables:
    """Returns the variables that `rollout` names, and others that are named like secrets."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if _SECRET_NAME.search(name) and len(value) >= _MIN_SECRET_LENGTH
    }
    return {**inherited, **variables_in(recipe.written.get("rollout"))}


def _private_part_of_address(recipe: Publishing) -> str:
    """Returns the login and the path in `rollout.server`."""
    assert recipe.rollout
    address = urlsplit(recipe.rollout.server or "")
    return f"{address.netloc.rpartition('@')[0]} {address.path}"


def _without_words_of(settings: str, text: str) -> str:
    """Replaces by `***`, in `text`, each longer word of `settings` that is no option's name."""
    words = {word for word in _LONGER_WORD.findall(settings) if not word.startswith("--")}
    for word in sorted(words, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", "***", text)
    return text
