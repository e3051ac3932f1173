"""TIES and DARE, against PEFT's own."""

import zlib
from dataclasses import replace

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from peft.tuners.lora import LoraLayer
from peft.utils import merge_utils

import weightship
from tests.checkpoints.training.shipping import is_streamed, ship
from weightship.model.lora import combining

WEIGHTS = {"a": 1.0, "b": 0.6, "c": -0.8}
ADAPTERS = {
    "a": {},
    "b": {"r": 2, "use_rslora": True, "target_modules": ["q_proj", "up_proj", "embed_tokens"]},
    "c": {"r": 8, "lora_alpha": 5},
}


def save_adapters(folder, model, adapters):
    base = tiny.save_base(folder / "base", model)
    for seed, (name, settings) in enumerate(adapters.items()):
        tiny.save_adapter(folder / name, base, seed=seed, size=0.05, **settings)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny.llama(num_key_value_heads=4)  # Every projection then has the full rank 32.
    return save_adapters(tmp_path_factory.mktemp("adapters"), model, ADAPTERS)


def under_peft(folder, names):
    model = peft.PeftModel.from_pretrained(tiny.load(folder / "base"), folder / "a", "a")
    for name in names[1:]:
        model.load_adapter(folder / name, name)
    return model


def combined(folder, out, names="abc", verify=None, **how):
    further = [{"path": folder / name, "weight": WEIGHTS[name]} for name in names[1:]]
    return tiny.release(
        folder / "a", out, lora={"adapters": further, "combine": how}, verify=verify
    )


def assert_as_merge_utils(release, model, method, seed=0, **settings):
    found, compared = tiny.load(release.path).state_dict(), 0
    for name, layer in model.base_model.model.named_modules():
        if isinstance(layer, LoraLayer):
            names = [each for each in WEIGHTS if each in layer.scaling]
            updates = [layer.get_delta_weight(each).contiguous() for each in names]
            weights = torch.tensor([WEIGHTS[each] for each in names])
            torch.manual_seed(zlib.crc32(f"{seed}:{name}.weight".encode()))
            expected = layer.weight + getattr(merge_utils, method)(updates, weights, **settings)
            torch.testing.assert_close(found[f"{name}.weight"], expected, atol=1e-6, rtol=0)
            compared += 1
    assert compared and is_streamed(release)


@pytest.mark.parametrize(
    "how",
    [
        {"method": "ties", "density": 0.3},
        {"method": "ties", "density": 1, "majority_sign_method": "frequency"},
        {"method": "dare_linear", "density": 0.7},
        {"method": "dare_ties", "density": 0.5, "seed": 7},
    ],
    ids=lambda how: f"{how['method']} {how['density']}",
)
def test_each_layer_is_what_pefts_function_gives(how, folder, tmp_path):
    assert_as_merge_utils(
        combined(folder, tmp_path / "out", **how), under_peft(folder, "abc"), **how
    )


@pytest.mark.parametrize("method", ["ties", "dare_ties"])
def test_transposed_layers_of_several_blocks(method, tmp_path):
    config = transformers.GPT2Config(
        vocab_size=tiny.VOCABULARY, n_embd=200, n_inner=1500, n_layer=1, n_head=2, n_positions=64,
        eos_token_id=2, bos_token_id=1,
    )  # fmt: skip
    settings = {"target_modules": ["c_fc", "c_proj"], "fan_in_fan_out": True, "lora_bias": True}
    save_adapters(tmp_path, transformers.GPT2LMHeadModel(config), dict.fromkeys("ab", settings))
    release = combined(tmp_path, tmp_path / "out", "ab", method=method, density=0.4)
    assert_as_merge_utils(release, under_peft(tmp_path, "ab"), method, density=0.4)


def test_it_answers_like_pefts_weighted_adapter_at_full_rank(folder, tmp_path):
    live, weights = under_peft(folder, "ac"), [WEIGHTS[name] for name in "ac"]
    live.add_weighted_adapter(["a", "c"], weights, "mix", "ties_svd", svd_rank=32, density=0.5)
    live.set_adapter("mix")
    combined(folder, tmp_path / "out", "ac", {"behaviour": False}, method="ties", density=0.5)
    tiny.assert_same_logits(tmp_path / "out", live)


def test_the_seed_decides_the_bytes(folder, tmp_path):
    how = {"method": "dare_linear", "density": 0.5, "verify": {"behaviour": False}}
    one, again, other = (
        combined(folder, tmp_path / str(number), seed=seed, **how).manifest
        for number, seed in enumerate((1, 1, 2))
    )
    assert (one.id, one.files) == (again.id, again.files)
    assert one.id != other.id
    assert one.files["model.safetensors"] != other.files["model.safetensors"]


@pytest.mark.parametrize(
    ("method", "fault"),
    [("ties", {"density": 0.45}), ("dare_ties", {"election": None}), ("dare_linear", {"seed": 1})],
    ids=str,
)
def test_the_check_notices_a_wrong_combination(method, fault, folder, tmp_path, monkeypatch):
    honest = combining._combined_tensor
    monkeypatch.setattr(
        combining, "_combined_tensor", lambda *given: replace(honest(*given), **fault)
    )
    with pytest.raises(weightship.CheckFailed, match="not what PEFT computes"):
        combined(folder, tmp_path / "out", method=method, density=0.5)


def test_an_average_of_combined_checkpoints(folder, tmp_path):
    how = {"method": "ties", "density": 0.5}
    lora = {"adapters": [{"path": folder / "b"}], "combine": how}
    saves, quick = [folder / "a", folder / "c"], {"behaviour": False}
    singles = [tiny.release(each, tmp_path / "{id}", lora=lora, verify=quick) for each in saves]
    mean = ship(tmp_path, checkpoint=saves, average=2, lora=lora, verify={})
    one, other, found = (tiny.load(each.path).state_dict() for each in (*singles, mean))
    torch.testing.assert_close(found, {name: (one[name] + other[name]) / 2 for name in one})


@pytest.mark.parametrize("seed", range(20))
def test_the_threshold_is_the_one_that_sorting_finds(seed):
    chance = np.random.default_rng(seed)
    blocks = chance.standard_normal((3, 50)) * 10.0 ** chance.integers(-40, 30, (3, 1))
    blocks = (blocks.round() if seed % 2 else blocks).astype(np.float32)  # Zeros, and equals.
    for rank in (1, int(chance.integers(2, 150)), 150):
        expected = np.sort(np.abs(blocks), axis=None)[-rank]
        assert combining._nth_largest(blocks.__getitem__, 3, rank) == expected


def test_what_cannot_be_combined(folder, tmp_path):
    tiny.save_adapter(tmp_path / "dora", folder / "base", use_dora=True)
    ties = {"method": "ties", "density": 0.5}
    for lora, words in [
        ({"adapters": [{"path": tmp_path / "dora"}], "combine": ties}, "which ties is not defined"),
        ({"combine": ties}, "is for several adapters"),
        ({"combine": {"method": "ties"}}, "lora.combine.density: is required"),
        ({"combine": ties | {"density": 50}}, "lora.combine.density: should be less"),
    ]:
        with pytest.raises(weightship.InputError, match=words):
            tiny.release(folder / "a", tmp_path / "out", lora=lora)
