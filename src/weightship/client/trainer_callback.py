"""`ReleaseCallback`, which has a transformers Trainer's checkpoints released as they are saved."""

import contextlib
import logging
import os
import shlex
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, Literal

from transformers import TrainerCallback

from ..errors import InputError
from ..redaction import redacted
from .access import split_login
from .local_releases import LocalReleases, is_recipe_path
from .trigger import Run, trigger
from .witness.callback import WitnessCallback, checkpoint_folder

_TIMEOUT_SECONDS = 5  # Training stands still meanwhile.

_log = logging.getLogger(__name__)


class ReleaseCallback(TrainerCallback):
    """A Trainer callback that has checkpoints released by a recipe. It never stops training.

    It releases nothing after a SIGTERM, and none of the trials of `hyperparameter_search`.

    Args:
        name: The recipe's name, as `weightship serve` or `weightship deploy` registered it. Or its
            path, to release on this machine with no server.
        when: "save", the default, sends every checkpoint. "final" sends the last one, which it has
            the Trainer save; under `load_best_model_at_end`, the best one.
        api_url: The server's API. Default: PREFECT_API_URL, else that of a running
            `weightship serve`.
        witness: Whether to record a witness in each checkpoint, before it is sent. Pass a
            `WitnessCallback` to choose its tokenizer or prompts.

    Attributes:
        runs: The runs that were created on the server, on rank 0.
        releases: The paths of the releases that were made with no server, on rank 0.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        when: Literal["save", "final"] = "save",
        api_url: str | None = None,
        witness: bool | WitnessCallback = True,
    ) -> None:
        if when not in ("save", "final"):
            raise InputError(f'when is {when!r}; use "save" or "final".')
        if is_recipe_path(name) and api_url:
            raise InputError(f"{name} is a recipe's path, which uses no server.\nRemove api_url.")
        self._local = LocalReleases(name) if is_recipe_path(name) else None
        self.name = os.fspath(name)
        self.when = when
        self.api_url = api_url
        self.witness = WitnessCallback() if witness is True else witness
        self.runs: list[Run] = []
        self.releases = self._local.paths if self._local else []
        self._saved_step: int | None = None
        self._sigterm = SigtermWatch()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Hooks into the job's SIGTERM handler at each step, since the job may set one at any time.

        No checkpoint is released after that signal.
        """
        self._sigterm.start()

    on_init_end = on_step_begin

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Wraps the job's SIGTERM handler, if it has one, to tell preemption from early stopping.

        It also warns if this training is a hyperparameter search trial, which is not released.
        """
        self._saved_step = None
        self._sigterm.start()
        if state.is_hyper_param_search and state.is_world_process_zero:
            _log.warning("The trials of a search are not released. Train with the best settings.")

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """Records a witness in the new checkpoint and, with `when="save"`, sends it for release.

        The witness can be turned off. In a hyperparameter search, this does nothing.
        """
        if state.is_hyper_param_search:
            return
        self._saved_step = state.global_step
        if self.witness:  # At every save, since any may turn out to be the best.
            self.witness.on_save(args, state, control, **given)
        if self.when == "save" and state.is_world_process_zero:
            self._send(checkpoint_folder(args, state))

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Asks the Trainer to save a checkpoint as training ends, if `when="final"` needs one.

        It needs none if the last step is already saved, or if the best checkpoint is to be
        released.
        """
        # The user's own save_model() comes after the last hook, so a checkpoint is asked for.
        # Every rank asks, because sharded models are saved by all of them.
        is_over = control.should_training_stop or state.global_step >= state.max_steps
        is_wanted = self._wants_final(state) and not _best_checkpoint(args, state)
        if is_over and is_wanted and self._saved_step != state.global_step:
            control.should_save = True

    # Early stopping may end training here, after the epoch's own end.
    on_evaluate = on_epoch_end

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Sends the final checkpoint for release if `when="final"`, and waits for local releases.

        If SIGTERM cut the training short, it warns that there is no final model. It also stops
        watching for that signal.
        """
        try:
            if self._wants_final(state) and state.is_world_process_zero:
                self._send_final(args, state)
            elif self.when == "final" and self._is_cut_short(state) and state.is_world_process_zero:
                _log.warning(
                    "SIGTERM stopped training at step %d of %d, so there is no final model. "
                    "Resume the training, or release its newest checkpoint with:\n  %s",
                    state.global_step,
                    state.max_steps,
                    self._command_to_send(Path(args.output_dir, "checkpoint-*").absolute()),
                )
            if self._local:
                self._local.wait(give_up=lambda: self._sigterm.was_received)
        finally:
            self._sigterm.stop()

    def _wants_final(self, state: Any) -> bool:
        """Tells whether a checkpoint is to be released when training ends.

        That takes `when="final"`, and a training that is neither a hyperparameter search trial nor
        cut short by SIGTERM.
        """
        is_result = not (state.is_hyper_param_search or self._is_cut_short(state))
        return self.when == "final" and is_result

    def _is_cut_short(self, state: Any) -> bool:
        """Tells whether a SIGTERM has come and the training is still short of its last step."""
        return self._sigterm.was_received and state.global_step < state.max_steps

    def _send_final(self, args: Any, state: Any) -> None:
        """Sends the last checkpoint for release, or the best one under `load_best_model_at_end`.

        If the Trainer kept neither, it logs the command that releases the model by hand.
        """
        last = checkpoint_folder(args, state)
        if best := _best_checkpoint(args, state):
            self._send(best)
        elif self._saved_step == state.global_step and last.is_dir():
            self._send(last)
        else:
            _log.warning(
                "The Trainer kept no checkpoint of the final model. After save_model(), run:\n  %s",
                self._command_to_send(last.parent),
            )

    def _send(self, checkpoint: Path) -> None:
        """Starts the release of `checkpoint`, on this machine or on the Prefect server.

        A failure only logs a warning. After a SIGTERM, it warns and starts nothing.
        """
        if self._sigterm.was_received:  # The time that is left is for the job's own checkpoint.
            self._warn_unsent(checkpoint, "The job has received SIGTERM.")
            return
        if self._local:
            self._local.add(checkpoint)
            return
        try:
            run = trigger(self.name, checkpoint, api_url=self.api_url, patience=_TIMEOUT_SECONDS)
        except Exception as error:  # No fault of ours is worth a training run.
            self._warn_unsent(checkpoint, redacted(str(error)))
        else:
            self.runs.append(run)
            print(f"Sent {checkpoint} for release: {run.url}", flush=True)

    def _warn_unsent(self, checkpoint: Path, why: str) -> None:
        """Logs why a checkpoint was not sent for release, with the command that sends it later."""
        _log.warning(
            "%s was not sent for release. %s\nTo send it later:\n  %s",
            checkpoint,
            why,
            self._command_to_send(checkpoint),
        )

    def _command_to_send(self, checkpoint: Path) -> str:
        """Returns the shell command that releases a checkpoint later. It holds no password."""
        if self._local:
            return shlex.join(self._local.command(checkpoint))
        words = ["weightship", "trigger", self.name, "--checkpoint", str(checkpoint)]
        command = shlex.join(words)
        with contextlib.suppress(InputError):  # With no usable address, the environment's counts.
            address, login = split_login(self.api_url or "")
            command = f"PREFECT_API_URL={shlex.quote(address)} {command}"
            if login:
                return f"# First set PREFECT_API_AUTH_STRING to the user:password.\n  {command}"
        return command


class SigtermWatch:
    """Notes a SIGTERM, and passes the signal on to the handler that the job has set.

    Slurm, Kubernetes and spot machines send SIGTERM shortly before they kill a job. A job that
    handles it, as the Trainer does under `enable_jit_checkpoint`, ends its training loop in the
    same way as early stopping. Only the signal tells the two apart. A job with no handler dies at
    once, so the watch leaves that job alone.
    """

    def __init__(self) -> None:
        self.was_received = False
        self._our_handler: Callable[[int, FrameType | None], None] | None = None
        self._job_handler: Any = None

    def start(self) -> None:
        """Wraps the process's SIGTERM handler, so that the signal also sets `was_received`.

        It does nothing if no handler is set, or outside the main thread. Call it again whenever the
        handler may have been replaced.
        """
        job_handler = signal.getsignal(signal.SIGTERM)
        if not callable(job_handler) or job_handler is self._our_handler or not _is_main_thread():
            return

        def our_handler(number: int, frame: FrameType | None) -> None:
            """Sets `was_received`, and then calls the SIGTERM handler that the job had set."""
            self.was_received = True
            job_handler(number, frame)

        self._our_handler, self._job_handler = our_handler, job_handler
        signal.signal(signal.SIGTERM, our_handler)

    def stop(self) -> None:
        """Puts back the SIGTERM handler that `start` wrapped, and resets `was_received`.

        The handler is left alone if other code has replaced it since, or outside the main thread.
        """
        if (
            self._our_handler
            and signal.getsignal(signal.SIGTERM) is self._our_handler
            and _is_main_thread()
        ):
            signal.signal(signal.SIGTERM, self._job_handler)
        self.was_received, self._our_handler, self._job_handler = False, None, None


def _best_checkpoint(args: Any, state: Any) -> Path | None:
    """Returns the checkpoint that `load_best_model_at_end` will load, or None if there is none."""
    best = args.load_best_model_at_end and state.best_model_checkpoint
    return Path(best).absolute() if best else None


def _is_main_thread() -> bool:
    """Tells whether this is the main thread, the only one that may set a signal's handler."""
    return threading.current_thread() is threading.main_thread()
