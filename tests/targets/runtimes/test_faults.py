"""Each target's check stops what its writer got wrong."""

import shutil

import onnx
import pytest
import tiny
import transformers
from architectures import tiny_model

import weightship
from tests.targets.gguf import kit

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

TARGETS = ("fp8", "int8", "mlx", "onnx")
UNTIED = "was not made from the saved model"
UNLIKE = "do(es)? not answer"
K, V = (f"model.layers.1.self_attn.{name}_proj" for name in "kv")


def editing(edit):
    return lambda folder: tiny.edit_tensors(folder / "model.safetensors", edit)


def swapping(one, other):
    return editing(lambda tensors: tensors.update({one: tensors[other], other: tensors[one]}))


def rescaling(name):
    return editing(lambda tensors: tensors.update({name: tensors[name] * 1.05}))


@pytest.mark.parametrize("name", TARGETS)
def test_a_missing_light_adapter(name, decoder, light, stopped):
    untuned = decoder / "model.safetensors"
    message = UNLIKE if name == "onnx" else UNTIED
    stopped(name, light, message, before=lambda folder: shutil.copy(untuned, folder))


@pytest.mark.parametrize("name", TARGETS)
def test_two_swapped_tensors(name, decoder, stopped):
    message = UNLIKE if name == "onnx" else UNTIED
    stopped(name, decoder, message, before=swapping(f"{K}.weight", f"{V}.weight"))


@pytest.mark.parametrize("name", ["fp8", "int8", "mlx"])
def test_a_wrong_scale(name, decoder, stopped):
    scale = f"{V}.scales" if name == "mlx" else f"{V}.weight_scale"
    stopped(name, decoder, f"{UNTIED}:\\s+values: {V}", after=rescaling(scale))


@pytest.mark.parametrize("name", TARGETS)
def test_a_lost_config_value(name, tmp_path, stopped):
    def without_rope(folder):
        tiny.edit_json(folder / "config.json", rope_parameters=None, rope_theta=10000.0)

    model = kit.save_model(tmp_path / "model", rope_parameters={"rope_theta": 5e5})
    stopped(name, model, UNLIKE, before=without_rope)


@pytest.mark.parametrize("name", ["fp8", "mlx"])
def test_a_lost_quantisation_config(name, decoder, stopped):
    def plain(folder):
        shutil.copy(decoder / "config.json", folder)

    stopped(name, decoder, "lacks quantization_config|cannot load", after=plain)


@pytest.mark.parametrize(
    "section", [{"compressed": {"max_kl": {"fp8": 1e-6}}}, {"mlx": {"bits": 4, "max_kl": 1e-3}}]
)
def test_a_limit_on_quality(section, decoder, tmp_path):
    with pytest.raises(weightship.CheckFailed, match="has lost too much"):
        tiny.release(decoder, tmp_path / "out", **section)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A base, with a light adapter beside it."""
    base = tmp_path_factory.mktemp("encoder") / "base"
    tiny_model("bert", initializer_range=0.1, num_hidden_layers=1).save_pretrained(base)
    model = transformers.BertForMaskedLM.from_pretrained(base)
    tiny.adapt(model, 0.003, target_modules=["query", "value"]).save_pretrained(base / "../light")
    return base


def test_an_encoder_without_its_light_adapter(encoder, stopped):
    untuned = encoder / "model.safetensors"
    stopped("onnx", encoder.with_name("light"), UNLIKE, before=lambda to: shutil.copy(untuned, to))


def test_an_encoder_with_a_lost_config_value(encoder, stopped):
    def with_relu(folder):
        tiny.edit_json(folder / "config.json", hidden_act="relu")

    stopped("onnx", encoder, UNLIKE, before=with_relu)


def test_a_graph_with_a_wrong_scale(encoder, stopped):
    def rescale(folder):
        model = onnx.load(folder / "model.onnx")
        matrix = next(each for each in model.graph.initializer if list(each.dims) == [48, 32])
        wrong = onnx.numpy_helper.to_array(matrix) * 1.05
        matrix.CopyFrom(onnx.numpy_helper.from_array(wrong, matrix.name))
        onnx.save(model, folder / "model.onnx")

    stopped("onnx", encoder, UNLIKE, after=rescale)
