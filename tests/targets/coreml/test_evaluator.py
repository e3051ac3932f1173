import tracemalloc

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional

from tests.targets.coreml.packages import ct, mb, sample, save_encoder, save_program, weight
from weightship.targets.coreml import ops
from weightship.targets.coreml.conversion.agreement import voiced_sound
from weightship.targets.coreml.derivation import check_structure, check_values
from weightship.targets.coreml.evaluator import CannotEvaluate, evaluate, probe_inputs
from weightship.targets.coreml.package import read_package

PITCH_OUTPUTS = {
    "Identity": "StatefulPartitionedCall:0",
    "Identity_1": "StatefulPartitionedCall:1",
    "Identity_2": "StatefulPartitionedCall:2",
}


def run(path, **feed):
    return evaluate(read_package(path), "main", [feed])[0]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_basic_pitch_matches_onnxruntime():
    audio = voiced_sound(43844, 22050)[None, :, None]
    found = run(sample("basic-pitch.mlpackage"), input_2=audio)
    session = onnxruntime.InferenceSession(sample("basic-pitch.onnx"))
    expected = session.run(list(PITCH_OUTPUTS.values()), {session.get_inputs()[0].name: audio})
    for name, values in zip(PITCH_OUTPUTS, expected, strict=True):
        np.testing.assert_allclose(found[name], values, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dropped", PITCH_OUTPUTS)
def test_dropping_an_output_of_basic_pitch_leaves_the_others_identical(dropped, derive):
    source, audio = sample("basic-pitch.mlpackage"), voiced_sound(43844, 22050)[None, :, None]
    before = run(source, input_2=audio)
    after = run(derive(source, drop_outputs=dropped).folder / source.name, input_2=audio)
    assert after.keys() == before.keys() - {dropped}
    assert all(np.array_equal(after[name], before[name]) for name in after)


@pytest.mark.parametrize("seed", range(40))
def test_conv_matches_torch(seed):
    random = np.random.default_rng(seed)
    rank, groups, inputs, outputs = random.integers(1, 4, 4)
    kernel, strides, dilations = random.integers(1, 4, (3, rank))
    pad = random.integers(0, 3, (rank, 2))
    x = weight(2, groups * inputs, *random.integers(7, 12, rank))
    filters, bias = weight(groups * outputs, inputs, *kernel), weight(groups * outputs)
    padded = functional.pad(torch.tensor(x), pad[::-1].ravel().tolist())
    expected = getattr(functional, f"conv{rank}d")(
        padded, torch.tensor(filters), torch.tensor(bias), [*strides], 0, [*dilations], groups
    )
    found = ops.conv(x, filters, bias, strides, "custom", pad.ravel(), dilations, groups)
    assert_close(found, expected)


@pytest.mark.parametrize(("pad_type", "pad"), [("same", (1, 2)), ("same_lower", (2, 1))])
def test_a_long_conv_with_uneven_padding_matches_torch(pad_type, pad):
    x, filters = weight(1, 8, 300_001), weight(2, 8, 4)
    expected = functional.conv1d(
        functional.pad(torch.tensor(x), pad), torch.tensor(filters), None, 2
    )
    assert_close(ops.conv(x, filters, strides=[2], pad_type=pad_type), expected)


@pytest.mark.parametrize(
    "layer",
    [
        torch.nn.SiLU(),
        torch.nn.GELU(),
        torch.nn.GELU("tanh"),
        torch.nn.BatchNorm2d(3),
        torch.nn.InstanceNorm2d(3, affine=True),
        torch.nn.MaxPool2d(3, 2, 1),
        torch.nn.AvgPool2d(3, 2, 1),
        torch.nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        torch.nn.ReflectionPad2d(2),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_converted_layer_matches_torch(layer, tmp_path):
    torch.manual_seed(0)
    for tensor in layer.eval().requires_grad_(False).state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    x = 3 * torch.randn(1, 3, 8, 9)
    ct.convert(
        torch.jit.trace(layer, x),
        inputs=[ct.TensorType("x", x.shape)],
        outputs=[ct.TensorType("y")],
        compute_precision=ct.precision.FLOAT32,
        skip_model_load=True,
    ).save(str(tmp_path / "layer.mlpackage"))
    assert_close(run(tmp_path / "layer.mlpackage", x=x.numpy())["y"], layer(x))


@pytest.mark.parametrize(
    ("target", "method"),
    [("iOS16", "int8"), ("iOS16", "palette"), ("iOS18", "int4"), ("iOS18", "palette")],
)
def test_compressed_weights_mean_what_coremltools_decompresses_them_to(target, method, tmp_path):
    optimize = ct.optimize.coreml
    source = save_encoder(tmp_path / "e.mlpackage", target=target, precision="FLOAT32")
    model = ct.models.MLModel(str(source), skip_model_load=True)
    if method == "palette":
        setting = optimize.OpPalettizerConfig(mode="uniform", nbits=6, weight_threshold=80)
        model = optimize.palettize_weights(model, optimize.OptimizationConfig(setting))
    else:
        setting = optimize.OpLinearQuantizerConfig(dtype=method, weight_threshold=80)
        model = optimize.linear_quantize_weights(model, optimize.OptimizationConfig(setting))
    model.save(str(tmp_path / "small.mlpackage"))
    optimize.decompress_weights(model).save(str(tmp_path / "dense.mlpackage"))
    feed = probe_inputs(read_package(source).spec, "main")["padded"]
    found = run(tmp_path / "small.mlpackage", **feed)["ctc_probs"]
    assert_close(found, run(tmp_path / "dense.mlpackage", **feed)["ctc_probs"])
    assert not np.array_equal(found, run(source, **feed)["ctc_probs"])


def test_float16_overflows_as_it_would_on_a_device(tmp_path):
    def square(x):
        return mb.mul(x=x, y=x, name="y")

    path = save_program(
        tmp_path / "m.mlpackage", square, [mb.TensorSpec((2,))], precision="FLOAT16"
    )
    assert run(path, x=np.array([3, 300]))["y"].tolist() == [9, np.inf]


def test_an_op_without_a_definition_is_named(tmp_path):
    def upsample(x):
        return mb.conv_transpose(x=x, weight=weight(2, 2, 3))

    path = save_program(tmp_path / "m.mlpackage", upsample, [mb.TensorSpec((1, 2, 5))])
    with pytest.raises(CannotEvaluate, match="the op conv_transpose"):
        run(path, x=weight(1, 2, 5))


def test_flexible_inputs_are_probed_at_their_largest_and_smallest_shape(tmp_path):
    shapes = ct.EnumeratedShapes([(1, 4, 10), (1, 4, 50), (1, 4, 20)])
    ct.convert(
        torch.jit.trace(torch.nn.Conv1d(4, 2, 3).eval(), torch.zeros(1, 4, 10)),
        inputs=[ct.TensorType("x", shapes)],
        outputs=[ct.TensorType("y")],
        skip_model_load=True,
    ).save(str(tmp_path / "m.mlpackage"))
    package = read_package(tmp_path / "m.mlpackage")
    outputs = evaluate(package, "main", list(probe_inputs(package.spec, "main").values()))
    assert [output["y"].shape[2] for output in outputs] == [48, 48, 8]


def test_the_checks_never_hold_a_whole_weight_file(tmp_path):
    def deep(x):
        for layer in range(60):
            x = mb.tanh(x=mb.linear(x=x, weight=weight(256, 256) + layer / 1000))
        return x

    package = read_package(save_program(tmp_path / "m.mlpackage", deep, [mb.TensorSpec((1, 256))]))
    tracemalloc.start()
    try:
        checks = check_structure(package, package, ()), check_values(package, package)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [check.status for check in checks] == ["passed", "passed"]
    assert peak < sum(file.size for file in package.weight_files.values()) / 4
