"""Parses a witness: the record that `record_witness` made of the model in a trainer's memory.

`read_witness` is the entry point, and `Witness` is what it returns. The field names are the keys
that `client.witness` stores, and the class names can appear in error messages.

A small file must not cost much to check. So each count has a limit here, the record cannot point to
more values than the file holds, and the check takes a shape from a witness only where the model has
the same one.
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
    """The vector of all measured values, and how many more of them the record may point to."""

    values: np.ndarray
    unused: int


def _take_values(pair: Any, info: ValidationInfo) -> np.ndarray:
    """Resolves a `[start, stop]` pair in a witness's JSON to a slice of its float32 vector.

    The vector is in `info.context`. Raises ValueError if the pair lies outside it, or if the pairs
    resolved so far add up to more values than it has.
    """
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
    """Returns a validator that refuses a list or a mapping with more than `limit` entries.

    It counts before any entry is validated, since each fault takes memory to report.
    """

    def count(entries: Any) -> Any:
        """Returns `entries` unchanged, or raises ValueError if there are more than the limit."""
        if isinstance(entries, list | dict) and len(entries) > limit:
            raise ValueError(f"has more than {limit:,} entries")
        return entries

    return BeforeValidator(count)


def _parse_config(text: Any) -> Any:
    """Parses the model's config, which a witness stores as a string of JSON.

    Returns None for anything but text, which then fails validation.
    """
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
    """The base of every part of a witness: frozen, and tolerant of keys that it does not know."""

    model_config = ConfigDict(frozen=True)


class WeightSketch(_Record):
    """Weighted sums over a whole weight with its update, as `client.witness.sketch` defines them.

    Attributes:
        sums: `SUMS_PER_GROUP` weighted sums for each group of rows.
        squares: The sum of the squared elements of each group.
        precision: The coarsest float type that holds every element.
        group: The number of rows in a group.
    """

    sums: Values
    squares: Values
    precision: Precision
    group: Size

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        """Raises ValueError unless each group of a weight's rows has `SUMS_PER_GROUP` sums."""
        if len(self.sums) != witness_file.SUMS_PER_GROUP * len(self.squares):
            raise ValueError("its sums do not fit its groups")
        return self


class WeightSample(_Record):
    """A grid of elements sampled from one tensor of the trained model.

    The tensor is seen as a matrix: its first axis gives the rows, and all others the columns.

    Attributes:
        name: The tensor's name in the model without PEFT.
        rows: The indices of the sampled rows.
        columns: The indices of the sampled columns.
        base: The sampled elements, row by row, without any adapter's update.
        is_trained: Whether training could change `base`: it requires a gradient, or is a buffer.
        update: What an adapter adds to `base`. None where no adapter applies.
        scale: LoRA's factor on that update.
        is_rescaled: Whether the update depends on the base, as DoRA's does.
        quantisation: An index into `Witness.quantisations`, or None for a plain weight.
        mean_scale: The mean of the blocks' scales, under double quantisation.
        sketch: Sums that cover every element. The oldest witnesses have none.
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
        """Raises ValueError unless the sampled rows and columns lie inside the tensor's shape.

        The tensor must also have under about 2**62 elements. The sampled values, `base`, and any
        adapter's `update` must each have one value for every pair of a sampled row and column.
        """
        height, width = math.prod(self.shape[:1]), math.prod(self.shape[1:])
        counts = {len(each) for each in (self.base, self.update) if each is not None}
        is_inside = max(self.rows) < height and max(self.columns) < width < 2**62 // height
        if not is_inside or counts != {len(self.rows) * len(self.columns)}:
            raise ValueError("its samples do not fit its shape")
        return self


class FourBits(_Record):
    """The settings with which bitsandbytes quantised a weight to 4 bits.

    Attributes:
        dtype: The float type that the weight is dequantised to.
        block: The number of elements that share one scale.
        table: The value that each of the 16 codes stands for.
        scale_block: The block size of double quantisation, or None without it.
        scale_table: The table with which double quantisation encodes the scales.
        is_transposed: Whether the layer stores (inputs, outputs), as GPT-2's Conv1D does.
    """

    kind: Literal["nf4", "fp4"]
    dtype: Precision
    block: Annotated[int, Field(ge=16, le=4096)]
    table: Annotated[tuple[Number, ...], Field(min_length=16), _at_most(16)]
    scale_block: Annotated[int, Field(gt=0, le=256)] | None
    scale_table: Annotated[tuple[Number, ...], _at_most(256)]
    is_transposed: bool

    @model_validator(mode="after")
    def _check_scale_table(self) -> Self:
        """Raises ValueError if double quantisation lacks its table of 256 values."""
        if self.scale_block and len(self.scale_table) != 256:
            raise ValueError("lacks the table of its scales")
        return self


class EightBits(_Record):
    """The settings of bitsandbytes' LLM.int8, which gives each row one scale.

    The fields mean the same as in `FourBits`. The oldest witnesses record only `kind`.
    """

    kind: Literal["int8"]
    dtype: Precision = "float16"
    is_transposed: bool = False


class SmallModule(_Record):
    """RoPE's frequencies, or an activation function's outputs at fixed points.

    They are recorded apart because, in 16 bits, a block's output may hide a change in them.
    """

    name: Name
    kind: Literal["RoPE", "activation"]
    values: Values


class BlockSample(_Record):
    """A sample of the hidden states that entered or left one block of the model."""

    name: Name
    side: Literal["input", "output"]
    values: Values


class Input(_Record):
    """One argument of a recorded pass: either token ids, or the shape of a seeded noise tensor."""

    ids: Annotated[
        tuple[Annotated[tuple[Index, ...], _at_most(witness_file.MAX_PROBE_TOKENS)], ...],
        _at_most(1),
    ] = ()
    noise: Annotated[tuple[Size, ...], _at_most(8)] = ()

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        """Raises ValueError if the noise tensor to feed the model exceeds `_MAX_NOISE_ELEMENTS`."""
        if math.prod(self.noise) > _MAX_NOISE_ELEMENTS:
            raise ValueError(f"has more than {_MAX_NOISE_ELEMENTS:,} elements")
        return self


class Pass(_Record):
    """One recorded call of the model, or of its image or audio tower, with a sample of the output.

    Attributes:
        method: The method of the model that was called.
        inputs: The arguments of the call, by name.
        is_isolating: Whether each block was given noise in place of its input, so that rounding
            does not add up over the model's depth.
        blocks: Samples of each block's input and output. Only an isolating pass has any.
        height: The number of rows in the whole output, seen as a matrix.
        is_over_tokens: Whether the output's columns are logits over the vocabulary.
        rows: The indices of the sampled rows.
        columns: For each sampled row, the indices of its sampled columns.
        values: The sampled elements, row by row.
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
        """Raises ValueError unless the sample of the model's output is consistent.

        Each of `rows` must be below `height` and have equally many `columns`, and `values` must
        hold one value for each sampled element.
        """
        widths = {len(row) * len(self.rows) for row in self.columns}
        is_inside = max(self.rows) < self.height and len(self.columns) == len(self.rows)
        if not is_inside or widths != {len(self.values)}:
            raise ValueError("its samples do not fit its answer")
        return self


class Encoded(_Record):
    """A text, and the ids that training's tokenizer gave it.

    `is_framed` says that the tokenizer added its special tokens, such as BOS, around the text.
    """

    text: str
    is_framed: bool
    ids: Annotated[tuple[int, ...], FailFast()]


class Text(_Record):
    """A record of training's tokenizer: its vocabulary, its templates, and some encoded texts.

    Attributes:
        size: The highest token id, plus one.
        vocabulary: A digest of the tokens with the first `size` ids.
        chats: A short chat, as the processor's template and the tokenizer's rendered it.
        texts: The probe texts and the rendered chats, with their ids.
        templates: The tokenizer's chat templates, by name. The oldest witnesses have only `chats`.
        processor_templates: The processor's chat templates, by name.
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
        """Raises ValueError if the tokenizer's sample texts total over `MAX_TEXT_CHARACTERS`."""
        if sum(len(each.text) for each in self.texts) > witness_file.MAX_TEXT_CHARACTERS:
            raise ValueError(f"has more than {witness_file.MAX_TEXT_CHARACTERS:,} characters")
        return self


class Witness(_Record):
    """The content of witness.safetensors: samples of the trained model's weights and outputs.

    Attributes:
        architecture: The name of the model's class in transformers.
        libraries: The versions of torch, transformers and PEFT in training.
        config: The config of the model in memory.
        generation: The model's generation config. The oldest witnesses lack it.
        processor: The processor's settings. The oldest witnesses lack these too.
        attention: The attention implementation that training used, such as "sdpa".
        precision: The coarsest float type in which the model computed.
        quantisations: The distinct quantisation settings, to which the weights refer by index.
        failures: The reasons why any passes could not be recorded.
        text: The record of the tokenizer, or None for a model without one.
        step: The training step, if the trainer gave one.
        saved: A fingerprint of each weight file that lay in the folder, by name, oldest first.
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
        """Raises ValueError if two weights have one name."""
        if len({weight.name for weight in self.weights}) < len(self.weights):
            raise ValueError("it has two weights of one name")
        return self

    @model_validator(mode="after")
    def _check_quantisation_indices(self) -> Self:
        """Raises ValueError if a weight's `quantisation` index is past the end of `quantisations`.

        Index 0 passes even if that list is empty.
        """
        if any(
            (each.quantisation or 0) >= max(len(self.quantisations), 1) for each in self.weights
        ):
            raise ValueError("a weight names a quantisation that is not there")
        return self

    @property
    def label(self) -> str:
        """The model's name in messages, such as "the model in the trainer's memory at step 5"."""
        return "the model in the trainer's memory" + (f" at step {self.step}" if self.step else "")

    @property
    def has_sketches(self) -> bool:
        """Whether every weight has sums over all its elements, which the oldest witnesses lack."""
        return all(weight.sketch for weight in self.weights)

    def quantisation_of(self, weight: WeightSample) -> FourBits | EightBits | None:
        """Returns how a weight was quantised in training, or None if it was not."""
        is_plain = weight.quantisation is None or not self.quantisations
        return None if is_plain else self.quantisations[weight.quantisation or 0]


# Several steps of a run consult the witness. Each entry goes when its file is closed.
_parsed = weakref.WeakKeyDictionary[File, Witness]()


def read_witness(file: File) -> Witness:
    """Returns a witness's content. Raises InputError if the file cannot be used.

    Each file is parsed once. Callers share the result, and must not change it.
    """
    if (witness := _parsed.get(file)) is None:
        witness = _parsed[file] = _parse(file)
    return witness


def _parse(file: File) -> Witness:
    """Parses and validates a witness file. Raises InputError if it is too large or malformed."""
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
    """Returns a witness file's compressed JSON record and its vector of measured values.

    Raises InputError if the file is no witness, has another format version, or fails its checksum.
    """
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
    """Decompresses a witness's JSON with zlib.

    Raises InputError if the result is implausibly large for a witness file of `file_size` bytes.
    """
    limit = min(_SMALL_RECORD_BYTES + _MAX_GROWTH * file_size, witness_file.MAX_RECORD_BYTES)
    text = zlib.decompressobj().decompress(record, limit + 1)
    if len(text) > limit:
        raise InputError(f"its record unpacks to more than {limit:,} bytes")
    return text


def _check_value_count(text: bytes) -> bytes:
    """Returns JSON text as it is, or raises InputError if it has too many values to parse.

    The limit is `_MAX_JSON_VALUES`, and the count is estimated from commas and opening brackets.
    Each value would take some 70 bytes of memory once parsed.
    """
    if sum(map(text.count, (b",", b"[", b"{"))) > _MAX_JSON_VALUES:
        raise InputError(f"its record has more than {_MAX_JSON_VALUES:,} values")
    return text
