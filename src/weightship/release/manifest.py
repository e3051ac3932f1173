"""The manifest, release.json, which turns a model folder into a release, and the records in it.

The manifest says what went in, which files came out, and which checks they passed. Field names are
the stored keys, and a release.json that any earlier version wrote must stay readable.
"""

import math
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationError

from weightship.checkpoints.training.origin import Origin
from weightship.errors import InputError, listed
from weightship.frozen import Frozen
from weightship.release.answers import Answers
from weightship.release.evaluation import Evaluation
from weightship.release.evidence import Evidence
from weightship.release.rollout import RolloutRecord
from weightship.release.upgrades import upgraded_checks
from weightship.storage.files import File
from weightship.storage.release_files import CHECKSUMS, MANIFEST, SIGNATURE
from weightship.storage.text import read_json_object

FORMAT_VERSION = 1
PENDING = "pending"
SIGNED_WITH = "signed with "

# "published" is that of a release whose recipe has no `latest`.
State = Literal["live", "held", "waiting", "rolled back", "reverted", "replaced", "published"]
# "reference load" compares our reading of the checkpoint with that of transformers and PEFT.
CheckKind = Literal["files", "behaviour", "reference load", "witness", "export"]
# The library whose call a model's users make.
Library = Literal["transformers", "sentence-transformers"]
# The options of `vllm serve` that name a folder to read in place of the base's.
FolderOption = Literal["--tokenizer", "--generation-config"]


class Record(Frozen):
    """The base of every record that is stored as JSON, in a release or beside it."""


class Need(Record):
    """What a machine must have to run a check.

    Attributes:
        memory: Free memory, in bytes.
        runtime: The name of a runtime that has to be installed, such as "Core ML".
    """

    memory: int = 0
    runtime: str | None = None


def _is_unset(value: object) -> bool:
    """Tells whether `value` is None, so that pydantic leaves its field out of the stored JSON."""
    return value is None


class Check(Record):
    """The result of one check. A check that fails raises, so no release records a failure.

    Attributes:
        name: The label that people see. Code decides by the other fields, never by the name.
        detail: What the check found, or why it was not run.
        kind: What the check proves. The task that adds a check to a release sets it (`with_kind`).
        output: For an export's check, the target's name.
        claim: For the witness's check, what was proven, as a clause. `detail` also says how.
        needs: What the machine lacked, if an output was never run for that reason. The release is
            held until the check has passed.
    """

    name: str
    status: Literal["passed", "not run"]
    detail: str
    kind: CheckKind | None = Field(default=None, exclude_if=_is_unset)
    output: str | None = Field(default=None, exclude_if=_is_unset)
    claim: str | None = Field(default=None, exclude_if=_is_unset)
    needs: Need | None = Field(default=None, exclude_if=_is_unset)


def passed(name: str, detail: str) -> Check:
    """Returns the record of a check that passed. `detail` says what the check found."""
    return Check(name=name, status="passed", detail=detail)


def not_run(name: str, why: str, needs: Need | None = None) -> Check:
    """Returns the record of a check that was skipped, with `why` as its detail.

    `needs` is the memory or runtime that the machine lacked. If it is given, the release is held
    back from going live until the check has passed.
    """
    return Check(name=name, status="not run", detail=why, needs=needs)


def with_kind(
    checks: Iterable[Check], kind: CheckKind, output: str | None = None
) -> tuple[Check, ...]:
    """Returns the checks, with `kind` and `output` set on each one that has no kind yet.

    `kind` is what a check proves, such as "files". `output` names the export checked, such as
    "gguf".
    """
    update = {"kind": kind, "output": output}
    return tuple(check if check.kind else check.model_copy(update=update) for check in checks)


class FileRecord(Record):
    """The size in bytes and the SHA-256 of one file of a release."""

    size: int
    sha256: str


class InputRecord(Record):
    """One input of a release, such as its checkpoint or its base.

    Attributes:
        role: What the input was used as, such as "checkpoint" or "base".
        digest: A digest of the parts of the input that were used.
        commit: The input's commit, if it came from the Hub.
        release: The input's id, if it is itself a release.
        weights: A digest of the input's tensors alone, by which a copy of it is recognised.
    """

    role: str
    location: str
    digest: str
    commit: str | None = None
    release: str | None = None
    weights: str | None = None


class VllmRecord(Record):
    """What `vllm serve` needs to apply a release that is an unmerged adapter.

    Attributes:
        base: The base as the adapter's config names it: a Hub id, or a path with no private part.
        max_rank: The least `--max-lora-rank` that admits the adapter.
        folder_options: The options, such as `--tokenizer`, that must be given the release's folder,
            since those files differ from the base's.
    """

    base: str
    revision: str | None = None
    max_rank: int
    folder_options: tuple[FolderOption, ...] = ()


class ModelRecord(Record):
    """The facts about the model that `verify` needs, recorded so that it loads no transformers.

    Attributes:
        architecture: The name of the model's class in transformers.
        vocabulary_tensors: The tensors that have one row for each token.
        tokens_without_rows: Special tokens that the source already had past the last row.
        masks: Tensors that are not weights, and so may hold an infinity.
        task: The Hub's name for the model's task. None if it has no known one, and in releases of
            versions that knew none.
        library: The library whose call that task's users make, or None likewise.
        vllm: For an adapter that vLLM is known to apply, what it needs. Otherwise None.
    """

    kind: Literal["model", "adapter"]
    architecture: str
    vocabulary_tensors: tuple[str, ...] = ()
    tokens_without_rows: tuple[str, ...] = ()
    masks: tuple[str, ...] = ()
    task: str | None = Field(default=None, exclude_if=_is_unset)
    library: Library | None = Field(default=None, exclude_if=_is_unset)
    vllm: VllmRecord | None = Field(default=None, exclude_if=_is_unset)


class StepTime(Record):
    """How long one step of the run that built a release took.

    Attributes:
        name: The name of the step's run, as Prefect shows it, such as "export-GGUF".
        start: Seconds from the start of the run. Steps that ran side by side overlap.
    """

    name: str
    start: float
    seconds: float


def _validate_time(text: str) -> str:
    """Returns the text unchanged, or raises ValueError unless it is a usable ISO 8601 time."""
    datetime.fromisoformat(text).timestamp()
    return text


class Manifest(Record):
    """The content of release.json. The tasks fill it in as the release is built.

    Attributes:
        id: A digest of the inputs and of the settings that change bytes. It is `PENDING` until the
            release is about to be published.
        origin: The checkpoint that the release was made from.
        recipe: The recipe's settings as they were written.
        project: A digest of the recipe's folder, which tells apart recipes of one default name.
        trial: Whether the release was made by a run that overrode what the recipe builds.
        latest: The link that `promote` moves, relative to the release's folder.
        model: None for a release that holds no transformers model, only a Core ML bundle.
        files: Every file but release.json, SHA256SUMS and the signature, by relative path.
        libraries: The versions of the libraries that made the release, by name.
        changes: What the steps did, in plain sentences. Tokens stand in backticks.
        assurances: The names of the optional checks that were asked for, and of the signing key. A
            later run compares them with its own, to tell whether its recipe asks for more.
        dataset: The statistics of the recipe's dataset, if it has one.
        evaluation: The gate's result at the time of publishing. Later ones lie beside the release.
        curve: The losses that the Trainer logged, by name and step.
        evidence: What `verify --server` compares a server with.
        answers: What a release of version 0.2.0 has in place of that.
        serve_options: The options that a program needs to serve the model, by the program's name.
        steps: The times of the steps before publishing. None in releases of versions that kept
            none.
    """

    format_version: int = FORMAT_VERSION
    id: str = PENDING
    name: str
    created: Annotated[str, AfterValidator(_validate_time)] | None = None
    origin: Origin
    recipe: dict[str, Any]
    project: str | None = None
    trial: bool = False
    latest: str | None = None
    inputs: tuple[InputRecord, ...] = ()
    model: ModelRecord | None = None
    files: dict[str, FileRecord] = Field(default_factory=dict)
    libraries: dict[str, str] = Field(default_factory=dict)
    changes: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    assurances: tuple[str, ...] = ()
    dataset: dict[str, Any] | None = None
    evaluation: Evaluation | None = None
    curve: dict[str, dict[int, float]] = Field(default_factory=dict)
    answers: Answers | None = None
    evidence: Evidence | None = Field(default=None, exclude_if=_is_unset)
    serve_options: dict[str, tuple[str, ...]] | None = Field(default=None, exclude_if=_is_unset)
    steps: tuple[StepTime, ...] | None = Field(default=None, exclude_if=_is_unset)

    @property
    def created_at(self) -> float:
        """The time of publishing, in seconds since the epoch.

        It is infinite for a release that is not published yet, so that it sorts as the newest.
        """
        return datetime.fromisoformat(self.created).timestamp() if self.created else math.inf

    @property
    def base(self) -> InputRecord | None:
        """The record of the base model, or None if no base went into the release."""
        return next((record for record in self.inputs if record.role == "base"), None)

    @property
    def every_file(self) -> set[str]:
        """The names of all the release's files, with release.json, SHA256SUMS and any model.sig."""
        return {*self.files, MANIFEST, CHECKSUMS, *([SIGNATURE] if self.is_signed else [])}

    @property
    def is_signed(self) -> bool:
        """Whether the manifest says that the release was signed. No signature is checked."""
        return any(assurance.startswith(SIGNED_WITH) for assurance in self.assurances)


class Release(Record):
    """The result of a run: the release that it published, found up to date, or only planned.

    Attributes:
        path: The release's folder (a URL, in a store). After a dry run it may hold `{id}`.
        checkpoint: Where the checkpoint lies. The manifest has no such path, since it is shared.
        notes: What happened around the release: skipped checkpoints, files left, a moved link.
        link_note: The one of the `notes` that says whether `latest` moved, and if not, why not.
        promoted: Whether this run moved the `latest` link.
        state: Where the release stands after this run.
        evaluation: How the release compares with the one that was live, if the recipe evaluates.
        rollout: How the release's last rollout ended, if it has had one.
    """

    status: Literal["published", "up to date", "planned"]
    path: Path | str
    manifest: Manifest
    checkpoint: str = ""
    notes: tuple[str, ...] = ()
    link_note: str = Field(default="", exclude=True)  # `--json` has it among the notes.
    promoted: bool = False
    state: State = "published"
    evaluation: Evaluation | None = None
    rollout: RolloutRecord | None = None

    @property
    def id(self) -> str:
        """The release's id, which is `PENDING` after a dry run."""
        return self.manifest.id

    @property
    def checks(self) -> tuple[Check, ...]:
        """The checks that the release's manifest records."""
        return self.manifest.checks


def read_manifest(file: File) -> Manifest:
    """Reads a release.json that this version or an earlier one wrote.

    Raises InputError if the file is damaged, is another program's, or has a newer format.
    """
    content = read_json_object(file)
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{file.label} has format version {version}. Upgrade weightship.")
    if version != FORMAT_VERSION:
        raise InputError(f"{file.label} has no format version that weightship wrote.")
    try:
        manifest = Manifest.model_validate(content)
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise InputError(f"{file.label} is damaged:{listed(faults)}") from None
    if any(check.kind for check in manifest.checks):
        return manifest
    checks = tuple(map(Check.model_validate, upgraded_checks(content)))
    return manifest.model_copy(update={"checks": checks})


def format_checksums(digests: Mapping[str, str]) -> bytes:
    """Returns the content of SHA256SUMS, as `sha256sum -c` reads it, for digests by file name."""
    lines = []
    for name in sorted(digests):
        escaped = re.sub(r"[\\\n\r]", lambda match: repr(match[0])[1:-1], name)
        marker = "\\" if escaped != name else ""
        lines.append(f"{marker}{digests[name]}  {escaped}\n")
    # Only a damaged release.json has surrogates that no file name gives.
    text = re.sub(r"[\ud800-\udc7f\udd00-\udfff]", "?", "".join(lines))
    return text.encode(errors="surrogateescape")
