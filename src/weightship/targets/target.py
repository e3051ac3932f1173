"""Defines `Target`, a further output such as GGUF files, and what one is given and returns.

A run calls `describe` before it writes anything, `write` once the Hugging Face model is saved, and
then `check`.

Several targets may write and check at once, each on a thread. So a target does its heavy work in
a process of its own (`run_isolated`), and holds the torch lock (`torch_lock`) wherever it uses
torch or transformers in this process. The functions here take that lock themselves.
"""

import functools
import logging
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from weightship.changes import Change
from weightship.checks.server.probes import probes_for
from weightship.checks.server.recording import recorded_answers, recorded_predictions
from weightship.checks.task_answers import ask
from weightship.errors import InputError
from weightship.inference.clients import runnable_release
from weightship.inference.decoding import decoder_logits
from weightship.inference.predictions import Predictions
from weightship.model.libraries import torch_lock
from weightship.model.model import Model
from weightship.model.plan import Adapted, Plan
from weightship.model_tasks.registry import task_of
from weightship.model_tasks.task import AnyTask
from weightship.model_tasks.text_generation import is_chat_task
from weightship.release.evidence import SAVED, Evidence, Probes, Recorded
from weightship.release.manifest import Check, FileRecord, InputRecord
from weightship.release.staged import SharedByExports
from weightship.resources import usable_cores
from weightship.storage.files import File
from weightship.tensors.lazy import Tensor

if TYPE_CHECKING:
    import numpy as np

    from weightship.release.verify import ReadBack

Command = list[str]

# An export's share of the cores, which is set on its thread if it runs beside others.
threads_per_export: ContextVar[int] = ContextVar("threads_per_export")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedModel:
    """The Hugging Face model in the staging folder, from which a target makes its files.

    Attributes:
        folder: Where its files are, for a converter that reads a folder.
        tensors: Its saved tensors, read lazily, for a target that streams them.
        planned: The same model as it was planned, which gives its config and tokenizer.
        name: The release's name.
        task: What the model is for, or None if it has no known task.
        run_reference: Runs a text generator on the probe, ahead of the check that needs its logits.
            Call it while a worker leaves cores idle.
    """

    folder: Path
    tensors: Mapping[str, Tensor]
    planned: Model
    name: str
    task: AnyTask | None
    run_reference: Callable[[], object] = lambda: None


@dataclass(frozen=True)
class Written:
    """What a target wrote, for the release's manifest.

    Attributes:
        files: Every file that is released, by its path in the target's folder.
        identity: A digest of the target's own inputs, and of its settings that change bytes. It
            becomes part of the release's id.
        inputs: The files that the target read beside the saved model.
        changes: What the target did, in words for the user.
        checks: The checks that can only be made while writing.
        scaffolding: The names of temporary files in the target's folder, which only its check
            needs. They are removed after the check.
        read_backs: The files that were read back from the disk as they were hashed, and that
            verify-hashes need not read again.
        serve_options: The options that a program needs to serve this model, by the program's name.
            They are put at the end of each of the target's serve commands that runs it.
    """

    files: Mapping[str, FileRecord]
    identity: str
    inputs: tuple[InputRecord, ...] = ()
    changes: tuple[Change, ...] = ()
    checks: tuple[Check, ...] = ()
    scaffolding: tuple[str, ...] = ()
    serve_options: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    read_backs: Mapping[str, "ReadBack"] = field(default_factory=dict)


@dataclass(frozen=True)
class Reference:
    """The saved model, run in float32 and streamed from disk, with which an export is compared.

    Attributes:
        plan: Gives only the model's class, and an adapter's base. The rest is read from `folder`.
        folder: The staging folder, which holds the saved model.
        task: What the model is for, or None if it has no known task.
        shared: The held-out data, and the results that all exports of the model use.
        recorded: How this export's files answer `probes`, by label. Its check fills that in, while
            it has the files running.
    """

    plan: Plan
    folder: Path
    task: AnyTask | None
    shared: SharedByExports = field(default_factory=SharedByExports)
    recorded: dict[str, Recorded] = field(default_factory=dict)
    label: ClassVar[str] = SAVED

    @property
    def model(self) -> Model:
        """Reads the saved model back from its files; for an unmerged adapter, returns its base."""
        return self.saved().model

    @torch_lock()
    def saved(self) -> Adapted:
        """Reads the saved model back from `self.folder`, as lazy tensors over its files.

        If the release is an unmerged adapter, the result is the base model with that adapter on
        top.
        """
        from weightship.checks.independent_reader import read_release

        return read_release(self.plan, self.folder)

    @torch_lock()
    def answers(self, task: AnyTask) -> tuple[Sequence[Any], list[Any]]:
        """Returns a task's examples, and the saved model's answers through its users' own call.

        An export's answers to the same examples are compared with these by `check_answers`. Raises
        CannotAnswer if that call fails on the model.
        """
        saved = self.saved()
        examples = task.examples(saved.model)
        with runnable_release(saved, self.folder) as runnable:
            return examples, ask(task, runnable, examples)

    @torch_lock()
    def probe_ids(self) -> tuple[list[int], int]:
        """Returns token ids on which to compare an export's logits, and how many are real text.

        The real text comes first: a sample of the recipe's held-out data, or else a built-in chat.
        Added tokens and seeded random ids follow it.
        """
        from weightship.checks.held_out_sample import sample_ids
        from weightship.inference.chat import probe_ids

        shared = self.shared
        if not shared.probe:
            model = self.model
            tokenizer = tokenizer_of(model)
            sample = sample_ids(shared.held_out, tokenizer)
            shared.probe, shared.text_length = probe_ids(model, tokenizer, sample)
            shared.is_probe_held_out = bool(sample)
        return list(shared.probe), shared.text_length

    @torch_lock()
    def logits(self, sequences: Sequence[Sequence[int]], positions: Sequence[int]) -> "np.ndarray":
        """Runs the saved text decoder on `sequences` of ids, and returns logits at `positions`.

        The array's axes are sequence, position and vocabulary.
        """
        return decoder_logits(self.saved(), sequences, positions)

    @functools.cached_property
    @torch_lock()
    def probes(self) -> Probes | None:
        """What `verify --server` asks of a server, or None if no server takes the model's task."""
        return probes_for(self.plan.release.model, self.task, self._tokenizer)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        """The release's tokenizer, if the model generates text."""
        return tokenizer_of(self.plan.release.model) if is_chat_task(self.task) else None

    def record_predictions(self, label: str, found: Predictions, *, is_blind: bool = False) -> None:
        """Keeps what a text generator's file predicts in the passages of `probes`.

        `is_blind` says that the file has no part for pictures.
        """
        recorded = recorded_predictions(found, self._tokenizer)
        self.recorded[label] = recorded.model_copy(update={"is_blind": is_blind})

    def record_answers(self, label: str, answers: Sequence[Any]) -> None:
        """Keeps an embedder's or a reranker's answers to the texts of `probes`."""
        assert self.probes is not None
        self.recorded[label] = recorded_answers(self.probes, answers)

    def evidence(self) -> Evidence | None:
        """Returns what has been recorded of this export, or None if nothing has."""
        if not (self.recorded and self.probes):
            return None
        return Evidence(probes=self.probes, models=self.recorded)

    def run_ahead(self) -> None:
        """Computes the logits for `probe_ids` now, if the model generates text."""
        if is_chat_task(self.task):
            self.logits_at(self.probe_ids()[0])

    @torch_lock()
    def logits_at(self, ids: Sequence[int]) -> "np.ndarray":
        """Returns the saved text decoder's logits for one sequence, with a row for each id.

        For the start of `probe_ids`, of any length, the model runs only once for all exports. Do
        not change the result.
        """
        shared = self.shared
        if list(ids) != shared.probe[: len(ids)]:
            return self.logits([ids], range(len(ids)))[0]
        if shared.logits is None or len(shared.logits) < len(ids):
            _log.info("Running %s in float32", self.label)
            wanted = ids if shared.has_one_export else shared.probe
            shared.logits = self.logits([wanted], range(len(wanted)))[0]
        return shared.logits[: len(ids)]


class Target(Protocol):
    """An output that is derived from the saved model.

    A subclass gives `name`, `title`, `libraries`, `describe`, `write` and `check`. The other
    methods have defaults.

    A run that is up to date imports every target and calls `inputs` and `required_checks`, so a
    target imports torch and other heavy libraries only in `describe`, `write` and `check`.

    Attributes:
        libraries: The packages whose versions the release records. A new version of one makes the
            release out of date.
        tasks: The names of the model tasks that the export serves, or None for all. A model of any
            other task is refused before anything is written. `describe` decides on a model of no
            known task.
        is_streamed: Whether the export takes little memory at any size, so that it may run beside
            others.
    """

    libraries: ClassVar[tuple[str, ...]]
    is_streamed: ClassVar[bool] = False
    tasks: ClassVar[tuple[str, ...] | None] = None

    @classmethod
    def from_settings(cls, settings: Any) -> Sequence["Target"]:
        """Builds the targets for this format's recipe section, `settings`: by default, one."""
        return [cls(settings)]  # type: ignore[call-arg]

    @classmethod
    def missing_runtimes(cls) -> Collection[str]:
        """Returns the runtimes, such as "Ollama", that the checks use and this machine lacks.

        Each name is spelled as a skipped check records it. By default there are none.
        """
        return ()

    @property
    def name(self) -> str:
        """The name of the export's folder in a release, such as "gguf"."""

    @property
    def title(self) -> str:
        """The name of the export's task run in the Prefect UI, such as "export-GGUF"."""

    def inputs(self) -> Sequence[File]:
        """Opens the files, other than the model's, on which the export depends.

        Raises InputError if a library or a program that the target needs is not installed.
        """
        return ()

    def required_checks(self) -> tuple[str, ...]:
        """Returns the names of the optional checks that this export's settings ask for.

        An example is "mlx KL at most 0.1". An existing release that lacks one of them is not up to
        date.
        """
        return ()

    @abstractmethod
    def describe(self, plan: Plan | None) -> tuple[Change, ...]:
        """Returns sentences on what this export will write, before anything is written.

        Raises InputError if the planned model cannot be exported. `plan` is None if the recipe has
        no checkpoint. The caller holds the lock that lets one thread at a time use torch.
        """

    @abstractmethod
    def write(self, model: SavedModel | None, folder: Path) -> Written:
        """Exports the saved `model` into `folder`, and returns the files' hashes for the manifest.

        The target creates `folder`. `model` is None if the recipe has no checkpoint, as when it has
        only `coreml.source`; `folder` is then the staging folder itself.
        """

    @abstractmethod
    def check(self, folder: Path, reference: Reference | None) -> tuple[Check, ...]:
        """Runs the export in `folder` in its own runtime, and compares it with the saved model.

        `reference` is that model, or None if the recipe has no checkpoint. The runtime gets a
        process of its own. A difference beyond the check's tolerance raises CheckFailed. A check
        that this machine cannot run is returned as "not run", and holds the release back if the
        reason is too little memory or a missing runtime. An export with no check at all is held
        too.
        """

    def serve_commands(self, folder: str, name: str, files: Collection[str]) -> list[Command]:
        """Returns the commands, if any, that serve the `files` in `folder` as the model `name`."""
        return []


def require_served(target: Target, plan: Plan) -> None:
    """Raises InputError if the planned model has a task that `target` does not serve."""
    task = task_of(plan)
    if task and target.tasks is not None and task.name not in target.tasks:
        raise InputError(
            f"{target.name}/ cannot serve this {plan.architecture}, whose task is {task.name}. It "
            f"serves {', '.join(target.tasks)}.\nRemove that export from the recipe. Or, if the "
            "model is meant for one of those tasks, name that as `task`."
        )


@torch_lock()
def tokenizer_of(model: Model) -> Any:
    """Loads the model's tokenizer, holding the lock that lets one thread at a time use torch.

    Using the tokenizer afterwards needs no lock.
    """
    from weightship.model.vocabulary.tokenizer import load_tokenizer

    return load_tokenizer(model)


def worker_threads() -> int:
    """Returns how many threads a worker process should use: its export's share of torch's count."""
    if share := threads_per_export.get(None):
        return share
    with torch_lock():  # Another thread may have lowered the count for a moment.
        import torch

        return min(torch.get_num_threads(), usable_cores())
