"""The keys of a recipe that say where its releases go, and which of them is served."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from weightship.recipe.evaluation import Evaluate
from weightship.recipe.fields import OneOrMany, PathText, Settings, TopLevel
from weightship.references import output_root

# Any other key makes a run a trial when it is overridden, and a release out of date when it is
# changed. The checkpoint counts by its files, and the checks by `Manifest.assurances`.
KEYS_THAT_CHANGE_NO_BYTES = frozenset(
    "name checkpoint verify dataset sign cluster output staging overwrite latest "
    "require_approval keep schedule evaluate push".split()
)
_FILE_SUFFIXES = (
    ".gguf", ".onnx", ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".zip", ".tar", ".gz", ".tgz",
)  # fmt: skip
PLACEHOLDERS = ("name", "id", "checkpoint", "step")


def registry_name(text: str) -> str:
    if not re.fullmatch(r"(hf://\w[\w.-]*/|models:/)\w[\w.-]*", text, re.ASCII):
        raise ValueError("should be hf://ORG/NAME or models:/NAME, of letters, digits and ._-")
    return text


RegistryName = Annotated[str, AfterValidator(registry_name)]


class Sign(Settings):
    private_key: PathText
    """The path of a PEM key on the curve P-256, P-384 or P-521, with no passphrase."""

    @field_validator("private_key", mode="before")
    @classmethod
    def _a_path(cls, value: object) -> object:
        if "-----" in str(value) or "\n" in str(value):  # A later message would show it.
            raise ValueError("should be the path of the key's file, not the key itself")
        return value


class Publishing(TopLevel):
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
        """The overridden keys that change what is built or where it goes, or weaken a check."""
        harmless = KEYS_THAT_CHANGE_NO_BYTES - set(self.weakened)
        if self.latest or self.push:  # A try in a scratch folder must not go into service.
            harmless -= {"output"}
        return tuple(key for key in self.overridden if key not in harmless)

    @property
    def is_trial(self) -> bool:
        """Whether this run departs from its recipe, unasked to promote it."""
        # Whoever names a link for the run has asked for that link to move.
        is_asked = self.promote or (self.latest and "latest" in self.overridden)
        return not is_asked and bool(self.tried_keys)

    @field_validator("output", "latest", mode="before")
    @classmethod
    def _known_placeholders(cls, value: object) -> object:
        for found in re.findall(r"\{(\w*)\}", str(value)):
            if found not in PLACEHOLDERS:
                known = ", ".join(f"{{{name}}}" for name in PLACEHOLDERS)
                raise ValueError(f"has the unknown placeholder {{{found}}}; use {known}")
        return value

    @field_validator("output", "latest", mode="before")
    @classmethod
    def _a_folder(cls, value: object) -> object:
        if re.match(r"(?i)(hf|models|runs):/|[a-z][a-z0-9+]+:/(?!/)", str(value)):
            raise ValueError("should be a folder, or a URL such as s3://BUCKET/PREFIX; see push")
        if str(value).lower().rstrip("/").endswith(_FILE_SUFFIXES):
            raise ValueError("is named like a file, but a release is a Hugging Face folder")
        return value

    @field_validator("latest")
    @classmethod
    def _one_link(cls, link: str | None) -> str | None:
        if found := re.search(r"\{(id|checkpoint|step)\}", link or ""):
            raise ValueError(f"is one link for all releases, so it cannot hold {found[0]}")
        return link

    @model_validator(mode="after")
    def _gated_pushes_follow_latest(self) -> Self:
        if self.push and (self.evaluate or self.require_approval) and not self.latest:
            gate = "evaluate" if self.evaluate else "require_approval"
            raise ValueError(
                f"push with {gate} needs latest, such as releases/latest, which records what the "
                "registries serve"
            )
        return self

    @model_validator(mode="after")
    def _possible_in_a_store(self) -> Self:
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
