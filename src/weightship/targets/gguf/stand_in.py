"""Writes stand-ins, Llamas of a few kilobytes, on which a server shows the prompts it builds.

Ollama shows a prompt only once it has copied and loaded a model. When it creates one, it chooses a
renderer, a parser and filters by the file's architecture. So it creates the model from a stand-in
that names the release's architecture. Only a Llama runs with so few tensors, so Ollama's copy of
the stand-in is then replaced by one that says it is a Llama. Both have the release's chat template,
which newer versions may prefer to the Modelfile's. To run the real file, the copy is replaced by a
link to that.
"""

import contextlib
import hashlib
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from weightship.checkpoints.formats.gguf_file import Header, read_header
from weightship.storage.files import LocalFile
from weightship.targets.gguf.headers import encode_header
from weightship.targets.gguf.jinja_template import TEMPLATE_KEY, TOOL_TEMPLATE_KEY
from weightship.targets.gguf.metadata import ADDS_BOS
from weightship.targets.gguf.modelfile import MODELFILE
from weightship.targets.gguf.servers import ollama_server

CONTEXT = 32768
ARCHITECTURE_KEY = "general.architecture"
_COPIED_KEYS = (TEMPLATE_KEY, TOOL_TEMPLATE_KEY, ADDS_BOS)
# llama.cpp also takes a rule for tokenizing from the name.
_TOKENIZING = ("tokenizer.", "general.name")
_ENDS = ("<s>", "</s>")
_WIDTH = 32
_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


@contextlib.contextmanager
def ollama_with_stand_in(
    program: Path, modelfile: str, metadata: Mapping[str, Any], tokenizer: Any
) -> Iterator[httpx.Client]:
    """Starts Ollama on the text of a Modelfile, with a stand-in for its files, and yields a client.

    `metadata` is that of the release's GGUF file.
    """
    settings = re.sub(r"\A(FROM .*\n)+", "", modelfile)
    copied = {key: metadata[key] for key in _COPIED_KEYS if key in metadata}
    ends = (tokenizer.bos_token or "<s>", tokenizer.eos_token or "</s>")
    with _created(program, settings, metadata[ARCHITECTURE_KEY], copied, ends) as (server, copy):
        write_stand_in(copy, "llama", copied, ends)
        yield server


@contextlib.contextmanager
def ollama_with_file(program: Path, modelfile: str, path: Path) -> Iterator[httpx.Client]:
    """Starts Ollama on the text of a Modelfile whose first FROM is `path`, and yields a client.

    Ollama's copy of a stand-in is replaced by a link to the file, which saves copying and hashing
    that. A projector file beside it is copied.
    """
    metadata = read_header(LocalFile(path)).metadata
    copied = {key: metadata[key] for key in _COPIED_KEYS if key in metadata}
    settings = modelfile.partition("\n")[2]
    with _created(
        program, settings, metadata[ARCHITECTURE_KEY], copied, beside=path.parent.glob("*.gguf")
    ) as (server, copy):
        copy.unlink()
        copy.symlink_to(path.absolute())
        yield server


@contextlib.contextmanager
def _created(
    program: Path,
    settings: str,
    architecture: str,
    entries: Mapping[str, Any],
    ends: tuple[str, str] = _ENDS,
    beside: Iterable[Path] = (),
) -> Iterator[tuple[httpx.Client, Path]]:
    """Has Ollama create a model from a stand-in, and yields a client and Ollama's copy of that.

    `settings` is a Modelfile without its first line, which may name the files `beside`. The other
    arguments are those of `write_stand_in`.
    """
    with tempfile.TemporaryDirectory(prefix="weightship-") as scratch:
        folder = Path(scratch)
        for path in beside:
            (folder / path.name).symlink_to(path.absolute())
        write_stand_in(folder / "stand-in.gguf", architecture, entries, ends)
        (folder / MODELFILE).write_text(f"FROM ./stand-in.gguf\n{settings}", "utf-8")
        with ollama_server(program, folder / MODELFILE, folder) as server:
            digest = hashlib.sha256((folder / "stand-in.gguf").read_bytes()).hexdigest()
            yield server, next(folder.glob(f"*/.ollama/models/blobs/sha256-{digest}"))


def write_with_tokenizer(path: Path, source: Header) -> None:
    """Writes a stand-in that has the tokenizer and chat template of the GGUF file `source`."""
    write_stand_in(path)
    plain = read_header(LocalFile(path))
    entries = {key: each for key, each in plain.entries.items() if not key.startswith(_TOKENIZING)}
    entries |= {key: each for key, each in source.entries.items() if key.startswith(_TOKENIZING)}
    tensors, size = {}, 0
    rows = source.metadata["tokenizer.ggml.tokens"].length
    for name, tensor in plain.tensors.items():
        shape = (rows, _WIDTH) if name == "token_embd.weight" else tensor.shape
        tensors[name] = replace(tensor, shape=shape, offset=size)
        size += tensors[name].nbytes
    with path.open("wb") as file:
        file.truncate(file.write(encode_header(entries, tensors, plain.alignment)) + size)


def write_stand_in(
    path: Path,
    architecture: str = "llama",
    entries: Mapping[str, Any] = {},
    ends: tuple[str, str] = _ENDS,
) -> None:
    """Writes a one-layer Llama of zeros as a GGUF file that claims to be of `architecture`.

    `entries` are further metadata, and `ends` are the texts of the BOS and EOS tokens.
    """
    import gguf

    special = list(dict.fromkeys(["<unk>", *ends]))
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256))]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(1)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([gguf.TokenType.CONTROL] * len(special) + [gguf.TokenType.BYTE] * 256)
    writer.add_bos_token_id(special.index(ends[0]))
    writer.add_eos_token_id(special.index(ends[1]))
    for key, value in entries.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    shapes: dict[str, tuple[int, ...]] = {"token_embd": (len(tokens), _WIDTH)}
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (_WIDTH,))
    shapes |= {f"blk.0.{name}": (_WIDTH, _WIDTH) for name in _MATRICES}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
