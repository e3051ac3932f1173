"""Runs llama.cpp's converter. It brings a `gguf` package of its own, so it needs a new process."""

import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from weightship.errors import Error, InputError, first_line
from weightship.storage.files import LocalFile
from weightship.targets.gguf import pre_tokenizer
from weightship.targets.gguf.metadata import ALL_STOPS, STOP_KEYS, Value
from weightship.tensors.dtypes import BY_CODE
from weightship.tensors.lazy import Stored, tile_bounds
from weightship.tensors.views import cast

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_MERGES = "tokenizer.ggml.merges"
# The published GPT-2 stores its causal masks, which are no weights. The converter fails on them.
_GPT2_MASKS = (".attn.bias", ".attn.masked_bias")


@dataclass(frozen=True)
class Conversion:
    """`outputs` maps F16 or BF16 to a path. `scratch` is an empty folder."""

    converter: Path
    model: Path
    outputs: Mapping[str, Path]
    metadata: Mapping[str, Value]
    trust_remote_code: bool
    scratch: Path


def convert(job: Conversion) -> None:
    # For some tokenizers the converter trusts remote code unasked. It is left none to find.
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(job.scratch / "hub"))
    os.environ.update(HF_MODULES_CACHE=str(job.scratch / "modules"))
    # It also writes the folder's name into the file, so that must always be the same.
    folder = job.scratch / "model"
    folder.mkdir()
    for path in job.model.iterdir():
        if path.name != "README.md" and (job.trust_remote_code or path.suffix != ".py"):
            (folder / path.name).symlink_to(path)
    sys.path[:0] = [str(job.converter), str(job.converter / "gguf-py")]
    try:
        for file_type, path in job.outputs.items():
            _convert(folder, file_type, path, job.metadata)
    except Error:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        reason = f"{type(error).__name__}: {first_line(error)}".replace(f"{folder}/", "")
        raise InputError(f"llama.cpp's converter cannot convert this model: {reason}") from None


def _convert(folder: Path, file_type: str, path: Path, metadata: Mapping[str, Value]) -> None:
    import gguf
    import torch

    conversion = importlib.import_module("conversion")
    settings = conversion.ModelBase.load_hparams(folder, False)
    architecture = conversion.get_model_architecture(settings, conversion.ModelType.TEXT)
    with torch.inference_mode():
        # It takes braces in the name for a template.
        draft = path.with_name("draft.gguf")
        model_class = conversion.get_model_class(architecture)
        model = model_class(folder, gguf.LlamaFileType[f"MOSTLY_{file_type}"], draft)
        if (
            "n_positions" in model.hparams
        ):  # For GPT-2 it reads a key that transformers has dropped.
            model.hparams.setdefault("n_ctx", model.hparams["n_positions"])
        by_fingerprint, prepare_metadata = model.get_vocab_base_pre, model.prepare_metadata

        def with_our_metadata(vocab_only: bool) -> None:
            prepare_metadata(vocab_only=vocab_only)
            _overrule(model.gguf_writer, metadata)

        model.get_vocab_base_pre = lambda t: pre_tokenizer.name_of(t, folder, by_fingerprint)
        model.prepare_metadata = with_our_metadata
        _stream_unchanged_tensors(model)
        model.write()
    draft.rename(path)


def _overrule(writer: Any, metadata: Mapping[str, Value]) -> None:
    import gguf

    written, types = writer.kv_data[0], gguf.GGUFValueType
    for key in [key for key in written if key.startswith("general.sampling.")]:
        del written[key]
    for key, value in metadata.items():
        writer.add_key_value(key, value, types.get_type(value))
    stops = metadata.get(ALL_STOPS, [])
    assert isinstance(stops, list)
    taken = {key: written[key].value for key in STOP_KEYS if key in written}
    free = [key for key in STOP_KEYS if key not in taken]
    for key, stop in zip(free, [s for s in stops if s not in taken.values()], strict=False):
        writer.add_uint32(key, stop)
    if written["tokenizer.ggml.model"].value == "gpt2" and _MERGES not in written:
        # A tokenizer of bytes has no merges, and llama.cpp demands one. This one never applies.
        writer.add_array(_MERGES, ["<no> <merges>"])


def _stream_unchanged_tensors(model: Any) -> None:
    """The converter holds each tensor whole in float32: 2 GB for the embedding of an 8B Llama.

    Those that it only renames are copied in tiles instead, to the same bytes.
    """
    modify, add = model.modify_tensors, model.gguf_writer.add_tensor
    unchanged = {}

    def modify_tensors(*arguments: Any) -> Iterator[tuple[str, Any]]:
        if arguments[1].endswith(_GPT2_MASKS):
            return
        for name, tensor in modify(*arguments):
            unchanged[name] = _as_stored(tensor, tuple(tensor.shape))
            yield name, tensor

    def add_tensor(name: str, tensor: Any, *arguments: Any, **options: Any) -> None:
        stored = unchanged.pop(name, None)
        dtype = _DTYPES.get(getattr(options.get("raw_dtype"), "name", ""))
        if stored and dtype:
            tensor = _Streamed(stored, dtype, tensor.shape, tensor.dtype, tensor.nbytes)
        add(name, tensor, *arguments, **options)

    model.modify_tensors, model.gguf_writer.add_tensor = modify_tensors, add_tensor


def _as_stored(lazy: Any, shape: tuple[int, ...]) -> Stored | None:
    """Where the converter's lazy tensor is a stored one, or its first rows, in float32."""
    import gguf
    import torch

    match getattr(lazy, "_args", None):
        case (gguf.utility.LocalTensor() as local,) if local.dtype in _DTYPES:
            place = local.data_range
            return Stored(shape, BY_CODE[local.dtype], LocalFile(place.filename), place.offset)
        case (inner, torch.float32) | (inner, slice(start=None, step=None)):
            return _as_stored(inner, shape)
    return None


@dataclass(frozen=True)
class _Streamed:
    """As much of an array as the GGUF writer uses."""

    stored: Stored
    written_as: str
    shape: tuple[int, ...]
    dtype: Any
    nbytes: int

    def tofile(self, file: IO[bytes]) -> None:
        read = cast(self.stored, self.written_as).array_reader()
        for start, stop in tile_bounds(self.stored.shape):
            file.write(read(start, stop).data)
