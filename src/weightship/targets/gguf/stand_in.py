"""Runs a Modelfile in Ollama with a few kilobytes of weights, to see the prompts that it renders.

Ollama shows a prompt only once it has copied and loaded a model. When it creates one, it chooses a
renderer, a parser and filters by the file's architecture. So it creates the model from a stand-in
that names the release's architecture. Only a Llama runs with so few tensors, so Ollama's copy of
the stand-in is then replaced by one that says it is a Llama. Both have the release's chat template,
which newer versions may prefer to the Modelfile's.
"""

import contextlib
import hashlib
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from weightship.targets.gguf.jinja_template import TEMPLATE_KEY, TOOL_TEMPLATE_KEY
from weightship.targets.gguf.modelfile import MODELFILE
from weightship.targets.gguf.servers import ollama_server

CONTEXT = 32768
ARCHITECTURE_KEY = "general.architecture"
_COPIED_KEYS = (TEMPLATE_KEY, TOOL_TEMPLATE_KEY, "tokenizer.ggml.add_bos_token")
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
    with tempfile.TemporaryDirectory(prefix="weightship-") as scratch:
        folder = Path(scratch)
        write_stand_in(folder / "stand-in.gguf", metadata[ARCHITECTURE_KEY], copied, ends)
        (folder / MODELFILE).write_text(f"FROM ./stand-in.gguf\n{settings}", "utf-8")
        with ollama_server(program, folder / MODELFILE, folder) as server:
            digest = hashlib.sha256((folder / "stand-in.gguf").read_bytes()).hexdigest()
            for copy in folder.glob(f"*/.ollama/models/blobs/sha256-{digest}"):
                write_stand_in(copy, "llama", copied, ends)
            yield server


def write_stand_in(
    path: Path,
    architecture: str = "llama",
    entries: Mapping[str, Any] = {},
    ends: tuple[str, str] = ("<s>", "</s>"),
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
