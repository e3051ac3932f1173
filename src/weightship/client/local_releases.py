"""Releases checkpoints on this machine, with no server.

Each is made by the `weightship` command in a process of its own, which leaves the trainer's
libraries, memory and random state alone, and may belong to another environment.
"""

import contextlib
import json
import logging
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from ..errors import Held, InputError
from ..redaction import redacted

_INTERRUPTED = (128 + signal.SIGINT, -signal.SIGINT, -signal.SIGTERM)
_LINES_SHOWN = 20
_POLL_SECONDS = 0.1
_SECONDS_TO_STOP = 3

_log = logging.getLogger(__name__)


def is_recipe_path(recipe: str | os.PathLike[str]) -> bool:
    """Tells whether `recipe` is a file's path, and not the name of a recipe on a server.

    A name is a string that has no slash and does not end in .yaml or .yml.
    """
    return not isinstance(recipe, str) or "/" in recipe or recipe.endswith((".yaml", ".yml"))


class LocalReleases:
    """A queue of releases by one recipe. They are made one at a time, while training goes on.

    Attributes:
        recipe: The absolute path of the recipe's file.
        paths: The locations of the releases that were made, or found up to date.
    """

    def __init__(self, recipe: str | os.PathLike[str]) -> None:
        """Makes an empty queue of checkpoints to release with the recipe at the path `recipe`.

        Raises InputError if that file is missing, or if weightship is not installed.
        """
        self.recipe = Path(recipe).expanduser().absolute()
        if not self.recipe.is_file():
            raise InputError(f"The recipe {self.recipe} does not exist.")
        self.paths: list[str] = []
        self._program = _program()
        self._queue: ThreadPoolExecutor | None = None
        self._is_given_up = False

    def add(self, checkpoint: Path) -> None:
        """Queues a checkpoint for release in a background thread, and returns at once."""
        self._queue = self._queue or ThreadPoolExecutor(1, "weightship")
        self._queue.submit(self._release, checkpoint, self._queue)

    def wait(self, give_up: Callable[[], bool]) -> None:
        """Waits until the release of each queued checkpoint has finished or failed.

        If `give_up()` becomes true meanwhile, the running release is stopped and the others are
        skipped.
        """
        queue, self._queue = self._queue, None
        if not queue:
            return
        closing = threading.Thread(target=queue.shutdown)
        closing.start()
        while closing.is_alive():
            if give_up():
                self._is_given_up = True
            closing.join(_POLL_SECONDS)
        self._is_given_up = False

    def command(self, checkpoint: Path) -> list[str]:
        """Returns the `weightship run` command line that releases `checkpoint` with this recipe."""
        # Escaped, since a recipe would read `${NAME}` in the path as a variable.
        assignment = f"checkpoint={str(checkpoint).replace('${', '$${')}"
        return [*self._program, "run", str(self.recipe), "--set", assignment, "--direct"]

    def _release(self, checkpoint: Path, queue: ThreadPoolExecutor) -> None:
        """Releases `checkpoint` in a subprocess, and adds the release's path to `self.paths`.

        The path is printed too. A failure is logged, and never raised. If the subprocess is
        interrupted, as by Ctrl-C, the releases that wait in `queue` are cancelled too.
        """
        command = self.command(checkpoint)
        try:
            result = self._run_command([*command, "--json"])
            if result.returncode in _INTERRUPTED:  # Ctrl-C also cancels the queued releases.
                queue.shutdown(wait=False, cancel_futures=True)
            is_held = result.returncode == Held.exit_status and result.stdout
            if result.returncode and not is_held:
                raise InputError(_failure_message(result))
            path = json.loads(result.stdout)["path"]
        except Exception as error:  # Nobody else would see it, in this thread.
            _log.warning(
                "%s was not released. %s\nTo release it later:\n  %s",
                checkpoint,
                redacted(str(error)),
                shlex.join(command),
            )
        else:
            self.paths.append(path)
            held = ", but held it back as worse than the live one" if is_held else ""
            print(f"Released {checkpoint}{held}: {path}", flush=True)

    def _run_command(self, command: list[str]) -> subprocess.CompletedProcess[str]:
        """Runs `command` in a subprocess, and returns its exit status and output.

        If the trainer gives up waiting for releases, as it does after a SIGTERM, this stops the
        process and raises InputError.
        """
        if not self._is_given_up:
            with subprocess.Popen(
                command,
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
            ) as process:
                while not self._is_given_up:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        output = process.communicate(timeout=_POLL_SECONDS)
                        return subprocess.CompletedProcess(command, process.returncode, *output)
                process.terminate()
                try:
                    process.communicate(timeout=_SECONDS_TO_STOP)
                except subprocess.TimeoutExpired:
                    process.kill()  # A release is whole or absent, wherever its run is killed.
        raise InputError("The job has received SIGTERM.")

    def _environment(self) -> dict[str, str]:
        """Returns the variables for the weightship subprocess: this process's, with no GPU visible.

        If weightship is installed in another Python environment, PYTHONPATH and PYTHONHOME are
        removed too.
        """
        is_elsewhere = self._program[0] != sys.executable
        unset = ("PYTHONPATH", "PYTHONHOME") if is_elsewhere else ()
        environment = {name: value for name, value in os.environ.items() if name not in unset}
        return environment | {"CUDA_VISIBLE_DEVICES": ""}  # GPU memory is the trainer's.


def _program() -> list[str]:
    """Returns the command line that starts weightship: in this Python, or else from the PATH.

    Raises InputError if weightship is in neither.
    """
    spec = find_spec("weightship")
    if spec and spec.origin:  # With no origin, it is only a folder of that name.
        # -P: the trainer's own `datasets.py` or `tokenizers/` must not stand in for a library.
        return [sys.executable, "-P", "-m", "weightship"]
    if command := shutil.which("weightship"):
        return [command]
    raise InputError(
        "Releasing by a recipe's path needs weightship, which is neither installed for this Python "
        "nor a command on the PATH.\nInstall it in an environment of its own, as with `pipx "
        "install`; or give the name of a recipe that `weightship serve` offers."
    )


def _failure_message(result: subprocess.CompletedProcess[str]) -> str:
    """Returns the error message of a failed `weightship` command, from its standard error.

    If no line starts with "Error: ", it gives the exit status and the last 20 lines instead.
    """
    _, found, message = f"\n{result.stderr}".partition("\nError: ")
    if found:
        return message.strip()
    lines = result.stderr.splitlines()[-_LINES_SHOWN:]
    return "\n".join([f"weightship ended with status {result.returncode}.", *lines])
