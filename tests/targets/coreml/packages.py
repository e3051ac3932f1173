"""Small real packages and bundles, made with coremltools' own builder, and ways to spoil them."""

import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from weightship.targets.coreml.graph import Model
from weightship.targets.coreml.toolkit import load_coremltools

ct = load_coremltools()
mb = ct.converters.mil.Builder
types = ct.converters.mil.mil.types

GRAPH = "Data/com.apple.CoreML/model.mlmodel"
WEIGHTS = "Data/com.apple.CoreML/weights/weight.bin"
MELS, HIDDEN, TOKENS = 6, 16, 10
_SAMPLES = Path(__file__).parents[4] / "shared" / "samples" / "coreml"


def sample(name):
    if not (_SAMPLES / name).exists():
        pytest.skip(f"the sample {name} is not beside this checkout")
    return _SAMPLES / name


def weight(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(0, 0.3, shape).astype(dtype)


def save_program(path, build, specs, target="iOS18", precision="FLOAT32", **options):
    target = getattr(ct.target, target)
    ct.convert(
        mb.program(input_specs=specs, opset_version=target)(build),
        minimum_deployment_target=target,
        compute_precision=getattr(ct.precision, precision),
        skip_model_load=True,
        **options,
    ).save(str(path))
    return path


def save_encoder(path, frames=20, head="softmax", masked_score=-1e4, **options):
    """Masked self-attention, then a CTC head and a TDT projection."""

    def encoder(mel, mel_length):
        x = mb.linear(x=mb.transpose(x=mel, perm=[0, 2, 1]), weight=weight(HIDDEN, MELS))
        valid = mb.less(x=np.arange(frames, dtype=np.int32), y=mel_length)
        pairs = mb.logical_and(x=mb.expand_dims(x=valid, axes=[1]), y=valid)
        scores = mb.matmul(x=x, y=x, transpose_y=True)
        scores = mb.select(cond=pairs, a=scores, b=np.float32(masked_score))
        x = mb.silu(x=mb.matmul(x=mb.softmax(x=scores), y=x))
        projection = mb.relu(x=mb.linear(x=x, weight=weight(12, HIDDEN)), name="encoder_proj")
        if head == "softmax":
            first = mb.softmax(
                x=mb.linear(x=x, weight=weight(TOKENS + 1, HIDDEN)), name="ctc_probs"
            )
        elif head == "bare":
            first = mb.linear(x=x, weight=weight(TOKENS + 1, HIDDEN), name="y")
        else:  # As wide as the vocabulary, and still no head.
            x = mb.linear(x=x, weight=weight(TOKENS + 1, HIDDEN))
            first = mb.layer_norm(x=x, axes=[-1], name="hidden")
        return first, mb.add(x=mel_length, y=0, name="encoder_length"), projection

    specs = [mb.TensorSpec((1, MELS, frames)), mb.TensorSpec((1,), types.int32)]
    return save_program(path, encoder, specs, **{"precision": "FLOAT16", **options})


def save_bundle(folder, scratch):
    functions = ct.utils.MultiFunctionDescriptor()
    for name, frames in {"short": 20, "long": 30}.items():
        path = save_encoder(scratch / f"{name}.mlpackage", frames)
        functions.add_function(str(path), "main", name)
    functions.default_function_name = "long"
    ct.utils.save_multifunction(functions, str(folder / "Encoder.mlpackage"))
    for name in ("Preprocessor", "DecoderJoint"):
        save_program(
            folder / f"{name}.mlpackage",
            lambda x: mb.linear(x=x, weight=weight(MELS, 8)),
            [mb.TensorSpec((1, 8))],
        )
    outputs = {"ctc_probs": [1, 30, 11], "encoder_length": [1], "encoder_proj": [1, 30, 12]}
    config = {
        "model": "hybrid",
        "version": "1",
        "blank_id": TOKENS,
        "tdt_decoder": {"durations": [0, 1]},
        "models": {
            "Encoder.mlmodelc": {"outputs": outputs},
            "Preprocessor.mlmodelc": {},
            "DecoderJoint.mlmodelc": {},
        },
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.json").write_text(json.dumps(dict(enumerate("abcdefghij"))))
    (folder / "LICENSE").write_text("CC BY 4.0\n")
    return folder


@contextmanager
def editing_graph(package):
    spec = Model.FromString((package / GRAPH).read_bytes())
    yield spec
    (package / GRAPH).write_bytes(spec.SerializeToString())


@contextmanager
def editing_json(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


def operations(spec, op_type, function="main"):
    (block,) = spec.mlProgram.functions[function].block_specializations.values()
    return [operation for operation in block.operations if operation.type == op_type]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
