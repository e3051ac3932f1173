"""FP8 and MLX at 1.24B: weightship, beside llm-compressor's model-free route and mlx_lm.convert.

Each starts from the same merged model. Afterwards, llm-compressor's tensors are compared with ours.
It needs 10 GB in the folder.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from safetensors import safe_open

from benchmarks.release.measuring import sampled_memory
from benchmarks.whole_command import run

SCRIPTS = Path(__file__).with_name("release")
PRELUDE = "import sys; source, folder = sys.argv[1:]\n"
COMPRESS = """
from llmcompressor import model_free_ptq
ignore = ["lm_head", "re:.*embed_tokens"]
model_free_ptq(source, folder, scheme="FP8_DYNAMIC", ignore=ignore, device="cpu")
"""
CONVERT = "from mlx_lm import convert; convert(source, folder, quantize=True, q_bits=8)"
WRITE = """
from pathlib import Path
from weightship.recipe.targets import Mlx
from weightship.targets.compressed.target import CompressedTarget
from weightship.targets.mlx.target import MlxTarget
from weightship.targets.target import SavedModel
from weightship.tasks import load_checkpoint
model = load_checkpoint(source).release.model
{}.write(SavedModel(Path(source), model.tensors, model, "bench", None), Path(folder))
"""
RELEASE = (
    "import weightship; weightship.run({{'checkpoint': source, 'output': folder, {!r}: True}})"
)
CONTENDERS = {
    "llm-compressor, FP8": COMPRESS,
    "weightship, FP8 written and hashed": WRITE.format("CompressedTarget('fp8', None)"),
    "weightship, a release with FP8 and every check": RELEASE.format("compressed"),
    "mlx_lm.convert, 8 bits": CONVERT,
    "weightship, MLX written and hashed": WRITE.format("MlxTarget(Mlx())"),
    "weightship, a release with MLX and every check": RELEASE.format("mlx"),
}


def with_llm_compressor(folder: Path) -> Path:
    """It wants an older transformers, so it gets an environment of its own."""
    python = folder / "bin/python"
    if not python.exists():
        run(sys.executable, "-m", "venv", folder)
        run(python, "-m", "pip", "install", "--quiet", "llmcompressor==0.15.0", "torch==2.13.0")
    return python


def compare(theirs: Path, ours: Path) -> None:
    with safe_open(theirs, "pt") as one, safe_open(ours, "pt") as other:
        assert set(one.keys()) == set(other.keys())
        for leaf in ("weight_scale", "weight"):
            name = f"model.layers.0.mlp.up_proj.{leaf}"
            share = (one.get_tensor(name).float() == other.get_tensor(name).float()).float().mean()
            print(f"{name}: {share:.1%} of the values equal llm-compressor's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(".bench/1B"), help="default: .bench/1B")
    parser.add_argument("--only", default="", help="the rows whose label has this text")
    arguments = parser.parse_args()
    inputs = arguments.folder.resolve()
    run(sys.executable, "-P", SCRIPTS / "inputs.py", inputs, "1B", "single")
    print("| | Seconds | CPU seconds | Peak MB | Anonymous MB |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory(dir=inputs) as scratch:
        os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
        folders = [Path(scratch, str(number)) for number in range(len(CONTENDERS))]
        for (label, code), folder in zip(CONTENDERS.items(), folders, strict=True):
            if arguments.only not in label:
                continue
            is_peer = code == COMPRESS
            python = with_llm_compressor(inputs / "llm-compressor") if is_peer else sys.executable
            with sampled_memory() as peaks:
                timed = run(python, "-P", "-c", PRELUDE + code, inputs / "base", folder)
            print(
                f"| {label} | {timed.seconds:.0f} | {timed.cpu_seconds:.0f} "
                f"| {peaks['resident'] / 1e6:,.0f} | {peaks['anonymous'] / 1e6:,.0f} |",
                flush=True,
            )
        if all(folder.exists() for folder in folders[:2]):
            compare(*(folder / "model.safetensors" for folder in folders[:2]))


if __name__ == "__main__":
    main()
