"""The formats: what a recipe says to get each, and how its own runtime runs it."""

import json
import os
import re
import socket
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import numpy as np
from safetensors.torch import load_file

from benchmarks.sweep.bases import Inputs, answer
from tests.support import families, vllm_server
from weightship.targets.gguf.installation import find_llama_cpp
from weightship.targets.gguf.servers import running_server
from weightship.targets.onnx.runtime import import_onnxruntime


class NoRuntime(Exception):
    """Only a runtime that the sweep does not have can run a folder."""


@dataclass(frozen=True)
class Format:
    """One format of a release.

    Attributes:
        section: The keys that a recipe needs for it.
        subfolder: Where it lies in the release.
        run: Returns the logits that the runtime gives for a folder and inputs.
        tolerance: The largest error, as a share of what the fine-tune changed.
        rounding: The usual relative error of a weight, and of an activation, taken together.
        has_towers: Whether it keeps the parts for pictures and sound. If not, they are not trained.
        libraries: What its workers import.
        lacks: Tells whether the runtime or its converter, with none of weightship's code, says that
            it does not have the model in a folder.
    """

    title: str
    section: dict
    subfolder: str
    run: Callable[[Path, Inputs], np.ndarray]
    tolerance: float
    rounding: float = 0
    has_towers: bool = True
    libraries: tuple[str, ...] = ()
    lacks: Callable[[Path], bool] = lambda folder: False


def in_transformers(folder: Path, inputs: Inputs) -> np.ndarray:
    """Runs a folder in transformers."""
    return answer(families.load(folder), inputs).numpy()


def in_compressed_tensors(folder: Path, inputs: Inputs) -> np.ndarray:
    """Runs an FP8 or int8 folder in transformers, which reads it with compressed-tensors.

    Raises NoRuntime if that fails on experts of a kind that only vLLM and SGLang read: those in
    int8, and those that were cut from a stack.
    """
    try:
        return in_transformers(folder, inputs)
    except Exception as error:
        names, plain = (load_file(each / "model.safetensors") for each in (folder, folder.parent))
        experts = {n.removesuffix("_scale") for n in names if ".experts." in n and "_scale" in n}
        if experts and (folder.name == "int8" or not experts <= plain.keys()):
            raise NoRuntime("transformers cannot load these experts; vLLM was not run.") from error
        raise


def in_llama_server(folder: Path, inputs: Inputs) -> np.ndarray:
    """Asks llama-server for the log-probability of every token, after each token of the text."""
    (file,) = (path for path in folder.glob("*.gguf") if not path.name.startswith("mmproj"))
    ids, rows = inputs["input_ids"][0].tolist(), []
    # Half a character for a reply would be answered with an error.
    request = {"n_predict": 1, "n_probs": 4096, "grammar": 'root ::= "a"'}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --offline --no-warmup --fit off -c 512 -np 1 -t 1"
    command = [find_llama_cpp().server, "--model", file, *options.split()]
    with (
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
        running_server(command, os.environ, client, "/health"),
    ):
        for end in range(len(ids)):
            reply = client.post("/completion", json=request | {"prompt": ids[: end + 1]})
            odds = reply.raise_for_status().json()["completion_probabilities"][0]["top_logprobs"]
            rows.append([each["logprob"] for each in sorted(odds, key=lambda each: each["id"])])
    return np.array([rows])


def in_mlx_lm(folder: Path, inputs: Inputs) -> np.ndarray:
    """Runs a folder in mlx-lm, with the cache that its generation has."""
    import mlx.core as mx
    import mlx_lm
    from mlx_lm.models.cache import make_prompt_cache

    model, _ = mlx_lm.load(str(folder))
    logits = model(mx.array(inputs["input_ids"].numpy()), cache=make_prompt_cache(model))
    return np.array(logits.astype(mx.float32))


def in_onnxruntime(folder: Path, inputs: Inputs) -> np.ndarray:
    """Runs a decoder in onnxruntime-genai, and any other graph in onnxruntime."""
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    if (folder / "genai_config.json").exists():
        genai = import_onnxruntime("onnxruntime_genai")
        model = genai.Model(str(folder))
        generator = genai.Generator(model, genai.GeneratorParams(model))
        generator.append_tokens(arrays["input_ids"][0].astype(np.int32))
        return generator.get_output("logits")
    session = import_onnxruntime().InferenceSession(folder / "model.onnx")
    ones = np.ones(next(iter(arrays.values())).shape[:2], np.int64)
    arrays = {"attention_mask": ones, "token_type_ids": 0 * ones} | arrays
    return session.run(None, {each.name: arrays[each.name] for each in session.get_inputs()})[0]


def genai_lacks(folder: Path) -> bool:
    """Tells whether onnxruntime-genai's stock builder says that it does not implement a decoder."""
    if not families.load(folder).can_generate():  # Any other model would be traced.
        return False
    script = import_onnxruntime("onnxruntime_genai.models.builder")
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (None, str(folder), scratch, "fp32", "cpu", f"{scratch}/cache")
        try:
            options = script.parse_extra_options(*arguments, ["hf_token=false"])
            script.create_model(*arguments, **options)
        except Exception as error:  # Any other failure is a fault that weightship might mend.
            return isinstance(error, NotImplementedError)
    return False


def vllm_lacks_fp8(folder: Path) -> bool:
    """Tells whether vLLM, told to build a model in FP8, has no place for its experts' biases."""
    if not vllm_server.is_built():
        return False
    numbers = {"num_bits": 8, "type": "float"}
    group = {
        "targets": ["Linear"],
        "weights": numbers | {"strategy": "channel"},
        "input_activations": numbers | {"strategy": "token", "dynamic": True},
    }
    fp8 = {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ["lm_head"]}
    overrides = json.dumps({"quantization_config": fp8 | {"config_groups": {"all": group}}})
    try:
        with vllm_server.serving(folder, "--hf-overrides", overrides):
            return False
    except vllm_server.Refused as log:  # Any other failure is a fault that weightship might mend.
        return bool(re.search(r"KeyError: .*\.w(13|2)_bias", str(log)))


def _compressed(scheme: str, tolerance: float, rounding: float) -> Format:
    """Describes FP8 or int8."""
    section, run = {"compressed": {"schemes": [scheme]}}, in_compressed_tensors
    libraries = ("compressed_tensors",)
    return Format(scheme, section, scheme, run, tolerance, rounding, libraries=libraries)


FORMATS = {
    "folder": Format("Folder", {}, "", in_transformers, 1e-3),
    "gguf": Format("GGUF", {"gguf": True}, "gguf", in_llama_server, 0.2, 0.008),
    "fp8": replace(_compressed("fp8", 0.5, 0.037), lacks=vllm_lacks_fp8),
    "int8": _compressed("int8", 0.2, 0.01),
    "mlx": Format("MLX", {"mlx": True}, "mlx", in_mlx_lm, 0.2, 0.006, has_towers=False),
    "onnx": Format(
        "ONNX",
        {"onnx": True},
        "onnx",
        in_onnxruntime,
        0.02,
        has_towers=False,
        libraries=("onnxscript",),
        lacks=genai_lacks,
    ),
}
