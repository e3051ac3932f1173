"""The `weightship` command line: a module for each command, and options.py for what they share.

Start at `main`, which turns errors into messages and exit statuses, and then at run.py. A command
parses its flags, calls another package and prints the result. It imports that package only when it
runs, so that `--help` is quick.
"""

import gc
import importlib
import logging
import signal
import sys

import click

from weightship import __version__
from weightship.errors import Error
from weightship.interrupts import has_late_signal, interruptible, is_past_commit_point

_INTERRUPTED = 130

# Each is the `command` of the module of that name in this package.
_COMMANDS = (
    "init",
    "run",
    "list",
    "show",
    "verify",
    "promote",
    "rollback",
    "push",
    "serve",
    "deploy",
    "trigger",
    "inspect",
    "diff",
    "stats",
    "convert",
    "derive-ctc",
    "setup",
)


class _LazyGroup(click.Group):
    """A click group that imports a command's module only when the command is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Returns the commands' names, in the order in which `--help` shows them."""
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Imports and returns the command of that name, or None if there is no such command."""
        if cmd_name not in _COMMANDS:
            return None
        return importlib.import_module(f"{__name__}.{cmd_name.replace('-', '_')}").command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def commands() -> None:
    """Turn a training checkpoint into a verified serving release.

    Exit status: 0 done, 1 a check failed or a difference was found, 2 bad input,
    3 the release is worse than the live one, and is held, 4 the evidence cannot tell.
    """


def _run_command() -> int | None:
    """Runs the command in `sys.argv`, and returns its exit status, or None for success.

    Ctrl-C and SIGTERM stop the command, unless a release is already going live. Such a late signal
    lets the command finish, and a message says so. After a command that put a release live, the
    process ignores both signals.
    """
    with (
        interruptible(signal.SIGINT, drop_late=True),
        interruptible(signal.SIGTERM, drop_late=True),
    ):
        status = commands.main(prog_name="weightship", standalone_mode=False)
        if has_late_signal():
            click.echo("The interrupt came too late to stop this.", err=True)
        has_gone_live = is_past_commit_point()
    if has_gone_live:  # Unloading torch takes a while, and the exit status must stay true.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return status


def _set_up_process() -> None:
    """Prepares this process for a command: rarer garbage collection, and logging to stderr.

    It also makes SIGTERM raise KeyboardInterrupt, so that it cleans up as Ctrl-C does.
    """
    # torch and transformers make a million objects as they load. At Python's usual pace,
    # scanning those for cycles again and again takes a fifth of the start-up.
    gc.set_threshold(200_000)
    progress = logging.getLogger("weightship")
    progress.setLevel(logging.INFO)
    progress.addHandler(logging.StreamHandler())
    progress.propagate = False
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as on Ctrl-C.


def main() -> None:
    """Runs the `weightship` command and exits. An expected error is printed with no traceback."""
    try:
        _set_up_process()
        sys.exit(_run_command())
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        click.echo("Interrupted.", err=True)
        sys.exit(_INTERRUPTED)
    except Error as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(error.exit_status)
    finally:
        gc.freeze()  # Spares the interpreter one more scan as it exits.
