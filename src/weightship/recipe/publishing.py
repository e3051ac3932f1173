"""Defines the keys of a recipe that say where its releases go, and which of them is served.

That includes the `evaluate` section, by which the gate decides, and `rollout`. Attribute docstrings
become the help text of the JSON Schema.
"""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from weightship.recipe.commands import (
    PLACEHOLDER,
    ROLLOUT_PLACEHOLDERS,
    Command,
    words_of_one_command,
)
from weightship.recipe.fields import OneOrMany, PathText, Settings, TopLevel
from weightship.storage.paths import output_root

# Any other key makes a run a trial when it is overridden, and a release out of date when it is
# changed. The checkpoint counts by its files, and the checks by `Manifest.assurances`.
KEYS_THAT_CHANGE_NO_BYTES = frozenset(
    "name checkpoint verify dataset sign cluster output staging overwrite latest "
    "require_approval keep schedule evaluate push rollout".split()
)
_FILE_SUFFIXES = (
    ".gguf", ".onnx", ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".zip", ".tar", ".gz", ".tgz",
)  # fmt: skip
PLACEHOLDERS = ("name", "id", "checkpoint", "step")

MODEL_PLACEHOLDER = "{model}"
OUTPUT_PLACEHOLDER = "{output}"
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600}


def check_registry_name(text: str) -> str:
    """Returns `text` if it names a Hub repository (hf://ORG/NAME) or MLflow model (models:/NAME).

    Raises ValueError otherwise.
    """
    if not re.fullmatch(r"(hf://\w[\w.-]*/|models:/)\w[\w.-]*", text, re.ASCII):
        raise ValueError("should be hf://ORG/NAME or models:/NAME, of letters, digits and ._-")
    return text


RegistryName = Annotated[str, AfterValidator(check_registry_name)]


# The `sign` section: the key with which releases are signed.
class Sign(Settings):
    private_key: PathText
    """The path of a PEM key on the curve P-256, P-384 or P-521, with no passphrase."""

    @field_validator("private_key", mode="before")
    @classmethod
    def _refuse_pasted_key(cls, value: object) -> object:
        """Refuses a PEM key that was pasted in place of its path."""
        if "-----" in str(value) or "\n" in str(value):  # A later message would show it.
            raise ValueError("should be the path of the key's file, not the key itself")
        return value


def _parse_percentage(value: object) -> object:
    """Converts a percentage such as "1%" to a fraction, and passes any other value through."""
    return float(value[:-1]) / 100 if isinstance(value, str) and value.endswith("%") else value


def _parse_duration(value: object) -> object:
    """Converts a duration such as "90m" or "12h" to seconds. A bare number is seconds already."""
    if not isinstance(value, str):
        return value
    found = re.fullmatch(r"\s*(\d{1,9}(?:\.\d{1,9})?)\s*([smh]?)\s*", value)
    if found is None:
        raise ValueError("should be a number of seconds, or a time such as 90m or 12h")
    return float(found[1]) * _SECONDS_PER_UNIT[found[2] or "s"]


Fraction = Annotated[
    float,
    Field(ge=0, allow_inf_nan=False),
    BeforeValidator(_parse_percentage, json_schema_input_type=float | str),
]
Seconds = Annotated[
    float,
    Field(gt=0, allow_inf_nan=False),
    BeforeValidator(_parse_duration, json_schema_input_type=float | str),
]


# The `evaluate` section: how the gate scores a release against the live one.
class Evaluate(Settings):
    dataset: PathText | None = None
    """Held-out records, which are scored by the metric of the model's task."""
    columns: dict[str, Annotated[str, Field(min_length=1)]] = Field(default_factory=dict)
    """The dataset's own names for the columns that the gate reads, as in {label: category}."""
    max_regression: Fraction = 0.0
    """How much worse a score may be than the best that has been live: 0.01, or 1%."""
    max_length: int = Field(default=4096, ge=2)
    """The most tokens in one forward pass. A longer record is scored in overlapping windows."""
    prompts: Annotated[tuple[Annotated[str, Field(min_length=1)], ...] | None, OneOrMany] = None
    """Texts that both models answer, for the report. Default: three built-in ones."""
    command: Command = ()
    """A program that scores the folder {model}, and prints JSON or writes it into {output}."""
    metrics: dict[str, Literal["higher", "lower"]] = Field(default_factory=dict)
    """Which of the command's scores count, and for each, which way is better."""
    timeout: Seconds = 6 * 3600.0
    """How long the command may take on one model: seconds, or a time such as 90m or 12h."""

    @model_validator(mode="after")
    def _require_scorer(self) -> Self:
        """Requires `dataset` or `command`, so that there is something to score a release with.

        `command` and `metrics` must be given together, and `command` must contain `{model}`.
        """
        if not (self.dataset or self.command):
            raise ValueError("needs a dataset or a command")
        if self.columns and not self.dataset:
            raise ValueError("has columns, but no dataset")
        if bool(self.command) != bool(self.metrics):
            raise ValueError("takes command and metrics together, as in metrics: {acc: higher}")
        if self.command and not any(MODEL_PLACEHOLDER in word for word in self.command):
            raise ValueError(f"needs {MODEL_PLACEHOLDER} in its command, for the folder to score")
        return self


# The `rollout` section: how the live release gets onto its server.
class Rollout(Settings):
    command: Command = ()
    """A program that puts {release} in service. It runs after each move of latest."""
    server: str | None = None
    """An OpenAI-compatible server's URL. Unless it comes to run the release, latest goes back."""
    model: str | None = None
    """The model's name on that server, if it serves several. May hold {id} and the like."""
    timeout: Seconds = 600.0
    """How long the command may take, and then the server: seconds, or a time such as 30m."""

    @field_validator("command", mode="before")
    @classmethod
    def _refuse_shell_syntax(cls, value: object) -> object:
        """Splits a command that is one string, and refuses one that only a shell could run."""
        return words_of_one_command(value) if isinstance(value, str) else value

    @field_validator("command", "model")
    @classmethod
    def _check_placeholders(cls, value: tuple[str, ...] | str) -> tuple[str, ...] | str:
        """Refuses an unknown placeholder in `rollout.command` or `rollout.model`."""
        for found in PLACEHOLDER.findall(value if isinstance(value, str) else " ".join(value)):
            if found not in ROLLOUT_PLACEHOLDERS:
                known = ", ".join(f"{{{name}}}" for name in ROLLOUT_PLACEHOLDERS)
                raise ValueError(f"has the unknown placeholder {{{found}}}; use {known}")
        return value

    @model_validator(mode="after")
    def _require_work(self) -> Self:
        """Requires `command` or `server`, and `server` if there is a `model`."""
        if not (self.command or self.server):
            raise ValueError("needs a command or a server")
        if self.model and not self.server:
            raise ValueError("has a model, but no server")
        return self


class Publishing(TopLevel):
    """The top-level keys that say where a release goes, and when it goes live.

    `Recipe` inherits them. The last four fields are no keys: the loader or the run sets them.
    """

    name: str = Field(pattern=r"^[^/\\\x00-\x1f.][^/\\\x00-\x1f]*$", max_length=100)
    """Default: the stem of the recipe's file."""
    sign: Sign | None = None
    output: PathText
    """The release's folder or s3:// URL. May hold {name}, {id}, {checkpoint} and {step}."""
    staging: PathText | None = None
    """The folder in which a release for a store is built. Default: in the user's cache."""
    overwrite: bool = False
    """Replace another release at the output. Never replaces a folder that is no release."""
    latest: PathText | None = None
    """A link to the release in service. May hold {name}."""
    require_approval: bool = False
    """Only `weightship promote` moves the latest link."""
    evaluate: Evaluate | None = None
    """Scores each release beside the live one, and holds it back if it is worse."""
    keep: int | None = Field(default=None, ge=1)
    """How many of this recipe's releases to keep. Default: all."""
    push: Annotated[tuple[RegistryName, ...], OneOrMany] = ()
    """hf://ORG/NAME or models:/NAME. Each gets every release, and follows latest."""
    rollout: Rollout | None = None
    """Puts the live release on its server after each move of latest, and checks it there."""

    overridden: SkipJsonSchema[tuple[str, ...]] = Field(default=(), exclude=True, repr=False)
    """The top-level keys to which this run gave other values than the recipe has."""
    weakened: SkipJsonSchema[tuple[str, ...]] = Field(default=(), exclude=True, repr=False)
    """Those of the overridden keys under which this run checks or guards less than the recipe."""
    promote: SkipJsonSchema[bool | None] = Field(default=None, exclude=True, repr=False)
    """Whether this run was asked to promote, or not to. None leaves it to the rules."""
    is_from_a_file: SkipJsonSchema[bool] = Field(default=False, exclude=True, repr=False)
    """Whether its text is a file's or a deployment's, which alone may name a command."""

    @property
    def tried_keys(self) -> tuple[str, ...]:
        """The top-level keys whose overrides keep this run's release from going live by itself.

        They are the overridden keys that change what is built, such as `vocab`, or that weaken a
        check. `output` counts too, if the recipe has `latest` or `push`.
        """
        harmless = KEYS_THAT_CHANGE_NO_BYTES - set(self.weakened)
        if self.latest or self.push:  # A trial in a scratch folder must not go live.
            harmless -= {"output"}
        return tuple(key for key in self.overridden if key not in harmless)

    @property
    def is_trial(self) -> bool:
        """Whether this run is a trial, whose release is built and checked but does not go live.

        It is one if overrides such as `--set` change what is built or weaken a check
        (`tried_keys`), unless the run was asked to promote or was given a `latest` of its own.
        """
        # Whoever names a link for the run has asked for that link to move.
        is_asked = self.promote or (self.latest and "latest" in self.overridden)
        return not is_asked and bool(self.tried_keys)

    @property
    def has_own_latest(self) -> bool:
        """Whether `latest` is the recipe's own link, and not one that an override chose."""
        is_renamed = "name" in self.overridden and "{name}" in (self.latest or "")
        return not ("latest" in self.overridden or is_renamed)

    @property
    def may_roll_out(self) -> bool:
        """Whether this run may act on the recipe's `rollout`.

        The server follows the recipe's own link alone, and a run that may not move that link may
        not move it back either.
        """
        may_promote = not self.is_trial and self.promote is not False
        return self.rollout is not None and self.has_own_latest and may_promote

    @field_validator("output", "latest", mode="before")
    @classmethod
    def _check_placeholders(cls, value: object) -> object:
        """Refuses an unknown placeholder in the recipe's `output` or `latest`.

        The known ones are {name}, {id}, {checkpoint} and {step}.
        """
        for found in re.findall(r"\{(\w*)\}", str(value)):
            if found not in PLACEHOLDERS:
                known = ", ".join(f"{{{name}}}" for name in PLACEHOLDERS)
                raise ValueError(f"has the unknown placeholder {{{found}}}; use {known}")
        return value

    @field_validator("output", "latest", mode="before")
    @classmethod
    def _require_folder(cls, value: object) -> object:
        """Refuses an `output` or `latest` that does not look like a folder.

        Examples are a registry's name (`hf://org/name`), a mistyped URL (`s3:/bucket`), and a
        file's name (`model.gguf`).
        """
        if re.match(r"(?i)(hf|models|runs):/|[a-z][a-z0-9+]+:/(?!/)", str(value)):
            raise ValueError("should be a folder, or a URL such as s3://BUCKET/PREFIX; see push")
        if str(value).lower().rstrip("/").endswith(_FILE_SUFFIXES):
            raise ValueError("is named like a file, but a release is a Hugging Face folder")
        return value

    @field_validator("latest")
    @classmethod
    def _refuse_release_placeholders(cls, link: str | None) -> str | None:
        """Refuses {id}, {checkpoint} and {step} in `latest`, which is one link for all releases."""
        if found := re.search(r"\{(id|checkpoint|step)\}", link or ""):
            raise ValueError(f"is one link for all releases, so it cannot hold {found[0]}")
        return link

    @model_validator(mode="after")
    def _require_latest_for_gated_push(self) -> Self:
        """Requires `latest` if the recipe combines `push` with `evaluate` or `require_approval`.

        Either may hold a release back, and `latest` then records which one the registries serve.
        """
        if self.push and (self.evaluate or self.require_approval) and not self.latest:
            gate = "evaluate" if self.evaluate else "require_approval"
            raise ValueError(
                f"push with {gate} needs latest, such as releases/latest, which records what the "
                "registries serve"
            )
        return self

    @model_validator(mode="after")
    def _require_way_back(self) -> Self:
        """Requires a recipe with `rollout` to have `latest`, and to keep the release before."""
        if self.rollout and not self.latest:
            raise ValueError(
                "rollout needs latest, such as releases/latest, whose moves it follows"
            )
        if self.rollout and self.overwrite and "{id}" not in self.output:
            raise ValueError(
                "overwrite would replace the release that a failed rollout goes back to; put {id} "
                "in the output, and use keep"
            )
        return self

    @model_validator(mode="after")
    def _check_locations(self) -> Self:
        """Refuses an `output`, `staging` and `latest` that cannot be used together.

        `output` must be on a disk, or in an object store that can be written to. `staging` must be
        a local folder, and is allowed only if `output` is in a store. `latest` must lie outside
        `output`, and both must be in one bucket or both on a disk.
        """
        root = output_root(self.output)
        if self.staging and (output_root(self.staging) != "/" or root == "/"):
            raise ValueError("staging should be a folder on a disk, for an output in a store")
        if root is None:
            raise ValueError("output should be a folder, or a URL such as s3://BUCKET/PREFIX")
        if self.latest and output_root(self.latest) != root:
            raise ValueError("latest and output should be in one bucket, or both on a disk")
        if f"{self.latest}/".startswith(f"{self.output}/"):
            raise ValueError("latest should be outside the output")
        return self
