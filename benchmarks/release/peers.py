"""The floor, the other mergers, and each format's own tool. Each syncs and hashes its output.

Usage: peers.py MERGER BASE ADAPTER OUTPUT [TOKEN]...
       peers.py TOOL SOURCE OUTPUT [OPTION]...
"""

import hashlib
import importlib.util
import os
import runpy
import subprocess
import sys
import time
import types
from pathlib import Path

CHUNK = 2**20
PAD_TO = 64
GGUF = "model.gguf"


def floor(base: Path, adapter: Path, output: Path) -> None:
    """Copies the base, which is the least that any release has to do."""
    output.mkdir()
    buffer = memoryview(bytearray(CHUNK))
    for path in base.iterdir():
        digest = hashlib.sha256()
        with path.open("rb", buffering=0) as source, (output / path.name).open("wb") as copy:
            while size := source.readinto(buffer):
                digest.update(buffer[:size])
                copy.write(buffer[:size])
            copy.flush()
            os.fsync(copy.fileno())


def load_merge_save(base: Path, adapter: Path, output: Path, *tokens: str) -> None:
    """Merges as PEFT's documentation does, and then adds any `tokens`."""
    model, tokenizer = _load(base, adapter)
    model = model.merge_and_unload()
    if tokens:
        tokenizer.add_tokens(list(tokens))
        padding = range(len(tokenizer), -(-len(tokenizer) // PAD_TO) * PAD_TO)
        tokenizer.add_tokens([f"<|pad_token_{index}|>" for index in padding])
        model.resize_token_embeddings(len(tokenizer))
    tokenizer.save_pretrained(output)
    model.save_pretrained(output)
    _sync_and_hash(output)


def unsloth(base: Path, adapter: Path, output: Path) -> None:
    """Merges with unsloth-zoo, which rewrites a copy of the base's files."""
    os.environ["UNSLOTH_FORCE_CPU"] = "1"
    os.chdir(output.parent)  # It writes a cache into the working folder.
    _skip_init("unsloth_zoo", "unsloth_zoo.temporary_patches")
    from unsloth_zoo.saving_utils import merge_and_overwrite_lora

    model, tokenizer = _load(base, adapter)
    start = time.perf_counter()
    merge_and_overwrite_lora(lambda name, **_: name, model, tokenizer, str(output))
    _sync_and_hash(output)
    # Its users have just trained the model, so they pay for neither the imports nor the load.
    print(f"\nseconds once loaded: {time.perf_counter() - start}")


def axolotl(base: Path, adapter: Path, output: Path) -> None:
    """Merges with axolotl, a shard at a time."""
    _skip_init("axolotl.cli", "axolotl.cli.utils", "axolotl.utils")
    from axolotl.cli.utils.lora_merge import merge_lora_sharded_efficient

    merge_lora_sharded_efficient(base, adapter, output)
    _sync_and_hash(output)


def llm_compressor(source: Path, output: Path, scheme: str) -> None:
    """Quantises by llm-compressor's route that never loads the model."""
    from llmcompressor import model_free_ptq

    ignore = ["lm_head", "re:.*embed_tokens", "re:.*mlp.gate$"]
    model_free_ptq(source, output, scheme=scheme, ignore=ignore, device="cpu")
    _sync_and_hash(output)


def mlx_convert(source: Path, output: Path) -> None:
    """Quantises to 8 bits with mlx-lm."""
    from mlx_lm import convert

    convert(str(source), str(output), quantize=True, q_bits=8)
    _sync_and_hash(output)


def gguf_convert(source: Path, output: Path, file_type: str, script: str) -> None:
    """Runs llama.cpp's converter. An F16 file is only llama-quantize's input, so is not hashed."""
    folder = Path(script).parent
    sys.path[:0] = [str(folder), str(folder / "gguf-py")]
    import conversion

    # The converter knows a tokenizer by a fingerprint, and the benchmark's is made up.
    conversion.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    output.mkdir()
    sys.argv = [script, str(source), "--outtype", file_type, "--outfile", str(output / GGUF)]
    runpy.run_path(script, run_name="__main__")
    if file_type != "f16":
        _sync_and_hash(output)


def llama_quantize(source: Path, output: Path, file_type: str, program: str) -> None:
    """Runs llama-quantize on the converter's file."""
    output.mkdir()
    subprocess.run([program, source / GGUF, output / GGUF, file_type], check=True)
    _sync_and_hash(output)


def _load(base: Path, adapter: Path) -> tuple:
    """Loads the adapted model and its tokenizer."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(base, dtype="auto")
    return PeftModel.from_pretrained(model, adapter), AutoTokenizer.from_pretrained(base)


def _skip_init(*packages: str) -> None:
    """Registers packages without running their __init__, which imports a GPU training stack."""
    for name in packages:
        package = types.ModuleType(name)
        package.__spec__ = importlib.util.find_spec(name)
        package.__path__ = package.__spec__.submodule_search_locations
        sys.modules[name] = package


def _sync_and_hash(output: Path) -> None:
    """Does for a folder what weightship does for every release."""
    for path in filter(Path.is_file, output.rglob("*")):
        with path.open("rb") as file:
            hashlib.file_digest(file, "sha256")
            os.fsync(file.fileno())


if __name__ == "__main__":
    mergers = (floor, load_merge_save, unsloth, axolotl)
    tools = (llm_compressor, mlx_convert, gguf_convert, llama_quantize)
    function = {each.__name__: each for each in (*mergers, *tools)}[sys.argv[1]]
    options_at = 5 if function in mergers else 4
    function(*map(Path, sys.argv[2:options_at]), *sys.argv[options_at:])
