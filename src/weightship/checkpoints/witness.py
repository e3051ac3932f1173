"""Reads a witness: the record that `record_witness` made of the model in a trainer's memory.

A small file must not cost much to check. So each count has a limit here, no value is used twice,
and the check takes a shape from a witness only where the model has the same one.
"""

import math
import weakref
import zlib
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    FailFast,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from weightship.checkpoints.formats.safetensors_file import read_header
from weightship.client.witness import file as witness_file
from weightship.errors import InputError, first_line
from weightship.storage.files import File
from weightship.storage.text import parse_json

HINT = "To release without it, set verify.witness: off."
_MAX_NOISE_ELEMENTS = 1 << 25
_MAX_TENSORS = 1 << 17
_MAX_JSON_VALUES = 1 << 22
# Names compress well, and measured values hardly at all. A real witness's record decompresses to
# about 10 times the file's size.
_MAX_GROWTH = 64
_SMALL_RECORD_BYTES = 1 << 20


@dataclass
class _ValuePool:
    """All measured values, and how many of them the record has not pointed to yet."""

    values: np.ndarray
    unused: int


def _take_values(pair: Any, info: ValidationInfo) -> np.ndarray:
    vector = info.context
    assert isinstance(vector, _ValuePool)
    match pair:
        case [int(start), int(stop)] if 0 <= start <= stop <= len(vector.values):
            vector.unused -= stop - start
            if vector.unused < 0:
                raise ValueError("points to more values than there are")
            return vector.values[start:stop]
    raise ValueError("points outside the values")


def _at_most(limit: int) -> BeforeValidator:
    """Counts the entries before any is validated, since each fault takes memory to report."""

    def count(entries: Any) -> Any:
        if isinstance(entries, list | dict) and len(entries) > limit:
            raise ValueError(f"has more than {limit:,} entries")
        return entries

    return BeforeValidator(count)


def _parse_config(text: Any) -> Any:
    return (
        parse_json(_check_value_count(text.encode(errors="replace")), "its config")
        if isinstance(text, str)
        else None
    )


Values = Annotated[np.ndarray, PlainValidator(_take_values)]
Index = Annotated[int, Field(ge=0, lt=2**48)]
Size = Annotated[int, Field(gt=0, lt=2**48)]
Positions = Annotated[tuple[Index, ...], Field(min_length=1), _at_most(128)]
Number = Annotated[float, Field(allow_inf_nan=False)]
Name = Annotated[str, Field(max_length=512)]
Precision = Literal["float32", "float16", "bfloat16"]
Settings = dict[str, Any]
Templates = Annotated[dict[Name, str], _at_most(64)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class WeightSketch(_Record):
    """The sums of a weight with its update, as `client.witness.sketch` describes them."""

    sums: Values
    squares: Values
    precision: Precision
    group: Size

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len(self.sums) != witness_file.SUMS_PER_GROUP * len(self.squares):
            raise ValueError("its sums do not fit its groups")
        return self


class WeightSample(_Record):
    """A grid of a tensor's elements. Its first axis gives the rows, and all others the columns.

    Attributes:
        update: What an adapter adds to `base`.
        scale: LoRA's factor on that update.
        is_rescaled: The update depends on the base, as DoRA's does.
        quantisation: Which of the witness's applies.
        mean_scale: Of its blocks, under double quantisation.
        sketch: The oldest witnesses have none.
    """

    name: Name
    shape: Annotated[tuple[Size, ...], _at_most(16)]
    rows: Positions
    columns: Positions
    base: Values
    is_trained: bool
    update: Values | None = None
    scale: float = 0.0
    is_rescaled: bool = False
    quantisation: Index | None = None
    mean_scale: Number = 0.0
    sketch: WeightSketch | None = None

    @model_validator(mode="after")
    def _check_grid(self) -> Self:
        height, width = math.prod(self.shape[:1]), math.prod(self.shape[1:])
        counts = {len(each) for each in (self.base, self.update) if each is not None}
        is_inside = max(self.rows) < height and max(self.columns) < width < 2**62 // height
        if not is_inside or counts != {len(self.rows) * len(self.columns)}:
            raise ValueError("its samples do not fit its shape")
        return self


class FourBits(_Record):
    """bitsandbytes' settings. `scale_block` and `scale_table` are those of double quantisation."""

    kind: Literal["nf4", "fp4"]
    dtype: Precision
    block: Annotated[int, Field(ge=16, le=4096)]
    table: Annotated[tuple[Number, ...], Field(min_length=16), _at_most(16)]
    scale_block: Annotated[int, Field(gt=0, le=256)] | None
    scale_table: Annotated[tuple[Number, ...], _at_most(256)]
    is_transposed: bool

    @model_validator(mode="after")
    def _check_scale_table(self) -> Self:
        if self.scale_block and len(self.scale_table) != 256:
            raise ValueError("lacks the table of its scales")
        return self


class EightBits(_Record):
    """bitsandbytes' LLM.int8, which scales each row. The oldest witnesses record only `kind`."""

    kind: Literal["int8"]
    dtype: Precision = "float16"
    is_transposed: bool = False


class SmallModule(_Record):
    name: Name
    kind: Literal["RoPE", "activation"]
    values: Values


class BlockSample(_Record):
    name: Name
    side: Literal["input", "output"]
    values: Values


class Input(_Record):
    ids: Annotated[
        tuple[Annotated[tuple[Index, ...], _at_most(witness_file.MAX_PROBE_TOKENS)], ...],
        _at_most(1),
    ] = ()
    noise: Annotated[tuple[Size, ...], _at_most(8)] = ()

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if math.prod(self.noise) > _MAX_NOISE_ELEMENTS:
            raise ValueError(f"has more than {_MAX_NOISE_ELEMENTS:,} elements")
        return self


class Pass(_Record):
    """A run of the model or of a tower, and its answer at `columns` of each of `rows`.

    Attributes:
        is_isolating: Each block was given noise in place of its input.
        height: How many rows the whole answer has.
    """

    method: Literal["forward", "get_image_features", "get_audio_features"]
    inputs: Annotated[dict[Name, Input], _at_most(4)]
    is_isolating: bool
    blocks: Annotated[tuple[BlockSample, ...], _at_most(1024)]
    height: Size
    is_over_tokens: bool
    rows: Positions
    columns: Annotated[tuple[Positions, ...], _at_most(128)]
    values: Values

    @model_validator(mode="after")
    def _check_samples(self) -> Self:
        widths = {len(row) * len(self.rows) for row in self.columns}
        is_inside = max(self.rows) < self.height and len(self.columns) == len(self.rows)
        if not is_inside or widths != {len(self.values)}:
            raise ValueError("its samples do not fit its answer")
        return self


class Encoded(_Record):
    text: str
    is_framed: bool
    ids: Annotated[tuple[int, ...], FailFast()]


class Text(_Record):
    """What training's tokenizer was, and what it made of some texts.

    Attributes:
        vocabulary: A digest of the `size` tokens.
        chats: A short chat, as the processor's template and the tokenizer's rendered it.
        templates: The tokenizer's, by name. The oldest witnesses have only `chats`.
    """

    size: Size
    vocabulary: str
    eos_token: str | None
    chats: Annotated[tuple[str, ...], _at_most(2)]
    texts: Annotated[tuple[Encoded, ...], _at_most(witness_file.MAX_PROMPTS + 2)]
    templates: Templates = {}
    processor_templates: Templates = {}

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if sum(len(each.text) for each in self.texts) > witness_file.MAX_TEXT_CHARACTERS:
            raise ValueError(f"has more than {witness_file.MAX_TEXT_CHARACTERS:,} characters")
        return self


class Witness(_Record):
    """The content of witness.safetensors.

    Attributes:
        config: The live model's.
        generation: Its generation config. Like `processor`, the oldest witnesses lack it.
        precision: The coarsest float type in which the model computed.
        failures: Why passes are missing.
        saved: A fingerprint of each weight file that lay in the folder, oldest first.
    """

    architecture: Name
    libraries: Annotated[dict[Name, Name], _at_most(16)]
    config: Annotated[Settings, BeforeValidator(_parse_config)]
    generation: Settings | None = None
    processor: Settings | None = None
    attention: str
    precision: Precision
    weights: Annotated[
        tuple[WeightSample, ...], Field(min_length=1), FailFast(), _at_most(_MAX_TENSORS)
    ]
    quantisations: Annotated[
        tuple[Annotated[FourBits | EightBits, Field(discriminator="kind")], ...], _at_most(16)
    ]
    small_modules: Annotated[tuple[SmallModule, ...], _at_most(witness_file.MAX_SMALL_MODULES)]
    passes: Annotated[tuple[Pass, ...], _at_most(4)]
    failures: Annotated[tuple[Name, ...], _at_most(4)]
    text: Text | None
    step: int | None
    saved: Annotated[dict[str, str], FailFast()]

    @model_validator(mode="after")
    def _check_unique_names(self) -> Self:
        if len({weight.name for weight in self.weights}) < len(self.weights):
            raise ValueError("it has two weights of one name")
        return self

    @model_validator(mode="after")
    def _check_quantisation_indices(self) -> Self:
        if any(
            (each.quantisation or 0) >= max(len(self.quantisations), 1) for each in self.weights
        ):
            raise ValueError("a weight names a quantisation that is not there")
        return self

    @property
    def label(self) -> str:
        return "the model in the trainer's memory" + (f" at step {self.step}" if self.step else "")

    @property
    def has_sketches(self) -> bool:
        return all(weight.sketch for weight in self.weights)

    def quantisation_of(self, weight: WeightSample) -> FourBits | EightBits | None:
        is_plain = weight.quantisation is None or not self.quantisations
        return None if is_plain else self.quantisations[weight.quantisation or 0]


# Several steps of a run consult the witness. Each entry goes when its file is closed.
_parsed = weakref.WeakKeyDictionary[File, Witness]()


def read_witness(file: File) -> Witness:
    """Returns a witness's content, parsed once. Callers share the result and must not change it."""
    if (witness := _parsed.get(file)) is None:
        witness = _parsed[file] = _parse(file)
    return witness


def _parse(file: File) -> Witness:
    if file.size > witness_file.MAX_BYTES:
        raise InputError(
            f"{file.label} has {file.size:,} bytes; the limit for a witness is "
            f"{witness_file.MAX_BYTES:,}.\n{HINT}"
        )
    try:
        record, values = _read_parts(file)
        content = parse_json(_check_value_count(_decompress(record, file.size)), "its record")
        return Witness.model_validate(content, context=_ValuePool(values, len(values)))
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        problem = f"{'.'.join(map(str, fault['loc']))[:200] or 'its record'}: {fault['msg']}"
    except (InputError, zlib.error) as error:
        problem = first_line(error).replace(file.label, "it").removesuffix(".")
    raise InputError(
        f"The witness {file.label} cannot be used: {problem[0].lower()}{problem[1:]}.\n"
        f"Copy it again from the training's folder. {HINT}"
    )


def _read_parts(file: File) -> tuple[bytes, np.ndarray]:
    tensors, metadata = read_header(file)
    version = metadata.get("witness") if isinstance(metadata, dict) else None
    if isinstance(version, str) and version.isdecimal() and version != str(witness_file.FORMAT):
        raise InputError(f"it has format {version[:9]}, which takes a newer weightship")
    kinds = {name: tensor.dtype for name, tensor in tensors.items()}
    if version != str(witness_file.FORMAT) or kinds != {"record": "uint8", "values": "float32"}:
        raise InputError("record_witness did not write it")
    record, values = (file.read(tensors[n].offset, tensors[n].nbytes) for n in ("record", "values"))
    if witness_file.digest(record, values) != metadata.get("sha256"):
        raise InputError("it is damaged, for its content fails its checksum")
    return record, np.frombuffer(bytearray(values), "<f4")


def _decompress(record: bytes, file_size: int) -> bytes:
    limit = min(_SMALL_RECORD_BYTES + _MAX_GROWTH * file_size, witness_file.MAX_RECORD_BYTES)
    text = zlib.decompressobj().decompress(record, limit + 1)
    if len(text) > limit:
        raise InputError(f"its record unpacks to more than {limit:,} bytes")
    return text


def _check_value_count(text: bytes) -> bytes:
    """Refuses JSON with too many values, each of which would take some 70 bytes once parsed."""
    if sum(map(text.count, (b",", b"[", b"{"))) > _MAX_JSON_VALUES:
        raise InputError(f"its record has more than {_MAX_JSON_VALUES:,} values")
    return text
