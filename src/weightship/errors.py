"""The failures that weightship expects, and helpers for wording their messages.

Each message says what is wrong, where, and how to mend it. The client's wheel includes this module,
so it imports only the standard library.
"""

import traceback
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import PurePath


class Error(Exception):
    """Any failure that weightship expects, and reports without a traceback.

    Attributes:
        exit_status: The status with which a command exits when this error ends it.
    """

    exit_status = 2


class InputError(Error):
    """A recipe, checkpoint or output location that cannot be used as it is."""


class NotThere(InputError):
    """A path, pattern or Hub id that names nothing."""


class Cancelled(BaseException):
    """Ends work whose result is no longer wanted.

    It is not an `Exception`, so that the handlers which turn a library's errors into messages let
    it pass.
    """


class TransientError(Error):
    """The Hub, a store or the network did not answer; trying again may work."""


class CheckFailed(Error):
    """A check found that a release is not what it should be."""

    exit_status = 1


class CannotTell(CheckFailed):
    """A check had too little evidence either to pass or to fail."""

    exit_status = 4


class Held(Error):
    """A release is worse than the one at its output, or unproven, and has nowhere else to go."""

    exit_status = 3


def listed(items: Iterable[object], limit: int = 12) -> str:
    """Puts each item on its own indented line, for the end of an error message.

    The result starts with a line break. Items beyond `limit` become a line such as "... and 3
    more".
    """
    lines = [f"\n  {item}" for item in items]
    if len(lines) > limit:
        lines[limit:] = [f"\n  ... and {len(lines) - limit} more"]
    return "".join(lines)


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's exception, to quote in a message of weightship's.

    The line is cut at 300 characters. A line that ends in a colon only announces the cause, so it
    gets the next one too. For an exception with no text, such as a bare `assert`'s, the result
    quotes the code that raised it.
    """
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if lines:
        return " ".join(lines[: 2 if lines[0].endswith(":") else 1])[:300]
    if not (frames := traceback.extract_tb(error.__traceback__)):
        return type(error).__name__
    place = f"{PurePath(frames[-1].filename).name}, in {frames[-1].name}"
    what = (
        "a condition does not hold" if isinstance(error, AssertionError) else type(error).__name__
    )
    return f"{what} at `{frames[-1].line}` ({place})"[:300]


def require_extra(extra: str, module: str, wanted_by: str) -> None:
    """Raises InputError, saying how to install an optional dependency, if that is missing.

    Args:
        extra: The name of the extra in pyproject.toml.
        module: A module that the extra installs. It is looked for, but not imported.
        wanted_by: What needs the extra, as the subject of the message's first sentence.
    """
    if find_spec(module) is None:
        raise InputError(
            f"{wanted_by} needs weightship's `{extra}` extra, which is not installed.\n"
            f'In a clone, run: pip install ".[{extra}]"\n'
            f'From a wheel or a git URL, run: pip install "weightship[{extra}] @ URL"'
        )
