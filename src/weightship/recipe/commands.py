"""Reads the commands that a recipe names. No shell runs them, so each is a list of words."""

import re
import shlex
from typing import Annotated

from pydantic import BeforeValidator, Field

ROLLOUT_PLACEHOLDERS = ("release", "id", "name", "latest", "checkpoint", "step")
# Not a shell's ${name}, curl's %{name} or a Go template's {{name}}.
PLACEHOLDER = re.compile(r"(?<![$%{])\{([A-Za-z_]+)\}")

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"&&|\|\||\$\(|[|&;<>`\n]")


def only_a_file_names(section: str) -> str:
    """Returns the refusal of a `command` under the recipe's `section` that no file has named."""
    return (
        f"Only a recipe's own file can set {section}.command: no --set, mapping or parameter of a "
        "run.\nWrite it in the file, and run or deploy that."
    )


def words_of_one_command(text: str) -> list[str]:
    """Splits a command into words as a shell would, and raises ValueError if it needs a shell.

    A program would take `&&` or `>` as an argument, and might succeed having done half the work.
    """
    text = text.replace("\\\n", " ").strip()
    words = shlex.split(text)
    if found := _SHELL_SYNTAX.search(_QUOTED.sub("", text)):
        what = "a line break" if found[0] == "\n" else f"an unquoted {found[0]}"
        raise ValueError(f"has {what}, but no shell runs it; write [sh, -c, '...'], or a script")
    return words


def _split_command(value: object) -> object:
    """Splits a command that is written as one string into words, as a shell would."""
    return shlex.split(value) if isinstance(value, str) else value


Command = Annotated[
    tuple[Annotated[str, Field(pattern=r"^[^\x00]*$")], ...],
    BeforeValidator(_split_command, json_schema_input_type=str | list[str | float]),
]
