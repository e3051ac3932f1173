"""The floor and the other mergers, each ending with its output synced and hashed.

Usage: peers.py NAME BASE ADAPTER OUTPUT [TOKEN]...
"""

import hashlib
import importlib.util
import os
import sys
import time
import types
from pathlib import Path

CHUNK = 2**20
PAD_TO = 64


def floor(base: Path, adapter: Path, output: Path) -> None:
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
    _skip_init("axolotl.cli", "axolotl.cli.utils", "axolotl.utils")
    from axolotl.cli.utils.lora_merge import merge_lora_sharded_efficient

    merge_lora_sharded_efficient(base, adapter, output)
    _sync_and_hash(output)


def _load(base: Path, adapter: Path) -> tuple:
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
    for path in filter(Path.is_file, output.rglob("*")):
        with path.open("rb") as file:
            hashlib.file_digest(file, "sha256")
            os.fsync(file.fileno())


if __name__ == "__main__":
    merger = {f.__name__: f for f in (floor, load_merge_save, unsloth, axolotl)}[sys.argv[1]]
    merger(*map(Path, sys.argv[2:5]), *sys.argv[5:])
