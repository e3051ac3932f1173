"""release.json, and the other records that make a model folder a release."""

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
from weightship.release.upgrades import upgraded_checks
from weightship.storage.files import File
from weightship.storage.release_files import CHECKSUMS, MANIFEST, SIGNATURE
from weightship.storage.text import read_json_object

FORMAT_VERSION = 1
PENDING = "pending"
SIGNED_WITH = "signed with "

# "published" is that of a release whose recipe has no `latest`.
State = Literal["live", "held", "waiting", "rolled back", "replaced", "published"]
# "reference load" compares our reading of the checkpoint with that of transformers and PEFT.
CheckKind = Literal["files", "behaviour", "reference load", "witness", "export"]


def _is_unset(value: object) -> bool:
    return value is None


def _a_time(text: str) -> str:
    datetime.fromisoformat(text).timestamp()
    return text


class Record(Frozen):
    """Something that a release stores, or that is stored beside it."""


class Need(Record):
    """What a machine must have to run a check: free bytes of memory, or a runtime."""

    memory: int = 0
    runtime: str | None = None


class Check(Record):
    """The result of one check. A check that failed raises, so no release records one.

    Attributes:
        name: What people see. Decisions go by the other fields.
        kind: What the check proves. The task that adds a check to a release sets it (`of_kind`).
        output: For an export's check, the target's name.
        claim: For the witness's check, what was proven, as a clause. `detail` also says how.
        needs: What the machine lacked, if an output was never run for that reason. The release
            is held until the check has passed.
    """

    name: str
    status: Literal["passed", "not run"]
    detail: str
    kind: CheckKind | None = Field(default=None, exclude_if=_is_unset)
    output: str | None = Field(default=None, exclude_if=_is_unset)
    claim: str | None = Field(default=None, exclude_if=_is_unset)
    needs: Need | None = Field(default=None, exclude_if=_is_unset)


def passed(name: str, detail: str) -> Check:
    return Check(name=name, status="passed", detail=detail)


def not_run(name: str, why: str, needs: Need | None = None) -> Check:
    return Check(name=name, status="not run", detail=why, needs=needs)


def of_kind(
    checks: Iterable[Check], kind: CheckKind, output: str | None = None
) -> tuple[Check, ...]:
    """Gives a kind to each of the checks that has none yet."""
    update = {"kind": kind, "output": output}
    return tuple(check if check.kind else check.model_copy(update=update) for check in checks)


class FileRecord(Record):
    size: int
    sha256: str


class InputRecord(Record):
    """Something that went in, with a digest of the parts of it that were used.

    Attributes:
        release: Its id, if it is itself a release.
        weights: A digest of its tensors alone, by which a copy is known again.
    """

    role: str
    location: str
    digest: str
    commit: str | None = None
    release: str | None = None
    weights: str | None = None


class ModelRecord(Record):
    """What `verify` has to know about the model, so that it needs no transformers.

    Attributes:
        vocabulary_tensors: The tensors that have one row for each token.
        tokens_without_rows: Special tokens that the source already had past the last row.
        masks: Tensors that are not weights, and so may hold an infinity.
    """

    kind: Literal["model", "adapter"]
    architecture: str
    vocabulary_tensors: tuple[str, ...] = ()
    tokens_without_rows: tuple[str, ...] = ()
    masks: tuple[str, ...] = ()


class Manifest(Record):
    """The content of release.json. Steps fill it in as the release is built.

    Attributes:
        project: A digest of the recipe's folder, which tells apart recipes of one default name.
        trial: It was made by a run that overrode what the recipe builds.
        latest: The link that `promote` moves, relative to the release's folder.
        files: Every file but release.json, SHA256SUMS and the signature.
        changes: What the steps did, in plain sentences. Tokens stand in backticks.
        assurances: Names the optional checks that were asked for, to tell whether a later
            recipe asks for more.
        evaluation: As it was when the release was published. Later ones lie beside it.
        curve: The losses that the Trainer logged, by name and step.
        answers: What `verify --server` compares a server with.
    """

    format_version: int = FORMAT_VERSION
    id: str = PENDING
    name: str
    created: Annotated[str, AfterValidator(_a_time)] | None = None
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

    @property
    def created_at(self) -> float:
        """In seconds since the epoch. One that is still to be made comes after all others."""
        return datetime.fromisoformat(self.created).timestamp() if self.created else math.inf

    @property
    def base(self) -> InputRecord | None:
        return next((record for record in self.inputs if record.role == "base"), None)

    @property
    def every_file(self) -> set[str]:
        return {*self.files, MANIFEST, CHECKSUMS, *([SIGNATURE] if self.is_signed else [])}

    @property
    def is_signed(self) -> bool:
        return any(assurance.startswith(SIGNED_WITH) for assurance in self.assurances)


class Release(Record):
    """How a run ended.

    Attributes:
        path: The release's folder (a URL, in a store). After a dry run it may hold `{id}`.
        checkpoint: Where the checkpoint lies. The manifest, which travels, has no such path.
        notes: What happened around the release: skipped checkpoints, files left, a moved link.
        link_note: The one of the `notes` that says whether `latest` moved, and if not, why not.
        promoted: Whether this run moved the `latest` link.
        state: Where the release stands after this run.
        evaluation: How it compares with the release that was live, if the recipe evaluates.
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

    @property
    def id(self) -> str:
        return self.manifest.id

    @property
    def checks(self) -> tuple[Check, ...]:
        return self.manifest.checks


def read_manifest(file: File) -> Manifest:
    """Reads a release.json, of this version or an earlier one."""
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
    """Lays digests out as `sha256sum -c` reads them."""
    lines = []
    for name in sorted(digests):
        escaped = re.sub(r"[\\\n\r]", lambda match: repr(match[0])[1:-1], name)
        marker = "\\" if escaped != name else ""
        lines.append(f"{marker}{digests[name]}  {escaped}\n")
    # Only a damaged release.json has surrogates that no file name gives.
    text = re.sub(r"[\ud800-\udc7f\udd00-\udfff]", "?", "".join(lines))
    return text.encode(errors="surrogateescape")
