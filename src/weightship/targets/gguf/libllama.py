"""Runs a GGUF file in llama.cpp's library, on the CPU. Only the library gives every logit.

It aborts on a file that it dislikes, so call it in a process of its own.
"""

import contextlib
import ctypes
import re
from collections.abc import Iterator, Sequence
from ctypes import c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from weightship.errors import CheckFailed, Error
from weightship.targets.gguf.installation import OWN_LLAMA_CPP, LlamaCpp

_BATCH = 128
_FLOAT32, _NO_FLASH_ATTENTION, _LOG_ERROR = 0, 0, 4
_FIELD_TYPES = {
    r".*\*.*|.*callback": c_void_p,
    r"enum \w+|u?int32_t": c_int32,
    "bool": c_bool,
    "float": c_float,
    "size_t": c_size_t,
}
_Logger = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)
_Observer = ctypes.CFUNCTYPE(c_bool, c_void_p, c_bool, c_void_p)
# The operations that take float16. Each gives a contiguous tensor of float32.
_PRODUCTS = (b"MUL_MAT", b"MUL_MAT_ID", b"FLASH_ATTN_EXT")


class Running:
    """A loaded model, and what it has been fed.

    Attributes:
        overflows: The names of the products that were not finite, if it runs `as_served`.
    """

    def __init__(self, library: Any, model: int, context: int, overflows: list[str]) -> None:
        self._library, self._context, self.overflows = library, context, overflows
        self._vocabulary = library.llama_model_get_vocab(model)
        self.tokens: int = library.llama_vocab_n_tokens(self._vocabulary)

    def stops(self) -> set[int]:
        ends = self._library.llama_vocab_is_eog
        return {index for index in range(self.tokens) if ends(self._vocabulary, index)}

    def forget(self) -> None:
        self._library.llama_memory_clear(self._library.llama_get_memory(self._context), True)

    def feed(self, ids: Sequence[int], *, skip: int = 0) -> Iterator[np.ndarray]:
        """The logits after each token but the first `skip`."""
        for start in range(0, len(ids), _BATCH):
            part = np.array(ids[start : start + _BATCH], np.int32)
            wanted = np.arange(start, start + len(part)) >= skip
            batch = self._library.llama_batch_get_one(part.ctypes.data, len(part))
            batch.logits = wanted.ctypes.data
            if self._library.llama_decode(self._context, batch):
                raise CheckFailed(f"llama.cpp cannot run the file, which has {self.tokens} tokens.")
            for place in np.flatnonzero(wanted).tolist():
                row = self._library.llama_get_logits_ith(self._context, place)
                yield np.ctypeslib.as_array(row, (self.tokens,)).copy()


@contextlib.contextmanager
def running(
    llama_cpp: LlamaCpp,
    path: Path,
    *,
    length: int,
    threads: int,
    with_blas: bool = False,
    as_served: bool = False,
) -> Iterator[Running]:
    """Loads the file. Once a process has run a file without BLAS, it has none.

    With `as_served`, the cache and the attention are llama.cpp's defaults instead of float32, and
    a pass ends at the first product that is not finite.
    """
    library, errors = _load(llama_cpp, with_blas), []
    overflows: list[str] = []

    @_Observer
    def observe(tensor: int, is_asking: bool, _: object) -> bool:
        """Says whether the tensor is wanted, and once it is computed, whether to go on."""
        if is_asking:
            return library.ggml_op_desc(tensor) in _PRODUCTS and library.ggml_nelements(tensor) > 0
        shape = (library.ggml_nelements(tensor),)
        if not np.isfinite(np.ctypeslib.as_array(library.ggml_get_data(tensor), shape)).all():
            overflows.append(library.ggml_get_name(tensor).decode(errors="replace"))
        return not overflows

    @_Logger
    def log(level: int, text: bytes, _: object) -> None:
        if level == _LOG_ERROR:
            errors.append(text.decode(errors="replace").strip())

    def loaded(pointer: int | None) -> int:
        if not pointer:
            raise CheckFailed(f"llama.cpp cannot load {path.name}: {next(iter(errors), '')}")
        return pointer

    with contextlib.ExitStack() as stack:
        library.llama_log_set(log, None)
        stack.callback(library.llama_log_set, None, None)
        options = library.llama_model_default_params()
        options.use_extra_bufts = False  # It would copy the mapped weights, to rearrange them.
        model = loaded(library.llama_model_load_from_file(bytes(path), options))
        stack.callback(library.llama_model_free, model)
        options = library.llama_context_default_params()
        options.n_ctx, options.n_batch, options.n_ubatch = length, _BATCH, _BATCH
        options.n_threads = options.n_threads_batch = threads
        if as_served:
            options.cb_eval = ctypes.cast(observe, c_void_p)
        else:
            options.type_k = options.type_v = _FLOAT32
            options.flash_attn_type = _NO_FLASH_ATTENTION
        context = loaded(library.llama_init_from_model(model, options))
        stack.callback(library.llama_free, context)
        yield Running(library, model, context, overflows)


def _load(llama_cpp: LlamaCpp, with_blas: bool) -> Any:
    header = re.sub(r"//.*", "", llama_cpp.header.read_text("utf-8"))
    model, context, batch = (
        _structure(header, f"llama_{name}") for name in ("model_params", "context_params", "batch")
    )
    signatures: dict[str, tuple[Any, ...]] = {  # The result, then the arguments.
        "ggml_backend_reg_count": (c_size_t,),
        "ggml_backend_reg_get": (c_void_p, c_size_t),
        "ggml_backend_reg_name": (c_char_p, c_void_p),
        "ggml_backend_unload": (None, c_void_p),
        "ggml_get_data": (ctypes.POINTER(c_float), c_void_p),
        "ggml_get_name": (c_char_p, c_void_p),
        "ggml_nelements": (c_int64, c_void_p),
        "ggml_op_desc": (c_char_p, c_void_p),
        "llama_model_default_params": (model,),
        "llama_model_load_from_file": (c_void_p, c_char_p, model),
        "llama_model_free": (None, c_void_p),
        "llama_model_get_vocab": (c_void_p, c_void_p),
        "llama_vocab_n_tokens": (c_int32, c_void_p),
        "llama_vocab_is_eog": (c_bool, c_void_p, c_int32),
        "llama_context_default_params": (context,),
        "llama_init_from_model": (c_void_p, c_void_p, context),
        "llama_free": (None, c_void_p),
        "llama_get_memory": (c_void_p, c_void_p),
        "llama_memory_clear": (None, c_void_p, c_bool),
        "llama_batch_get_one": (batch, c_void_p, c_int32),
        "llama_decode": (c_int32, c_void_p, batch),
        "llama_get_logits_ith": (ctypes.POINTER(c_float), c_void_p, c_int32),
    }
    library = ctypes.CDLL(str(llama_cpp.library("llama")))
    for name, (result, *arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    if not library.ggml_backend_reg_count():
        library.ggml_backend_load_all_from_path(bytes(llama_cpp.programs))
    kept = (b"CPU", b"BLAS") if with_blas else (b"CPU",)  # A GPU rounds in its own way.
    for backend in [*map(library.ggml_backend_reg_get, range(library.ggml_backend_reg_count()))]:
        if library.ggml_backend_reg_name(backend) not in kept:
            library.ggml_backend_unload(backend)
    library.llama_backend_init()
    return library


def _structure(header: str, name: str) -> type[ctypes.Structure]:
    """As this installation's llama.h has it: the fields change from one build to the next."""
    body = re.search(rf"struct {name} {{(.*?)}}", header, re.DOTALL)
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
