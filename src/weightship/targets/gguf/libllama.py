"""Runs GGUF files in llama.cpp's shared library, on the CPU. Only the library gives every logit.

The library aborts on a file that it dislikes, so use this module in a worker process.
"""

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from ctypes import c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from weightship.errors import CheckFailed, Error
from weightship.progress import Progress
from weightship.targets.gguf.expert_choices import Steering
from weightship.targets.gguf.installation import OWN_LLAMA_CPP, LlamaCpp
from weightship.targets.gguf.observer import Observer

# A whole probe. Each batch reads all the weights, from the disk if they are larger than memory.
_BATCH = 320
_FLOAT32, _NO_FLASH_ATTENTION, _NOT_MAPPED, _LOG_ERROR = 0, 0, 0, 4
_LONGEST_PIECE = 1024
_FIELD_TYPES = {
    r".*\*.*|.*callback|ggml_backend_dev_t": c_void_p,
    r"enum \w+|u?int32_t|int": c_int32,
    "bool": c_bool,
    "float": c_float,
    "size_t": c_size_t,
}
Logger = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)


class _Override(ctypes.Structure):
    """llama.h's `llama_model_kv_override` for an integer, whose tag is 0. Zeros end a list."""

    _fields_ = (("tag", c_int32), ("key", ctypes.c_char * 128), ("value", c_int64 * 16))


class LoadedModel:
    """A GGUF file that is loaded in llama.cpp, with the cache of the tokens it has been fed.

    Attributes:
        handle: llama.cpp's pointer to the model.
        vocab_size: The number of tokens in its vocabulary.
        context_length: The most tokens that servers give it.
        window: The length of the sliding window or of the chunks that llama.cpp uses, or None.
    """

    def __init__(self, library: Any, model: int, context: int, observer: Observer) -> None:
        self._library, self._context, self._observer = library, context, observer
        self.handle = model
        self._vocabulary = library.llama_model_get_vocab(model)
        self.vocab_size: int = library.llama_vocab_n_tokens(self._vocabulary)
        self.context_length: int = library.llama_model_n_ctx_train(model)
        self.window: int | None = library.llama_model_n_swa(model) or None

    def stop_ids(self) -> set[int]:
        """Returns the token ids at which llama.cpp ends generation."""
        ends = self._library.llama_vocab_is_eog
        return {index for index in range(self.vocab_size) if ends(self._vocabulary, index)}

    def tokenize(self, prompt: str) -> list[int]:
        """Returns the ids that a server gives a prompt, with any BOS token."""
        text = prompt.encode()
        ids = np.empty(len(text) + 8, np.int32)  # A token for each byte, and those that are added.
        count = self._library.llama_tokenize(
            self._vocabulary, text, len(text), ids.ctypes.data, len(ids), True, True
        )
        return ids[:count].tolist()

    def piece(self, index: int) -> bytes:
        """Returns the text of a token, which may be a part of a character."""
        text = ctypes.create_string_buffer(_LONGEST_PIECE)
        size = self._library.llama_token_to_piece(self._vocabulary, index, text, len(text), 0, True)
        return text.raw[: max(size, 0)]

    def clear_cache(self) -> None:
        """Empties the key-value cache, so that the next tokens start a new sequence."""
        self._library.llama_memory_clear(self._library.llama_get_memory(self._context), True)

    def steer(self, steering: Steering | None) -> None:
        """Has `steering` replace the choices of experts when this observed model is next fed."""
        self._observer.steering = steering

    def feed(self, ids: Sequence[int], *, skip: int = 0, doing: str = "") -> Iterator[np.ndarray]:
        """Runs the model on `ids`, after the tokens fed so far, and yields the logits of each.

        No rows are yielded for the first `skip` ids. Nothing is computed until the result is
        iterated. Raises CheckFailed if llama.cpp fails. An observed model also raises Overflow, and
        logs its progress through the weights as `doing`.
        """
        size = self._library.llama_model_size(self.handle) * -(-len(ids) // _BATCH)
        self._observer.progress = Progress(doing, size) if doing else None
        for start in range(0, len(ids), _BATCH):
            part = np.array(ids[start : start + _BATCH], np.int32)
            wanted = np.arange(start, start + len(part)) >= skip
            batch = self._library.llama_batch_get_one(part.ctypes.data, len(part))
            batch.logits = wanted.ctypes.data
            status = self._library.llama_decode(self._context, batch)
            if self._observer.overflow:
                raise self._observer.overflow
            if status:
                raise CheckFailed(
                    f"llama.cpp cannot run the file, which has {self.vocab_size} tokens."
                )
            for position in np.flatnonzero(wanted).tolist():
                row = self._library.llama_get_logits_ith(self._context, position)
                yield np.ctypeslib.as_array(row, (self.vocab_size,)).copy()


@contextlib.contextmanager
def load_model(
    llama_cpp: LlamaCpp,
    path: Path,
    *,
    length: int,
    threads: int,
    as_served: bool = False,
    is_observed: bool = False,
    has_weights: bool = True,
    overrides: Mapping[str, int] = {},
) -> Iterator[LoadedModel]:
    """Loads a GGUF file in libllama for the `with` block, or raises CheckFailed.

    Args:
        llama_cpp: The installation whose library runs the file.
        path: The file.
        length: The most tokens that a sequence will have.
        threads: How many threads compute.
        as_served: Whether the cache and the attention are llama.cpp's defaults instead of float32.
        is_observed: Whether an `Observer` looks for overflows and counts the progress. That slows
            down the generation of single tokens.
        has_weights: If false, llama.cpp reads the header alone, plans its computation and takes no
            memory for it. The model cannot be fed.
        overrides: Values that replace those of the file's metadata.
    """
    library, errors = _load_library(llama_cpp), []
    observer = Observer(library, as_served=as_served)

    @Logger
    def log(level: int, text: bytes, _: object) -> None:
        """Keeps llama.cpp's error messages, and drops the rest of its log."""
        if level == _LOG_ERROR:
            errors.append(text.decode(errors="replace").strip())

    def require_loaded(pointer: int | None) -> int:
        """Returns `pointer`, or raises CheckFailed with llama.cpp's first error if it is null."""
        if not pointer:
            raise CheckFailed(f"llama.cpp cannot load {path.name}: {next(iter(errors), '')}")
        return pointer

    with contextlib.ExitStack() as stack:
        library.llama_log_set(log, None)
        stack.callback(library.llama_log_set, None, None)
        options = library.llama_model_default_params()
        options.use_extra_bufts = False  # It would copy the mapped weights, to rearrange them.
        if not has_weights:
            # Older builds have the first of these fields, and newer ones the second.
            options.use_mmap, options.load_mode = False, _NOT_MAPPED
            options.no_alloc = True
        replaced = (_Override * (len(overrides) + 1))(
            *(_Override(0, key.encode(), (value,)) for key, value in overrides.items())
        )
        options.kv_overrides = ctypes.addressof(replaced)
        model = require_loaded(library.llama_model_load_from_file(bytes(path), options))
        stack.callback(library.llama_model_free, model)
        options = library.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_ubatch = length, _BATCH, _BATCH
        options.n_threads = options.n_threads_batch = threads
        if is_observed:
            options.cb_eval = ctypes.cast(observer.callback, c_void_p)
        if not as_served:
            options.type_k = options.type_v = _FLOAT32
            options.flash_attn_type = _NO_FLASH_ATTENTION
        context = require_loaded(library.llama_init_from_model(model, options))
        stack.callback(library.llama_free, context)
        yield LoadedModel(library, model, context, observer)


def load_header(llama_cpp: LlamaCpp, path: Path) -> None:
    """Raises CheckFailed unless llama.cpp takes a file's settings, names and shapes."""
    with load_model(llama_cpp, path, length=_BATCH, threads=1, as_served=True, has_weights=False):
        pass


def _load_library(llama_cpp: LlamaCpp) -> Any:
    """Loads libllama with ctypes, declares the C signatures that weightship calls, and returns it.

    It also starts ggml's backends, keeping only the CPU's: a GPU rounds in its own way.
    """
    model, context, batch = (
        parse_struct(llama_cpp.header, f"llama_{name}")
        for name in ("model_params", "context_params", "batch")
    )
    signatures: dict[str, tuple[Any, ...]] = {  # The result, then the arguments.
        "ggml_backend_reg_count": (c_size_t,),
        "ggml_backend_reg_get": (c_void_p, c_size_t),
        "ggml_backend_reg_name": (c_char_p, c_void_p),
        "ggml_backend_unload": (None, c_void_p),
        "ggml_get_name": (c_char_p, c_void_p),
        "ggml_nbytes": (c_size_t, c_void_p),
        "ggml_get_data": (c_void_p, c_void_p),
        "ggml_op_desc": (c_char_p, c_void_p),
        "llama_model_default_params": (model,),
        "llama_model_load_from_file": (c_void_p, c_char_p, model),
        "llama_model_free": (None, c_void_p),
        "llama_model_get_vocab": (c_void_p, c_void_p),
        "llama_model_n_ctx_train": (c_int32, c_void_p),
        "llama_model_n_swa": (c_int32, c_void_p),
        "llama_model_size": (c_int64, c_void_p),
        "llama_vocab_n_tokens": (c_int32, c_void_p),
        "llama_vocab_is_eog": (c_bool, c_void_p, c_int32),
        "llama_tokenize": (c_int32, c_void_p, c_char_p, c_int32, c_void_p, c_int32, c_bool, c_bool),
        "llama_token_to_piece": (c_int32, c_void_p, c_int32, c_void_p, c_int32, c_int32, c_bool),
        "llama_context_default_params": (context,),
        "llama_init_from_model": (c_void_p, c_void_p, context),
        "llama_free": (None, c_void_p),
        "llama_get_memory": (c_void_p, c_void_p),
        "llama_memory_clear": (None, c_void_p, c_bool),
        "llama_batch_get_one": (batch, c_void_p, c_int32),
        "llama_decode": (c_int32, c_void_p, batch),
        "llama_get_logits_ith": (ctypes.POINTER(c_float), c_void_p, c_int32),
    }
    # Threads that spin at OpenMP's barriers would take the cores from other exports.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ["GGML_NO_BACKTRACE"] = "1"  # So the last line before an abort names its cause.
    library = ctypes.CDLL(str(llama_cpp.library("llama")))
    declare(library, signatures)
    if not library.ggml_backend_reg_count():
        library.ggml_backend_load_all_from_path(bytes(llama_cpp.programs))
    for backend in [*map(library.ggml_backend_reg_get, range(library.ggml_backend_reg_count()))]:
        if library.ggml_backend_reg_name(backend) != b"CPU":
            library.ggml_backend_unload(backend)
    library.llama_backend_init()
    return library


def declare(library: Any, signatures: Mapping[str, tuple[Any, ...]]) -> None:
    """Gives ctypes the type of each named function's result, and then those of its arguments."""
    for name, (result, *arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments


def parse_struct(header: Path, name: str) -> type[ctypes.Structure]:
    """Returns a ctypes class for the C struct `name`, as a header such as llama.h declares it.

    The fields change from one build to the next, so they cannot be listed here. Raises Error if the
    struct is missing, or has a field of an unknown type.
    """
    source = re.sub(r"//.*", "", header.read_text("utf-8"))
    body = re.search(rf"struct {name} {{(.*?)}}", source, re.DOTALL)
    fields = []
    for kind, field in re.findall(r"\s*([^;]+?)\s*\b(\w+);", body[1] if body else ""):
        kind = " ".join(kind.split())
        known = (c_type for pattern, c_type in _FIELD_TYPES.items() if re.fullmatch(pattern, kind))
        fields.append((field, next(known, None)))
    if not fields or any(c_type is None for _, c_type in fields):
        raise Error(
            f"weightship cannot call this build of llama.cpp: it does not know its {name}.\n"
            f"Run `weightship setup gguf`, and unset {OWN_LLAMA_CPP}."
        )
    return type(name, (ctypes.Structure,), {"_fields_": fields})
