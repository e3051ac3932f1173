"""Builds a text decoder's graph with onnxruntime-genai, and runs it.

Call `build` and `compute_logits` in a worker process, through `run_isolated`.
"""

import json
import os
import runpy
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from weightship.errors import CheckFailed, InputError, first_line
from weightship.targets.onnx.runtime import GRAPH, import_onnxruntime

SETTINGS = "genai_config.json"


def is_supported(class_name: str) -> bool:
    """Tells whether onnxruntime-genai can build this transformers class as a single graph.

    Its builder script has no list of architectures, so the script's text is searched for the name.
    A class that does not end in `ForCausalLM` gives False, since it would need a second graph.
    """
    is_named = f'architectures[0] == "{class_name}"' in _builder_path().read_text("utf-8")
    return is_named and class_name.endswith("ForCausalLM")


def build(source: Path, folder: Path, stops: list[int]) -> None:
    """Exports the text decoder in `source` to float32 ONNX in `folder`, with onnxruntime-genai.

    Only the graph, its weights and genai_config.json are left in `folder`. Generation ends at the
    token ids in `stops`, if there are any. This replaces `sys.argv`, since the builder is a script.
    Raises InputError if the builder fails.
    """
    os.environ["HF_HUB_OFFLINE"] = "1"
    import_onnxruntime("onnxruntime_genai")
    with tempfile.TemporaryDirectory(prefix="weightship-") as cache:
        sys.argv[1:] = [
            "-i",
            str(source),
            "-o",
            str(folder),
            "-p",
            "fp32",
            "-e",
            "cpu",
            "-c",
            cache,
        ]
        sys.argv += ["--extra_options", "hf_token=false"]
        try:
            runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
        except Exception as error:  # The builder raises anything for a setting that it lacks.
            raise InputError(f"onnxruntime-genai cannot build it: {first_line(error)}") from None
        finally:
            Path(cache).mkdir(exist_ok=True)  # The builder removes an empty cache folder.
    # The builder saved the tokenizer anew. The release's own files are copied in its place later.
    for path in folder.iterdir():
        if not path.name.startswith((GRAPH, SETTINGS)):
            path.unlink()
    settings = json.loads((folder / SETTINGS).read_bytes())
    settings["model"] |= {"eos_token_id": stops} if stops else {}
    (folder / SETTINGS).write_text(json.dumps(settings, indent=2) + "\n")


def compute_logits(folder: Path, ids: list[int]) -> np.ndarray:
    """Runs the folder in onnxruntime-genai, and returns a row of logits for each token id.

    The last token goes in on its own, so that the key-value cache is tested too. Raises CheckFailed
    if the folder does not run.
    """
    genai = import_onnxruntime("onnxruntime_genai")
    settings = json.loads((folder / SETTINGS).read_bytes())["model"]
    # The cache has to hold a whole sliding window, but the full context could take many gigabytes.
    window = settings["decoder"].get("sliding_window", {}).get("window_size", 0)
    try:
        model = genai.Model(str(folder))
        options = genai.GeneratorParams(model)
        options.set_search_options(
            max_length=max(len(ids) + 1, min(window, settings["context_length"]))
        )
        generator, rows = genai.Generator(model, options), []
        for part in (ids[:-1], ids[-1:]):
            generator.append_tokens(np.array(part, np.int32))
            rows.append(generator.get_output("logits")[0])
    except RuntimeError as error:
        raise CheckFailed(f"onnxruntime-genai cannot run onnx/: {first_line(error)}") from None
    return np.concatenate(rows)


def _builder_path() -> Path:
    """Returns the path of onnxruntime-genai's builder script, without importing the library."""
    spec = find_spec("onnxruntime_genai")
    assert spec and spec.origin
    return Path(spec.origin).with_name("models") / "builder.py"
