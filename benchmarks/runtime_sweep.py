"""Releases each tiny architecture for fp8, mlx and onnx, and runs the folder in its runtime.

    python -m benchmarks.runtime_sweep [MODEL_TYPE ...]

The judge is the live, unmerged model. Exits 1 if a release is wrong.
"""

import collections
import contextlib
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers

import weightship
from benchmarks.architectures import KINDS, SIZES, adapt_everything, tiny_model
from weightship.targets.onnx.runtime import import_onnxruntime

SECTIONS = {"fp8": {"compressed": True}, "mlx": {"mlx": {"bits": "none"}}, "onnx": {"onnx": True}}
# Of what the adapter changed. FP8 keeps three bits of each weight and activation.
TOLERANCES = {"fp8": 0.5, "mlx": 0.02, "onnx": 0.02}

_STARTING_WORKERS = (
    "compressed.outputs_check",
    "mlx.target",
    "mlx.windows",
    "onnx.target",
)
_WIDER = {keys: 2 * size for keys, size in SIZES.items() if {"hidden_size", "head_dim"} & {*keys}}


def letters() -> transformers.PreTrainedTokenizerFast:
    """A tokenizer that fits the tiny models' 128 rows."""
    tokens = ["<pad>", "<s>", "</s>", *map(chr, range(33, 127))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({t: n for n, t in enumerate(tokens)}, []))
    roles = dict(zip(("pad_token", "bos_token", "eos_token"), tokens, strict=False))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def inputs_for(model: transformers.PreTrainedModel) -> dict[str, torch.Tensor]:
    draw, name = torch.Generator().manual_seed(3), model.main_input_name
    if name == "input_ids":
        return {name: torch.randint(3, 100, (1, 21), generator=draw)}
    shapes = {"input_values": (4000,), "input_features": (40, 80), "pixel_values": (3, 16, 16)}
    return {name: torch.randn(1, *shapes[name], generator=draw)}


def run_folder(folder: Path, kind: type, inputs: dict[str, torch.Tensor]) -> np.ndarray:
    (main,) = inputs.values()
    if folder.name == "fp8":
        return kind.from_pretrained(folder, dtype=torch.float32)(**inputs).logits.numpy()
    if folder.name == "mlx":
        import mlx.core as mx
        from mlx_lm.utils import load_model

        return np.array(load_model(folder)[0](mx.array(main.numpy())))
    if (folder / "genai_config.json").exists():
        genai = import_onnxruntime("onnxruntime_genai")
        model = genai.Model(str(folder))
        generator = genai.Generator(model, genai.GeneratorParams(model))
        generator.append_tokens(main[0].numpy().astype(np.int32))
        return generator.get_output("logits")
    session = import_onnxruntime().InferenceSession(folder / "model.onnx")
    ones = np.ones(main.shape[:2], np.int64)
    known = {"attention_mask": ones, "token_type_ids": 0 * ones, next(iter(inputs)): main.numpy()}
    return session.run(None, {each.name: known[each.name] for each in session.get_inputs()})[0]


def verdict(model_type: str, target: str, folder: Path) -> str:
    # onnxruntime's attention wants heads of 16.
    is_built = target == "onnx" and KINDS[model_type] == "CausalLM"
    with mock.patch.dict(SIZES, _WIDER if is_built else {}):
        built = tiny_model(model_type)
    built.save_pretrained(folder / "base")
    if built.main_input_name == "input_ids":
        letters().save_pretrained(folder / "base")
    live = adapt_everything(type(built).from_pretrained(folder / "base"))
    live.save_pretrained(folder / "adapter", save_embedding_layers=False)
    recipe = {"checkpoint": folder / "adapter", "output": folder / "out", **SECTIONS[target]}
    try:
        weightship.run(recipe | {"verify": {"behaviour": False}})
    except weightship.Error as error:
        return f"refused: {' '.join(str(error).split())}"
    inputs = inputs_for(built)
    with torch.no_grad():
        before, expected = (each(**inputs).logits.numpy() for each in (built, live))
        found = run_folder(folder / "out" / target, type(built), inputs)
    share = np.linalg.norm(found - expected) / np.linalg.norm(before - expected)
    return "right" if share < TOLERANCES[target] else f"WRONG: off by {share:.0%} of the update"


def main() -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model_types = sys.argv[1:] or KINDS  # The builder of onnxruntime-genai replaces sys.argv.
    # Workers would spend most of the time on imports.
    for module in _STARTING_WORKERS:
        worker = f"weightship.targets.{module}.run_isolated"
        mock.patch(worker, lambda function, *arguments, **_: function(*arguments)).start()
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    for model_type in model_types:
        for target in SECTIONS:
            with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
                found = verdict(model_type, target, Path(folder))
            counts[target, found.partition(":")[0]] += 1
            print(f"| `{model_type}` | {target} | {found} |", flush=True)
    for (target, found), count in sorted(counts.items()):
        print(f"{target}: {count} {found}")
    return int(any(found == "WRONG" for _, found in counts))


if __name__ == "__main__":
    sys.exit(main())
