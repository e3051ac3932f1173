"""Times `weightship inspect` against a script that lists tensors through safetensors and torch."""

import argparse
import json
import os
import re
import sys
import tempfile
from pathlib import Path

from whole_command import WEIGHTSHIP, median, run

from weightship.checkpoints.formats.safetensors_file import encode_header
from weightship.storage.files import MemoryFile
from weightship.tensors.lazy import Stored

TARGET = 5
_LAYER = {
    "input_layernorm": (2048,),
    "post_attention_layernorm": (2048,),
    **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (2048, 2048)),
    **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (512, 2048)),
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (8192, 2048)),
    "mlp.down_proj": (2048, 8192),
}


def write_model(folder: Path) -> Path:
    """Llama-3.2-1B's shapes (1.24B elements) in a sparse file; neither side reads the values."""
    shapes = {"embed_tokens": (128256, 2048), "norm": (2048,)}
    shapes |= {f"layers.{n}.{name}": shape for n in range(16) for name, shape in _LAYER.items()}
    nowhere = MemoryFile("", b"")
    tensors = {f"model.{n}.weight": Stored(s, "bfloat16", nowhere, 0) for n, s in shapes.items()}
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(encode_header(tensors)) + sum(t.nbytes for t in tensors.values()))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", help="list_tensors.py")
    parser.add_argument("--model", help="a safetensors folder (default: one of 1.24B elements)")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    os.environ.pop("MODEL_PATH", None)  # The script prefers it to its argument.
    with tempfile.TemporaryDirectory() as scratch:
        model = arguments.model or write_model(Path(scratch))
        commands = (sys.executable, arguments.script, "-m", model), (*WEIGHTSHIP, "inspect", model)
        pairs = [[run(*command) for command in commands] for _ in range(arguments.repeats)]
        listed = json.loads(run(*commands[1], "--json").output)["tensors"]
    theirs, ours = map(median, zip(*pairs, strict=True))
    if {t["name"] for t in listed} != set(re.findall(r"^- (\S+) :", theirs.output, re.MULTILINE)):
        sys.exit("The two list different tensors.")
    ratio = theirs.seconds / ours.seconds
    print(f"script      {theirs}\nweightship  {ours}")
    print(f"{ratio:.1f} times as fast (medians of {arguments.repeats}; the target is {TARGET})")
    sys.exit(ratio < TARGET)


if __name__ == "__main__":
    main()
