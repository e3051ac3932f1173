"""MLX is converted, compared and run a slab at a time, with the results of mlx-lm left alone.

MLX is used only in a worker: once this process had used it, no later test could fork.
"""

import concurrent.futures
import json
import multiprocessing
from unittest import mock

import numpy as np
import psutil
import pytest
import tiny
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import weightship
from tests.targets.gguf import kit
from weightship.targets.mlx import runtime, target

pytestmark = pytest.mark.slow

IDS = [*range(3, 43), 7, 7, 200]
EXPERTS = {"num_experts_per_tok": 2, "head_dim": 16}
# Each has a way of its own from the tensors of a file to the layers of mlx-lm.
FAMILIES = {
    "qwen2": {"tie_word_embeddings": True},  # Biases, and the embedding as the head.
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 64, **EXPERTS},  # Stacked experts.
    "granitemoe": {"num_local_experts": 4, **EXPERTS},  # Experts that are halves of a tensor.
    "falcon_h1": {  # Weights that the loader multiplies in place.
        "mlp_multipliers": [0.5, 2.0],
        "lm_head_multiplier": 0.5,
        "head_dim": 16,
        "mamba_d_ssm": 64,
        "mamba_n_heads": 4,
        "mamba_d_head": 16,
        "mamba_d_state": 16,
    },
}
UP = "model.layers.1.mlp.switch_mlp.up_proj"


def use_small_slabs():
    """Tiny tensors then have several slabs, which end within an expert."""
    mock.patch("weightship.targets.mlx.slabs._SLAB_ELEMENTS", 3000).start()


@pytest.fixture(scope="module")
def in_worker():
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, use_small_slabs) as pool:
        yield lambda *call, **_: pool.submit(*call).result()


def saved_model(folder, family, **settings):
    """A release, whose config has the older keys that mlx-lm reads."""
    checkpoint = kit.save_model(folder / "checkpoint", family, **settings)
    return tiny.release(checkpoint, folder / "saved", verify={"behaviour": False}).path


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return {name: saved_model(root / name, name, **keys) for name, keys in FAMILIES.items()}


def examination(source, folder, ids=IDS):
    return runtime.Examination(source, folder, (), ids, False, False, threads=2, passage=None)


def convert_with_mlx_lm(source, folder, bits):
    from mlx_lm import convert

    convert(str(source), str(folder), quantize=bool(bits), q_bits=bits)


def logits_of_mlx_lm(folder, ids):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    model = load_model(folder)[0]
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([ids]))[0])


@pytest.mark.parametrize("bits", [4, 6, 8, None])
@pytest.mark.parametrize("family", FAMILIES)
def test_tensors_and_logits_are_those_of_mlx_lm(family, bits, models, in_worker, tmp_path):
    source, ours, theirs = models[family], tmp_path / "ours", tmp_path / "theirs"
    in_worker(runtime.convert, source, ours, bits, 2)
    in_worker(convert_with_mlx_lm, source, theirs, bits)
    found, expected = (load_file(each / "model.safetensors") for each in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert safe_open(ours / "model.safetensors", "pt").metadata() == {"format": "mlx"}

    for ids in (IDS, IDS[:5]):  # mlx-lm sorts the tokens by expert only if there are many.
        findings = in_worker(runtime.examine, examination(source, ours, ids))
        for logits, folder in ((findings.logits, theirs), (findings.saved_logits, source)):
            np.testing.assert_allclose(logits, in_worker(logits_of_mlx_lm, folder, ids), atol=2e-4)


def save_with_mlx_lm(folder):
    """Builds mlx-lm's model of the folder's config, with random weights and biases."""
    import mlx.core as mx
    from mlx.utils import tree_map
    from mlx_lm.utils import load_model

    model = load_model(folder, strict=False)[0]
    mx.random.seed(0)
    model.update(tree_map(lambda each: each + mx.random.normal(each.shape) / 9, model.parameters()))
    model.save_weights(str(folder / "model.safetensors"))


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "gpt_oss", "num_local_experts": 4, **EXPERTS},
        {"model_type": "seed_oss", "head_dim": 16, "rms_norm_eps": 1e-6},
    ],
    ids=["experts with biases", "a head that reaches for the embedding's weight"],
)
def test_other_layers_answer_as_in_mlx_lm(settings, in_worker, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(sizes | heads | settings))
    in_worker(save_with_mlx_lm, tmp_path)
    # mlx-lm cannot run the second model quantised.
    bits = 8 if settings["model_type"] == "gpt_oss" else None
    in_worker(runtime.convert, tmp_path, folder := tmp_path / "mlx", bits, 2)
    findings = in_worker(runtime.examine, examination(tmp_path, folder))
    np.testing.assert_allclose(findings.logits, in_worker(logits_of_mlx_lm, folder, IDS), atol=2e-4)
    assert all(error < 1e-5 for error in findings.layer_errors.values())


def convert_into_shards(source, folder, threads):
    with mock.patch("weightship.targets.mlx.converting._SHARD_GIB", 0):  # One for each weight.
        runtime.convert(source, folder, 4, threads)
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def test_shards_are_indexed_and_the_same_on_any_number_of_threads(models, in_worker, tmp_path):
    source = models["qwen3_moe"]
    one, five = (in_worker(convert_into_shards, source, tmp_path / f"{n}", n) for n in (1, 5))
    assert one == five and len(one) > 20
    held = {name: shard for shard in one for name in load_file(tmp_path / "1" / shard)}
    assert tiny.read_json(tmp_path / "1/model.safetensors.index.json")["weight_map"] == held
    assert in_worker(runtime.examine, examination(source, tmp_path / "1")).tensors == len(one)


def peak_of_mlx(source, folder):
    import mlx.core as mx

    mx.reset_peak_memory()
    before = mx.get_active_memory()
    runtime.convert(source, folder, 8, 2)
    runtime.examine(examination(source, folder, IDS[:2]))
    return mx.get_peak_memory() - before


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_mlx_never_holds_the_model(family, in_worker, tmp_path):
    sizes = {"num_hidden_layers": 8, "intermediate_size": 256, "moe_intermediate_size": 256}
    experts = {"num_experts" if family == "qwen3_moe" else "num_local_experts": 16}
    source = saved_model(tmp_path / "model", family, **sizes, **experts, **EXPERTS)
    size = (source / "model.safetensors").stat().st_size
    assert 0 < in_worker(peak_of_mlx, source, tmp_path / "mlx") < size / 2


def read_whole(folder):
    from weightship.targets.mlx.loading import Computed, load

    return [name for name, each in load(folder).tensors.items() if isinstance(each, Computed)]


def test_experts_that_are_stored_apart_are_read_by_rows(models, in_worker):
    assert in_worker(read_whole, models["qwen3_moe"]) == []
    assert len(in_worker(read_whole, models["granitemoe"])) == 4  # Gate and up, in two layers.


def test_every_check_runs_with_no_memory_to_spare(models, in_worker, out, monkeypatch):
    memory = psutil.virtual_memory()._replace(available=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(target, "run_isolated", in_worker)
    release = tiny.release(models["qwen3_moe"], out, mlx=True, serving={"dtype": "float16"})
    checks = {each.name: each for each in release.checks if each.name.startswith("mlx")}
    assert [each.status for each in checks.values()] == ["passed"] * 6
    # Attention, a router and experts in each of two layers, and the head.
    assert f"each of {2 * (4 + 1 + 3) + 1} layers" in checks["mlx quantised layers"].detail


def flip_last_bit(name):
    def edit(tensors):
        tensors[name].view(torch.uint8).view(-1)[-2] ^= 1

    return edit


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        *((flip_last_bit(f"{UP}.{part}"), UP) for part in ("weight", "scales", "biases")),
        (flip_last_bit("model.norm.weight"), "model.norm"),
        (lambda t: t.update({f"{UP}.scales": t[f"{UP}.scales"].view(torch.float16)}), UP),
    ],
    ids=["code", "scale", "bias", "norm", "dtype"],
)
def test_the_least_fault_in_a_written_tensor(edit, name, models, in_worker, tmp_path):
    source, folder = models["qwen3_moe"], tmp_path / "mlx"
    in_worker(runtime.convert, source, folder, 4, 2)
    tiny.edit_tensors(folder / "model.safetensors", edit)
    with pytest.raises(weightship.CheckFailed, match=rf"saved model:\s+values: {name}.weight$"):
        in_worker(runtime.examine, examination(source, folder))


def with_faulty(operation, function, *arguments):
    """Calls a job while an operation of MLX is off: a quantiser by 50%, and a product by 0.5%."""
    import mlx.core as mx

    right = getattr(mx, operation)

    def wrong(first, *others, **options):
        return right(first * (1.5 if operation == "quantize" else 1.005), *others, **options)

    with mock.patch.object(mx, operation, wrong):
        return function(*arguments)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        ("quantize", "was not made from the saved model"),
        ("quantized_matmul", r"(?s)does not answer like its own weights.*q_proj: 5.0e-03"),
        ("gather_qmm", r"(?s)does not answer like its own weights.*switch_mlp.\w+: 5.0e-03"),
    ],
)
def test_a_fault_in_mlx_itself(operation, message, models, in_worker, out, monkeypatch):
    monkeypatch.setattr(
        target, "run_isolated", lambda *call, **_: in_worker(with_faulty, operation, *call)
    )
    with pytest.raises(weightship.CheckFailed, match=message):
        tiny.release(models["qwen3_moe"], out, mlx=True)


def test_a_truncated_shard(models, in_worker, tmp_path):
    source, folder = models["qwen2"], tmp_path / "mlx"
    in_worker(runtime.convert, source, folder, 8, 2)
    shard = folder / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-2])
    with pytest.raises(weightship.CheckFailed, match="cannot load mlx/"):
        in_worker(runtime.examine, examination(source, folder))
