"""Times what surrounds a release, at its real size, each beside a plain script that does the same.

The rows are the gate and ONNX at 1.24B, `diff --values` and `show --html` at 8B, and a tiny release
with and without Prefect. The inputs are those of `python -m benchmarks.release`.
"""

import argparse
import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.release.measuring import evict, measure
from benchmarks.release.workspace import SCRIPTS, Workspace
from benchmarks.whole_command import WEIGHTSHIP, run
from weightship.inference.chat import _PROBE_TURNS

Rows = Iterator[tuple[str, list]]

# As a trainer's own evaluation does it, but in float32 like the gate.
SCORE = """
import json, sys, torch, transformers
chats = [json.loads(line)["messages"] for line in open(sys.argv[1])]
for folder in sys.argv[2:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<|speech_end|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for first in range(0, len(chats), 8):
        eight = chats[first : first + 8]
        batch = tokenizer.apply_chat_template(eight, padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        with torch.no_grad():
            print(model(**batch, labels=labels).loss)
    del model
"""
COMPARE = """
import glob, sys, safetensors
a, b = (
    {name: file for path in glob.glob(f"{folder}/*.safetensors")
     for file in [safetensors.safe_open(path, "pt")] for name in file.keys()}
    for folder in sys.argv[1:]
)
for name in a:
    one, other = a[name].get_tensor(name).float(), b[name].get_tensor(name).float()
    print(name, (other - one).norm() / one.norm(), (other - one).abs().max())
"""


def release(workspace: Workspace, scratch: Path, name: str, **keys: object) -> list:
    """Writes a recipe whose output is the folder `name`, and returns the command that runs it."""
    recipe = {"checkpoint": str(workspace.checkpoint("single")), "output": name, **keys}
    (scratch / f"{name}.yaml").write_text(json.dumps(recipe))
    return [*WEIGHTSHIP, "run", scratch / f"{name}.yaml"]


def merge(workspace: Workspace, output: Path) -> list:
    """Returns the command with which PEFT merges the workspace's adapter into `output`."""
    inputs = workspace.inputs("single")
    folders = (inputs / "base", inputs / "adapter", output)
    return [sys.executable, "-P", SCRIPTS / "peers.py", "load_merge_save", *folders]


def gate(workspace: Workspace, scratch: Path, chats: int) -> Rows:
    """Scores a first release and its base on `chats` conversations of 30 to 90 words."""
    chance, words, dataset = (
        random.Random(0),
        " ".join(_PROBE_TURNS).split(),
        scratch / "chats.jsonl",
    )
    with dataset.open("w") as file:
        for _ in range(chats):
            texts = [" ".join(chance.choices(words, k=chance.randint(15, 45))) for _ in range(2)]
            turns = zip(("user", "assistant"), texts, strict=True)
            print(
                json.dumps({"messages": [{"role": r, "content": t} for r, t in turns]}), file=file
            )
    command = release(workspace, scratch, "gated", evaluate={"dataset": str(dataset)})
    # Random weights never end a reply, so the release is held, with the status 3.
    yield f"weightship, a release gated on {chats} chats", _allowing(3, *command, "--direct")
    yield "PEFT's merge", merge(workspace, scratch / "merged")
    models = (workspace.inputs("single") / "base", scratch / "merged")
    yield "then transformers scores both", [sys.executable, "-c", SCORE, dataset, *models]


def onnx(workspace: Workspace, scratch: Path, _: int) -> Rows:
    """Exports a decoder whose graph is larger than 2 GB."""
    yield "weightship, ONNX", [*release(workspace, scratch, "onnx", onnx=True), "--direct"]
    yield "PEFT's merge", merge(workspace, scratch / "merged")
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"]
    folders = ["-i", scratch / "merged", "-o", scratch / "built", "-c", scratch / "builder"]
    options = ["--extra_options", "hf_token=false"]
    yield "then onnxruntime-genai's builder", [*builder, *folders, *options]


def looking(workspace: Workspace, scratch: Path, _: int) -> Rows:
    """Compares a release with its base, and writes its report."""
    run(*release(workspace, scratch, "out"), "--direct")
    pair = (workspace.inputs("single") / "base", scratch / "out")
    yield "weightship diff --values", _allowing(1, *WEIGHTSHIP, "diff", *pair, "--values")
    yield "safetensors and torch, a tensor at a time", [sys.executable, "-c", COMPARE, *pair]
    yield "weightship show --html", [*WEIGHTSHIP, "show", pair[1], "--html", scratch / "r.html"]


def start_up(workspace: Workspace, scratch: Path, _: int) -> Rows:
    """Releases a model so small that only starting up counts."""
    run(*release(workspace, scratch, "first"))  # Prefect's database is made once.
    yield "weightship run --direct", [*release(workspace, scratch, "direct"), "--direct"]
    yield "weightship run, with its own Prefect server", release(workspace, scratch, "prefect")
    yield "PEFT's merge", merge(workspace, scratch / "merged")


def _allowing(status: int, *command: object) -> list:
    """Returns a command that runs `command`, and succeeds also if that ends with `status`."""
    return ["sh", "-c", f'"$@" || [ $? = {status} ]', "sh", *command]


PARTS = {"gate": (gate, "1B"), "onnx": (onnx, "1B"), "looking": (looking, "8B")}
PARTS |= {"start-up": (start_up, "tiny")}


def main() -> None:
    """Runs the parts that the command line names, and prints a row for each command."""
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(".bench"), help="default: .bench")
    parser.add_argument("--only", action="append", choices=PARTS, help="may be repeated")
    parser.add_argument("--chats", type=int, default=1000, help="for the gate (default: 1000)")
    parser.add_argument("--size", choices=("1B", "8B", "tiny"), help="for every part")
    arguments = parser.parse_args()
    print("| Size | | Seconds | CPU seconds | Anonymous MB |\n|---|---|--:|--:|--:|")
    for rows, size in (PARTS[name] for name in arguments.only or PARTS):
        workspace = Workspace(arguments.folder.expanduser().resolve(), arguments.size or size)
        workspace.build("single")
        with workspace.scratch() as scratch:
            for label, command in rows(workspace, scratch, arguments.chats):
                evict(workspace.inputs("single"))
                found, _ = measure(command, [scratch])
                print(
                    f"| {workspace.size} | {label} | {found['seconds']:.1f} "
                    f"| {found['cpu_seconds']:.0f} | {found['anonymous_megabytes']:,.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
