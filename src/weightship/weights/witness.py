"""Reads a witness: the record that `record_witness` made of the model in a trainer's memory."""

import math
import zlib
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from weightship.client.witness import file as witness_file
from weightship.errors import InputError, first_line
from weightship.storage.files import File
from weightship.storage.text import parse_json
from weightship.weights.formats.safetensors_file import read_header

WAY_OUT = "To release without it, set verify.witness: off."
_MAX_NOISE_ELEMENTS = 1 << 25
_MAX_IDS = 4096


def _values(pair: Any, info: ValidationInfo) -> np.ndarray:
    assert info.context is not None
    match pair:
        case [int(start), int(stop)] if 0 <= start <= stop <= len(info.context["values"]):
            return info.context["values"][start:stop]
    raise ValueError("points outside the values")


Values = Annotated[np.ndarray, PlainValidator(_values)]
Index = Annotated[int, Field(ge=0, lt=2**48)]
Size = Annotated[int, Field(gt=0, lt=2**48)]
Places = Annotated[tuple[Index, ...], Field(min_length=1)]
Block = Annotated[int, Field(gt=0, le=4096)]
Number = Annotated[float, Field(allow_inf_nan=False)]
Precision = Literal["float32", "float16", "bfloat16"]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class WeightSample(_Record):
    """A grid of a tensor's elements. Its first axis gives the rows, and all others the columns.

    Attributes:
        update: What an adapter adds to `base`.
        scale: LoRA's factor on that update.
        is_rescaled: The update depends on the base, as DoRA's does.
        quantisation: Which of the witness's applies.
        mean_scale: Of its blocks, under double quantisation.
    """

    name: str
    shape: Annotated[tuple[Size, ...], Field(max_length=16)]
    rows: Places
    columns: Places
    base: Values
    is_trained: bool
    update: Values | None = None
    scale: float = 0.0
    is_rescaled: bool = False
    quantisation: Index | None = None
    mean_scale: Number = 0.0

    @model_validator(mode="after")
    def _fits(self) -> Self:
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
    block: Block
    table: Annotated[tuple[Number, ...], Field(min_length=16, max_length=16)]
    scale_block: Block | None
    scale_table: Annotated[tuple[Number, ...], Field(max_length=256)]
    is_transposed: bool

    @model_validator(mode="after")
    def _has_its_table(self) -> Self:
        if self.scale_block and len(self.scale_table) != 256:
            raise ValueError("lacks the table of its scales")
        return self


class EightBits(_Record):
    """bitsandbytes' LLM.int8, which scales each row. The oldest witnesses record only `kind`."""

    kind: Literal["int8"]
    dtype: Precision = "float16"
    is_transposed: bool = False


class SmallModule(_Record):
    name: str
    kind: Literal["RoPE", "activation"]
    values: Values


class BlockSample(_Record):
    name: str
    side: Literal["input", "output"]
    values: Values


class Input(_Record):
    ids: Annotated[
        tuple[Annotated[tuple[Index, ...], Field(max_length=_MAX_IDS)], ...], Field(max_length=1)
    ] = ()
    noise: Annotated[tuple[Size, ...], Field(max_length=8)] = ()

    @model_validator(mode="after")
    def _is_small(self) -> Self:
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
    inputs: dict[str, Input]
    is_isolating: bool
    blocks: tuple[BlockSample, ...]
    height: Size
    is_over_tokens: bool
    rows: Places
    columns: tuple[Places, ...]
    values: Values

    @model_validator(mode="after")
    def _fits(self) -> Self:
        widths = {len(row) * len(self.rows) for row in self.columns}
        is_inside = max(self.rows) < self.height and len(self.columns) == len(self.rows)
        if not is_inside or widths != {len(self.values)}:
            raise ValueError("its samples do not fit its answer")
        return self


class Encoded(_Record):
    text: str
    is_framed: bool
    ids: tuple[int, ...]


class Text(_Record):
    """`vocabulary` is a digest of the `size` tokens. `chats`: one for each template at hand."""

    size: Size
    vocabulary: str
    eos_token: str | None
    chats: tuple[str, ...]
    texts: tuple[Encoded, ...]


class Witness(_Record):
    """The content of witness.safetensors.

    Attributes:
        config: The live model's, as JSON text.
        precision: The coarsest float type in which the model computed.
        failures: Why passes are missing.
        saved: A fingerprint of each weight file that lay in the folder, oldest first.
    """

    architecture: str
    libraries: dict[str, str]
    config: str
    attention: str
    precision: Precision
    weights: Annotated[tuple[WeightSample, ...], Field(min_length=1)]
    quantisations: tuple[Annotated[FourBits | EightBits, Field(discriminator="kind")], ...]
    small_modules: tuple[SmallModule, ...]
    passes: Annotated[tuple[Pass, ...], Field(max_length=8)]
    failures: tuple[str, ...]
    text: Text | None
    step: int | None
    saved: dict[str, str]

    @model_validator(mode="after")
    def _knows_its_quantisations(self) -> Self:
        if any(
            (each.quantisation or 0) >= max(len(self.quantisations), 1) for each in self.weights
        ):
            raise ValueError("a weight names a quantisation that is not there")
        return self

    @property
    def label(self) -> str:
        return "the model in the trainer's memory" + (f" at step {self.step}" if self.step else "")

    def quantisation_of(self, weight: WeightSample) -> FourBits | EightBits | None:
        is_plain = weight.quantisation is None or not self.quantisations
        return None if is_plain else self.quantisations[weight.quantisation or 0]


def read_witness(file: File) -> Witness:
    if file.size > witness_file.MAX_BYTES:
        raise InputError(
            f"{file.label} has {file.size:,} bytes; the limit for a witness is "
            f"{witness_file.MAX_BYTES:,}.\n{WAY_OUT}"
        )
    try:
        record, values = _parts(file)
        return Witness.model_validate(
            parse_json(_unpacked(record), "its record"), context={"values": values}
        )
    except ValidationError as error:
        fault = error.errors()[0]
        problem = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
    except (InputError, zlib.error) as error:
        problem = first_line(error).replace(file.label, "it").removesuffix(".")
    raise InputError(
        f"The witness {file.label} cannot be used: {problem[0].lower()}{problem[1:]}.\n"
        f"Copy it again from the training's folder. {WAY_OUT}"
    )


def _parts(file: File) -> tuple[bytes, np.ndarray]:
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


def _unpacked(record: bytes) -> bytes:
    text = zlib.decompressobj().decompress(record, witness_file.MAX_RECORD_BYTES + 1)
    if len(text) > witness_file.MAX_RECORD_BYTES:
        raise InputError(f"its record unpacks to more than {witness_file.MAX_RECORD_BYTES:,} bytes")
    return text
