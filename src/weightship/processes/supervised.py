"""Starts child processes that end with this one, even if this one is killed.

A child's standard input is a pipe whose other end only this process holds, so the kernel closes the
pipe however this process ends. A module of weightship watches the pipe itself, by calling
`exit_with_parent`. For any other program, a shell watches it.
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Self

import psutil

from weightship.cancelling import stop_check
from weightship.redaction import redacted

# The watcher is an orphan from the start, so that a program which waits for its children can end.
# A line of input sends it home.
_WATCHER = 'exec 3<&0; ( (read -r _ <&3 || kill -s KILL 0) & ); exec "$@" </dev/null 3<&-'
_POLL_SECONDS = 0.05
_TAIL_CHARACTERS = 2000
# More is read than is shown, so that a secret which reaches into the tail is still recognised.
_TAIL_BYTES_READ = 8 * _TAIL_CHARACTERS


@dataclass(frozen=True)
class Child:
    """A child process and its log. Leaving its `with` block stops the child and its descendants.

    Attributes:
        log: A temporary file that takes its standard error and, by default, its standard output.
        grace_seconds: How long the child may take to end by itself, before it is killed.
    """

    process: subprocess.Popen[bytes]
    log: IO[bytes]
    grace_seconds: float = 0
    _is_let_go: threading.Event = field(default_factory=threading.Event, repr=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Kills the child and its descendants, after up to `grace_seconds`, and closes its log."""
        with self.log:
            if self._is_let_go.is_set():
                return
            if self.grace_seconds:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.process.communicate(timeout=self.grace_seconds)  # This closes its input.
            self._kill()

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def wait(self, timeout: float | None = None) -> int | None:
        """Returns the child's exit status, or None if it still runs after `timeout` seconds."""
        try:
            return self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            return None

    def wait_until(self, is_ready: Callable[[], bool], timeout: float) -> bool:
        """Polls `is_ready` until it is true. Returns False if the child ends or time runs out."""
        deadline, stop_if_cancelled = time.monotonic() + timeout, stop_check()
        while self.is_running and time.monotonic() < deadline:
            if is_ready():
                return True
            stop_if_cancelled()
            time.sleep(_POLL_SECONDS)
        return False

    def let_descendants_live(self) -> None:
        """Lets what an ended program left in the background outlive the block, and this process."""
        with contextlib.suppress(BrokenPipeError):  # The program has ended its own group.
            assert self.process.stdin
            with self.process.stdin as watcher:
                watcher.write(b"\n")
        self._is_let_go.set()

    def output(self) -> str:
        """Returns all that the child has logged, with the passwords and keys of URLs hidden."""
        return redacted(self._read_log(0))

    def tail(self, lines: int, redact: Callable[[str], str] = redacted) -> list[str]:
        """Returns up to `lines` lines from the end of the child's log, to quote in an error.

        They hold at most 2,000 characters. `redact` hides secrets, by default the credentials in
        URLs.
        """
        start = max(self._log_size - _TAIL_BYTES_READ, 0)
        text = redact(self._read_log(start))
        if start:  # The first word was cut, and may be too little of a secret to be known as one.
            text = re.sub(r"^\S*", "", text)
        return text.strip()[-_TAIL_CHARACTERS:].splitlines()[-lines:]

    @property
    def _log_size(self) -> int:
        """The size of the child's log so far, in bytes."""
        return os.fstat(self.log.fileno()).st_size

    def _read_log(self, start: int) -> str:
        """Returns the child's log from byte `start` to its end, with any secrets still in it."""
        # Without a seek, which would also move the position at which the child writes.
        return os.pread(self.log.fileno(), self._log_size - start, start).decode(errors="replace")

    def _kill(self) -> None:
        """Kills the child, any process group that it leads, and its descendants, then reaps it.

        Descendants are killed one by one, because torchrun's workers leave the process group and
        would otherwise keep a GPU after the run.
        """
        descendants = []
        if self.is_running:
            with contextlib.suppress(psutil.Error):
                descendants = psutil.Process(self.process.pid).children(recursive=True)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        for descendant in descendants:
            with contextlib.suppress(psutil.Error):
                descendant.kill()
        with contextlib.suppress(BrokenPipeError):  # From input that the child never read.
            assert self.process.stdin
            self.process.stdin.close()
        self.process.wait()


def is_program(name: str, folder: str) -> bool:
    """Tells whether `name` is a program: on PATH or, with a slash, by its path from `folder`."""
    return shutil.which(Path(folder, name) if "/" in name else name) is not None


def start_program(
    command: Sequence[str | Path],
    *,
    env: Mapping[str, str] | None = None,
    cwd: str | Path | None = None,
    stdout: IO[bytes] | int | None = None,
) -> Child:
    """Starts any program, with no input, in a process group that is killed when this process ends.

    No shell interprets the command's words. A program that is not found ends with status 127.
    """
    watched = ["/bin/sh", "-c", _WATCHER, "sh", *command]
    return _start(watched, stdout=stdout, env=env, cwd=cwd, start_new_session=True)


def start_module(
    module: str,
    *arguments: str,
    env: Mapping[str, str],
    pass_fds: Sequence[int] = (),
    grace_seconds: float = 0,
) -> Child:
    """Starts `python -m module` as a child process. The module must call `exit_with_parent`.

    Args:
        grace_seconds: How long the child may take to shut down before it is killed. At 0, Ctrl-C
            and Ctrl-Z reach the child as they reach this process. Above 0 they do not, since this
            process may need the child while it cleans up.
    """
    # -P: the working folder may be a model's, and its Python files must not be imported.
    command = [sys.executable, "-P", "-m", module, *arguments]
    is_detached = grace_seconds > 0
    return _start(command, grace_seconds, env=env, pass_fds=pass_fds, start_new_session=is_detached)


def exit_with_parent(grace_seconds: float = 0) -> threading.Event:
    """Makes this process exit once its standard input closes, as it does when the parent ends.

    Call it in a child that `start_module` started. A background thread does the watching.

    Returns:
        An event that is set when the input closes. The exit is forced `grace_seconds` later.
    """
    should_stop = threading.Event()

    def watch() -> None:
        """Waits until standard input closes, sets `should_stop`, and exits after the grace time."""
        os.read(sys.stdin.fileno(), 1)
        should_stop.set()
        if grace_seconds:
            time.sleep(grace_seconds)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    return should_stop


def _start(
    command: Sequence[str | Path],
    grace_seconds: float = 0,
    *,
    stdout: IO[bytes] | int | None = None,
    **options: Any,
) -> Child:
    """Starts a command with a pipe as its standard input, and a temporary file as its log.

    `options` are passed on to `subprocess.Popen`.
    """
    with contextlib.ExitStack() as on_failure:
        log = on_failure.enter_context(tempfile.TemporaryFile())
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=stdout or log, stderr=log, **options
        )
        on_failure.pop_all()
    return Child(process, log, grace_seconds)
