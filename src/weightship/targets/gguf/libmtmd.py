"""Shows the tokens of a prompt with a picture, through llama.cpp's library for pictures.

llama-server builds its prompts with that library, but tells only how long they are. The library
aborts on a file that it dislikes, so use this module in a worker process.
"""

import contextlib
import ctypes
import itertools
from collections.abc import Iterator, Sequence
from ctypes import POINTER, byref, c_char_p, c_int32, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

from weightship.errors import CheckFailed
from weightship.targets.gguf.installation import LlamaCpp
from weightship.targets.gguf.libllama import Logger, declare, load_model, parse_struct

MARKER = "<__media__>"  # The library's default for where a prompt has its picture.

# A prompt's token ids, with None at each place that the projector fills.
Tokens = list[int | None]


def tokenize_with_picture(
    llama_cpp: LlamaCpp,
    model: Path,
    projector: Path,
    prompt: str,
    sizes: Sequence[tuple[int, int]],
    options: Sequence[str],
) -> list[Tokens]:
    """Returns the tokens of `prompt`, for a picture of each width and height in `sizes`.

    No weights are run. Raises CheckFailed if llama.cpp cannot load the files or place the picture.

    Args:
        options: llama-server's options, of which the limits on a picture's tokens count here.
    """
    with load_model(llama_cpp, model, length=1, threads=1) as loaded:
        library, text_type = _load_library(llama_cpp)
        silent = Logger(lambda *_: None)
        library.mtmd_log_set(silent, None)
        settings = library.mtmd_context_params_default()
        settings.use_gpu = settings.warmup = False
        following = dict(itertools.pairwise(options))
        settings.image_min_tokens = int(following.get("--image-min-tokens", -1))
        settings.image_max_tokens = int(following.get("--image-max-tokens", -1))
        if not (context := library.mtmd_init_from_file(bytes(projector), loaded.handle, settings)):
            raise CheckFailed(f"llama.cpp cannot load {projector.name}.")
        encoded = ctypes.create_string_buffer(prompt.encode())
        text = text_type(text=ctypes.addressof(encoded), add_special=True, parse_special=True)
        text.text_len = len(encoded.value)  # Older builds lack this field, and do not see it.
        try:
            return [list(_tokenize(library, context, text, *size)) for size in sizes]
        finally:
            library.mtmd_free(context)


def _tokenize(
    library: Any, context: int, text: Any, width: int, height: int
) -> Iterator[int | None]:
    """Yields the tokens of the prompt `text`, with a black picture of this size."""
    with contextlib.ExitStack() as stack:
        bitmap = library.mtmd_bitmap_init(width, height, bytes(3 * width * height))
        stack.callback(library.mtmd_bitmap_free, bitmap)
        chunks = library.mtmd_input_chunks_init()
        stack.callback(library.mtmd_input_chunks_free, chunks)
        if library.mtmd_tokenize(context, chunks, byref(text), byref(c_void_p(bitmap)), 1):
            raise CheckFailed("llama.cpp cannot put a picture into the chat template's prompt.")
        for index in range(library.mtmd_input_chunks_size(chunks)):
            chunk = library.mtmd_input_chunks_get(chunks, index)
            count = library.mtmd_input_chunk_get_n_tokens(chunk)
            ids = library.mtmd_input_chunk_get_tokens_text(chunk, byref(c_size_t()))
            yield from ids[:count] if ids else [None] * count


def _load_library(llama_cpp: LlamaCpp) -> tuple[Any, type[ctypes.Structure]]:
    """Loads libmtmd with ctypes, and returns it with the struct in which it takes a prompt."""
    settings = parse_struct(llama_cpp.mtmd_header, "mtmd_context_params")
    library = ctypes.CDLL(str(llama_cpp.library("mtmd")))
    signatures: dict[str, tuple[Any, ...]] = {
        "mtmd_context_params_default": (settings,),
        "mtmd_init_from_file": (c_void_p, c_char_p, c_void_p, settings),
        "mtmd_free": (None, c_void_p),
        "mtmd_bitmap_init": (c_void_p, c_uint32, c_uint32, c_char_p),
        "mtmd_bitmap_free": (None, c_void_p),
        "mtmd_tokenize": (c_int32, c_void_p, c_void_p, c_void_p, c_void_p, c_size_t),
        "mtmd_input_chunks_init": (c_void_p,),
        "mtmd_input_chunks_free": (None, c_void_p),
        "mtmd_input_chunks_size": (c_size_t, c_void_p),
        "mtmd_input_chunks_get": (c_void_p, c_void_p, c_size_t),
        "mtmd_input_chunk_get_n_tokens": (c_size_t, c_void_p),
        "mtmd_input_chunk_get_tokens_text": (POINTER(c_int32), c_void_p, c_void_p),
    }
    declare(library, signatures)
    return library, parse_struct(llama_cpp.mtmd_header, "mtmd_input_text")
