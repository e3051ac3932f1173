"""Fills in the placeholders of `rollout.command`, and runs it. No shell reads its words."""

import logging
import os
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath

from weightship.errors import InputError
from weightship.processes.supervised import is_program, start_program
from weightship.recipe.commands import PLACEHOLDER
from weightship.recipe.publishing import Publishing, Rollout
from weightship.release.promotion.reverting import LiveMove
from weightship.rollout.secrets import quotable_output
from weightship.rollout.watching import POLL_SECONDS, stop_if_signalled

_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh")
_OUTPUT_LINES = 8
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")

_log = logging.getLogger(__name__)


def placeholder_values(recipe: Publishing, live: LiveMove) -> dict[str, str]:
    """Returns what each placeholder of the recipe's `rollout` stands for, for the move `live`."""
    origin = live.manifest.origin
    return {
        "release": live.location,
        "id": live.manifest.id,
        "name": recipe.name,
        "latest": live.link,
        "checkpoint": origin.name,
        "step": "" if origin.step is None else str(origin.step),
    }


def filled(text: str, values: Mapping[str, str]) -> str:
    """Returns `text` with `values` in place of its placeholders. No value is searched for more."""
    return PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)


def check_command(settings: Rollout, folder: str, values: Mapping[str, str]) -> None:
    """Raises InputError if the program is missing, or if a shell would run one of `values`.

    Args:
        folder: The recipe's folder, where a relative path starts.
        values: What the placeholders stand for, as far as that is known.
    """
    if not is_program(settings.command[0], folder):
        raise InputError(
            f"rollout.command starts with {settings.command[0]}, which is no program here.\n"
            "Install it, or give its path from the recipe's folder."
        )
    for name in PLACEHOLDER.findall(" ".join(_shell_code_in(settings.command))):
        if (value := values.get(name)) and shlex.quote(value) != value:
            raise InputError(
                f"rollout.command gives {{{name}}} to a shell as code, and it has a space or "
                f'another special character.\nIn a script, write "$WEIGHTSHIP_{name.upper()}".'
            )


def run_command(recipe: Publishing, live: LiveMove) -> tuple[int | None, list[str]]:
    """Runs the recipe's `rollout.command` for the move `live`.

    Returns its exit status, or None if it ran out of time, and its last lines without secrets.
    What it started is stopped with it, unless it succeeds: that may be the server.
    """
    assert recipe.rollout
    settings, values = recipe.rollout, placeholder_values(recipe, live)
    check_command(settings, recipe.folder, values)
    words = [filled(word, values) for word in settings.command]
    env = os.environ | {f"WEIGHTSHIP_{name.upper()}": value for name, value in values.items()}
    # A worker need not have the folder from which its recipe was deployed.
    folder = recipe.folder if Path(recipe.folder).is_dir() else None
    stop_if_signalled(live)
    _log.info("Running rollout.command for release %s", live.manifest.id)
    try:
        child = start_program(words, env=env, cwd=folder)
    except OSError as error:
        raise InputError(f"Cannot start rollout.command: {error.strerror}.") from None
    with child:
        deadline = time.monotonic() + settings.timeout
        while (status := child.wait(POLL_SECONDS)) is None and time.monotonic() < deadline:
            stop_if_signalled(live)
        if status == 0:
            child.let_descendants_live()
            return 0, []
        return status, child.tail(
            _OUTPUT_LINES, lambda text: quotable_output(_TERMINAL_CODES.sub("", text), recipe)
        )


def _shell_code_in(words: Sequence[str]) -> list[str]:
    """Returns the words that a shell reads as code: the script of `sh -c`, and all after ssh."""
    programs = [PurePath(word).name for word in words]
    if "ssh" in programs:
        return list(words[programs.index("ssh") :])
    return [
        words[at]
        for at in range(2, len(words))
        if re.fullmatch(r"-[a-z]*c[a-z]*", words[at - 1]) and set(programs[:at]) & set(_SHELLS)
    ]
