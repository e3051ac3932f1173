"""An export that quantisation ruins, or that overflows float16 in its runtime, is refused."""

import re
import subprocess
import sys
from typing import get_args

import numpy as np
import pytest
import tiny
import torch
import transformers

import weightship
from tests.targets.gguf import kit
from weightship.recipe.targets import FileType
from weightship.targets.gguf import chat, installation, ollama

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

QUANTISED_TYPES = [each for each in get_args(get_args(FileType)[0]) if each.startswith("Q")]
SECTIONS = {
    **{each: {"gguf": {"types": [each]}} for each in QUANTISED_TYPES},
    **{each: {"compressed": {"schemes": [each]}} for each in ("fp8", "int8")},
    **{f"mlx {bits}": {"mlx": {"bits": bits}} for bits in (4, 6, 8)},
}
MLP = "model.layers.1.mlp"
# With the behaviour check off, only the export's own check stands in the way.
ALONE = {"verify": {"behaviour": False}}


@pytest.fixture
def quick_gguf(monkeypatch):
    kit.llama_cpp()
    kit.fork_workers(monkeypatch)
    monkeypatch.setattr(ollama, "find_ollama", lambda: None)


def save_edited(folder, edit, **settings):
    kit.save_model(folder, **settings)
    tiny.edit_tensors(folder / "model.safetensors", edit)
    return folder


def save_scaled(folder, factors, **settings):
    return save_edited(folder, lambda t: t | {n: t[n] * f for n, f in factors.items()}, **settings)


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    """A confident model, whose matrices have huge weights for channels that are always zero.

    Those change no output, but every other weight of their row or block is rounded to nothing.
    """

    def edit(tensors):
        tensors["lm_head.weight"] *= 8
        for name, tensor in tensors.items():
            if name.endswith("layernorm.weight"):
                tensor[::8] = 0
            elif re.search(r"([qkv]|gate|up)_proj", name):
                tensor[:, ::8] = 60_000

    return save_edited(tmp_path_factory.mktemp("fragile") / "model", edit)


@pytest.fixture(scope="module")
def fragile_in_fp8(fragile):
    """FP8 has an exponent, so only a far larger weight ruins its row."""

    def edit(tensors):
        found = tiny.load(fragile).state_dict()
        return {n: t.where(t < 1e4, 1e8).bfloat16() for n, t in found.items()}

    return save_edited(fragile.with_name("fp8"), edit)


@pytest.mark.parametrize("kind", SECTIONS)
def test_a_model_that_quantisation_ruins_is_refused_by_default(kind, request, tmp_path):
    if "gguf" in SECTIONS[kind]:
        request.getfixturevalue("quick_gguf")
    model = request.getfixturevalue("fragile_in_fp8" if kind == "fp8" else "fragile")
    with pytest.raises(weightship.CheckFailed, match=r"has lost too much: KL \S+ \(limit"):
        tiny.release(model, tmp_path / "out", **SECTIONS[kind], **ALONE)
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("quick_gguf")
def test_max_kl_overrides_the_default_until_it_is_removed(fragile, tmp_path):
    lifted = {
        "gguf": {"types": ["Q2_K"], "max_kl": {"Q2_K": 99}},
        "compressed": {"schemes": ["int8"], "max_kl": {"int8": 99}},
        "mlx": {"bits": 4, "max_kl": 99},
    }
    release = tiny.release(fragile, tmp_path / "out", **lifted, **ALONE)
    limits = ["(limit 99)" in c.detail for c in release.checks if c.name.endswith("quality")]
    assert limits == [True] * 3
    with pytest.raises(weightship.CheckFailed, match="mlx/ has lost too much"):
        tiny.release(fragile, tmp_path / "out", **lifted | {"mlx": {"bits": 4}}, **ALONE)


@pytest.mark.usefixtures("quick_gguf")
def test_a_default_limit_asks_nothing_new_of_a_release_that_is_there(decoder, tmp_path):
    release = tiny.release(decoder, tmp_path / "out", gguf=True, compressed=True, mlx=True)
    assert release.manifest.assurances == ("behaviour",)


def test_every_gguf_type_has_a_default_limit():
    assert {*chat.DEFAULT_MAX_KL} == {*get_args(get_args(FileType)[0])}


LOUD_MLP = {f"{MLP}.gate_proj.weight": 1000, f"{MLP}.up_proj.weight": 1000}
FOLDERS = {
    "fp8": SECTIONS["fp8"],
    "int8": SECTIONS["int8"],
    "mlx 8": SECTIONS["mlx 8"],
    "mlx none": {"mlx": {"bits": "none"}},
}
IN_MLX_LM = """
import pathlib, sys
sys.modules["torch"] = None  # It would take seconds to import.
import mlx.core as mx
from mlx_lm.utils import load_model
logits = load_model(pathlib.Path(sys.argv[1]))[0](mx.load(sys.argv[2]))
mx.save(sys.argv[2], logits.astype(mx.float32))
"""


def logits_in_its_runtime(folder):
    if folder.name != "mlx":
        return (
            tiny.logits(transformers.AutoModelForCausalLM.from_pretrained(folder)).float().numpy()
        )

    np.save(exchanged := folder.parent.with_name("exchanged.npy"), tiny.IDS.numpy())
    subprocess.run([sys.executable, "-c", IN_MLX_LM, folder, exchanged], check=True)
    return np.load(exchanged)


@pytest.mark.parametrize("kind", FOLDERS)
def test_a_folder_that_overflows_float16_is_refused_until_it_is_bfloat16(kind, tmp_path):
    model = save_scaled(tmp_path / "model", LOUD_MLP, dtype=torch.float16)
    folder, recipe = kind.split()[0], FOLDERS[kind] | ALONE
    message = rf"{folder}/ gives NaN .* first overflows in {MLP}\.\nSet serving.dtype: bfloat16"
    with pytest.raises(weightship.CheckFailed, match=message):
        tiny.release(model, tmp_path / "out", **recipe)

    tiny.release(model, tmp_path / "out", serving={"dtype": "bfloat16"}, **recipe)
    assert np.isfinite(logits_in_its_runtime(tmp_path / "out" / folder)).all()


@pytest.mark.parametrize("kind", FOLDERS)
def test_a_folder_that_is_finite_in_float16_is_released(kind, decoder, tmp_path):
    recipe, folder = FOLDERS[kind] | {"serving": {"dtype": "float16"}}, kind.split()[0]
    release = tiny.release(decoder, tmp_path / "out", **recipe)
    assert kit.checks(release)[f"{folder} finite in float16"].status == "passed"
    assert np.isfinite(logits_in_its_runtime(release.path / folder)).all()


@pytest.mark.usefixtures("quick_gguf")
def test_a_weight_that_an_f16_file_cannot_hold_is_named(tmp_path):
    """No probe has this token, so no comparison of logits sees its row."""

    def edit(tensors):
        tensors["model.embed_tokens.weight"][kit.bpe().convert_tokens_to_ids("~")] *= 1e6

    with pytest.raises(weightship.CheckFailed, match=r"float16 cannot hold:\s+token_embd\.weight"):
        kit.release(save_edited(tmp_path / "model", edit), tmp_path / "out")


@pytest.mark.usefixtures("quick_gguf")
def test_an_f16_file_whose_activations_overflow_is_refused_and_a_bf16_file_is_not(tmp_path):
    model = save_scaled(tmp_path / "model", LOUD_MLP)
    with pytest.raises(
        weightship.CheckFailed, match=r"F16 file gives NaN .* with blk\.1\.ffn_down"
    ):
        kit.release(model, tmp_path / "out", ["F16"])
    release = kit.release(model, tmp_path / "out", ["BF16"])
    assert kit.checks(release)["gguf BF16 finite"].status == "passed"


@pytest.mark.usefixtures("quick_gguf")
def test_a_build_that_rounds_the_input_of_f16_matrices_blames_only_the_f16_file(
    tmp_path, monkeypatch
):
    monkeypatch.setenv(installation.OWN_LLAMA_CPP, str(kit.older_llama_cpp()))
    model = save_scaled(tmp_path / "model", LOUD_MLP)
    with pytest.raises(
        weightship.CheckFailed, match=r"F16 file gives NaN .* with blk\.1\.ffn_down"
    ):
        kit.release(model, tmp_path / "out", ["F16"])
    with pytest.raises(weightship.CheckFailed, match=r"cannot be proven.* with blk\.1\.ffn_down"):
        kit.release(model, tmp_path / "out", ["BF16"])
    release = kit.release(kit.save_model(tmp_path / "quiet"), tmp_path / "out", ["Q8_0"])
    assert kit.checks(release)["gguf Q8_0 tied to F16"].status == "passed"


@pytest.mark.usefixtures("quick_gguf")
def test_values_that_overflow_the_cache_of_llama_cpp_are_refused(tmp_path):
    attention = "model.layers.1.self_attn"
    factors = {f"{attention}.v_proj.weight": 1e5, f"{attention}.o_proj.weight": 1e-2}
    with pytest.raises(
        weightship.CheckFailed, match=r"BF16 file gives NaN .* after blk\.1\.attn_[qkv]"
    ):
        kit.release(save_scaled(tmp_path / "model", factors), tmp_path / "out", ["BF16"])
