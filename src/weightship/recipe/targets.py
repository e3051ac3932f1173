"""Defines the recipe's sections for the export targets: `gguf`, `compressed`, `mlx` and `coreml`.

`onnx` is only a switch, and has no section. Attribute docstrings become the help text of the JSON
Schema.
"""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from weightship.recipe.fields import Limit, OneOrMany, PathText, Settings, allow_boolean

FileType = Annotated[
    Literal[
        "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M", "Q4_K_S",
        "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K",
    ],
    BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value),
]  # fmt: skip


# The `gguf` section: which GGUF files to write, and how far each may drift from the saved model.
class Gguf(Settings):
    types: Annotated[tuple[FileType, ...], Field(min_length=1), OneOrMany] = ("Q8_0",)
    """A file is written for each. The Modelfile names the first."""
    max_kl: dict[FileType, Limit] = Field(default_factory=dict)
    """By type, the largest mean KL from the saved model. Each type has a default."""
    max_error: dict[FileType, Limit] = Field(default_factory=dict)
    """By type, the largest error of an embedder's vector or a reranker's score, in place of KL."""

    @model_validator(mode="after")
    def _check_types(self) -> Self:
        """Refuses a type that `types` repeats, and a limit for a type that `types` lacks.

        F16 may always have a limit, since its file is always written and checked.
        """
        if len(set(self.types)) < len(self.types):
            raise ValueError("types names one type twice")
        for key, limits in (("max_kl", self.max_kl), ("max_error", self.max_error)):
            if unwritten := sorted(limits.keys() - {*self.types, "F16"}):
                raise ValueError(f"{key} names {', '.join(unwritten)}, which types does not")
        return self


GgufSection = Annotated[Gguf | None, allow_boolean(Gguf)]

Scheme = Annotated[Literal["fp8", "int8"], BeforeValidator(lambda value: str(value).lower())]


# The `compressed` section: which FP8 and int8 folders to write.
class Compressed(Settings):
    schemes: Annotated[tuple[Scheme, ...], Field(min_length=1), OneOrMany] = ("fp8",)
    """A folder is written for each. Both quantise activations at run time, and need no data."""
    max_kl: dict[Scheme, Limit] = Field(default_factory=dict)
    """By scheme, the largest mean KL from the saved model. Each scheme has a default."""

    @model_validator(mode="after")
    def _check_schemes(self) -> Self:
        """Refuses a scheme that `schemes` repeats, and a `max_kl` for one that `schemes` lacks."""
        if len(set(self.schemes)) < len(self.schemes):
            raise ValueError("schemes names one scheme twice")
        if unwritten := sorted(self.max_kl.keys() - {*self.schemes}):
            raise ValueError(f"max_kl names {', '.join(unwritten)}, which schemes does not")
        return self


CompressedSection = Annotated[Compressed | None, allow_boolean(Compressed)]


def _parse_bits(value: object) -> object:
    """Converts `mlx.bits` to the number 4, 6 or 8, or else to lower-case text, such as "none"."""
    word = str(value).lower()
    return int(word) if word in ("4", "6", "8") else word


# The `mlx` section: how the folder for mlx-lm is quantised.
class Mlx(Settings):
    bits: Annotated[Literal[4, 6, 8, "none"], BeforeValidator(_parse_bits)] = 8
    """Of each weight. none: the serving dtype."""
    max_kl: Limit | None = None
    """The largest mean KL from the saved model. The default depends on bits."""
    context_length: Annotated[int, Field(gt=0)] | None = None
    """The most tokens of prompt and reply that you will use, if mlx-lm is wrong beyond some."""


MlxSection = Annotated[Mlx | None, allow_boolean(Mlx)]

_PRECISION_SPELLINGS = {"fp16": "float16", "fp32": "float32"}
_MULTIFUNCTION_TARGETS = ("iOS18", "iOS26", "macOS15", "macOS26")
_ONLY_FOR_SOURCE = ("drop_outputs", "vocabulary")
_ONLY_FOR_CONVERT = ("precision", "minimum_target", "windows", "audio")
_RESERVED_NAMES = ("derivation.json", "release.json")


def _file_name_validator(suffix: str) -> BeforeValidator:
    """Returns a validator that requires a file name which ends in `suffix`.

    The name must be printable, have no slash or leading dot, and be neither release.json nor
    derivation.json, which weightship writes itself.
    """

    def check(value: object) -> object:
        """Returns `value`, or raises ValueError unless it is an allowed file name with `suffix`."""
        name = str(value)
        if name.startswith(".") or not name.isprintable() or set(name) & set("/\\"):
            raise ValueError("should be a file name: no slash, and no dot at the start")
        if not name.endswith(suffix) or name in _RESERVED_NAMES:
            raise ValueError(f"should end in {suffix}, and not be {' or '.join(_RESERVED_NAMES)}")
        return value

    return BeforeValidator(check)


PackageName = Annotated[str, Field(max_length=200), _file_name_validator(".mlpackage")]
JsonName = Annotated[str, Field(max_length=200), _file_name_validator(".json")]
Text = Annotated[str, Field(min_length=1)]
Seconds = Annotated[float, Field(ge=0.1, le=300)]
Precision = Annotated[
    Literal["float16", "float32"],
    BeforeValidator(lambda value: _PRECISION_SPELLINGS.get(str(value), value)),
]
MinimumOS = Literal["iOS16", "iOS17", "iOS18", "iOS26", "macOS13", "macOS14", "macOS15", "macOS26"]


# The `coreml.files` section: what the files of a Core ML bundle are called.
class BundleFiles(Settings):
    encoder: PackageName = "Encoder.mlpackage"
    """The encoder's package. A source that is a single package keeps its own name by default."""
    preprocessor: PackageName = "Preprocessor.mlpackage"
    """The package that turns audio into the encoder's input."""
    vocabulary: JsonName = "vocab.json"
    """The tokens, by id."""
    config: JsonName = "config.json"
    """The bundle's description of its models."""

    @model_validator(mode="after")
    def _refuse_equal_names(self) -> Self:
        """Refuses two entries of `coreml.files` with the same name, ignoring case as macOS does."""
        names = self.model_dump().values()
        if len({name.casefold() for name in names}) < len(names):
            raise ValueError("two files have the same name")
        return self


# The `coreml` section: a bundle that is derived from an existing one, or converted from the model.
class CoreML(Settings):
    source: PathText | None = None
    """A hybrid bundle's folder, or a single .mlpackage, to remove outputs from."""
    convert: bool = False
    """Build the bundle from the saved model: wav2vec2, HuBERT or Parakeet, with a CTC head."""
    files: BundleFiles = BundleFiles()
    """The names of the bundle's files, in the source and in the release."""
    model_name: Text | None = None
    """`model` in the bundle's config. Default: the source's, or the converted model's class."""
    version: Text | None = None
    """`version` in the bundle's config. Default: the source's, or 1.0.0 for a converted model."""
    drop_outputs: Annotated[tuple[Text, ...], Field(min_length=1), OneOrMany] = ("encoder_proj",)
    """With source: the encoder's outputs to remove."""
    vocabulary: PathText | None = None
    """With source: a JSON vocabulary, for a single package or in place of the bundle's."""
    precision: Precision = "float16"
    """With convert: the encoder's weights and arithmetic. The preprocessor is always float32."""
    minimum_target: MinimumOS = "iOS18"
    """With convert: the oldest system that has to run the bundle."""
    windows: Annotated[
        tuple[Seconds, ...],
        Field(min_length=1, max_length=16),
        BeforeValidator(
            lambda value: [value] if isinstance(value, str | int | float) else value,
            json_schema_input_type=float | list[float],
        ),
    ] = (15.0,)
    """With convert: lengths of audio, in seconds. Several make a multifunction package."""
    audio: Annotated[tuple[PathText, ...], OneOrMany] = ()
    """With convert: sound files that the bundle must transcribe as torch does."""

    @model_validator(mode="after")
    def _check_source_or_convert(self) -> Self:
        """Requires exactly one of `coreml.source` and `coreml.convert`, and only keys that suit it.

        For example, `precision` needs `convert`, and `drop_outputs` needs `source`. Several
        `windows` need a `minimum_target` of iOS18, macOS15 or later, which can run multifunction
        packages.
        """
        if self.convert == (self.source is not None):
            raise ValueError("should have either source or convert: true")
        misplaced = _ONLY_FOR_SOURCE if self.convert else _ONLY_FOR_CONVERT
        fields = type(self).model_fields
        if changed := [name for name in misplaced if getattr(self, name) != fields[name].default]:
            needed = "source" if self.convert else "convert: true"
            raise ValueError(f"{', '.join(changed)} can only be used with {needed}")
        if len(set(self.windows)) > 1 and self.minimum_target not in _MULTIFUNCTION_TARGETS:
            raise ValueError("several windows need a minimum_target of iOS18, macOS15 or later")
        return self
