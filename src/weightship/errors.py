"""Expected failures. Each message says what is wrong, where, and how to mend it."""

from collections.abc import Iterable
from importlib.util import find_spec


class Error(Exception):
    """Any failure that weightship expects, and reports without a traceback."""

    exit_status = 2


class InputError(Error):
    """A recipe, checkpoint or output location that cannot be used as it is."""


class NotThere(InputError):
    """A path, pattern or Hub id that names nothing."""


class Cancelled(BaseException):
    """Ends work whose result is no longer wanted. No `Exception`, so that nothing explains it."""


class TransientError(Error):
    """The Hub, a store or the network did not answer; trying again may work."""


class CheckFailed(Error):
    """A release is not what it should be."""

    exit_status = 1


class CannotTell(CheckFailed):
    """The evidence neither passes nor fails a check."""

    exit_status = 4


class Held(Error):
    """A release that is worse than the one at its output, or unproven, and has nowhere to go."""

    exit_status = 3


def listed(items: Iterable[object], limit: int = 12) -> str:
    """Lays out offending names one to a line, for the end of a message."""
    lines = [f"\n  {item}" for item in items]
    if len(lines) > limit:
        lines[limit:] = [f"\n  ... and {len(lines) - limit} more"]
    return "".join(lines)


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, to quote in our own message."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def require_extra(extra: str, module: str, wanted_by: str) -> None:
    if find_spec(module) is None:
        raise InputError(
            f"{wanted_by} needs weightship's `{extra}` extra, which is not installed.\n"
            f'In a clone, run: pip install ".[{extra}]"\n'
            f'From a wheel or a git URL, run: pip install "weightship[{extra}] @ URL"'
        )
