"""A right mixture passes though rounding picks other experts, and a wrong one still fails."""

import shutil

import families
import pytest
import tiny

import weightship
from tests.targets.gguf import kit

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return families.save_base(tmp_path_factory.mktemp("experts") / "base", "qwen3_next")


def test_a_float32_adapter_for_which_rounding_picks_another_expert(qwen, tmp_path, out):
    families.save_lora(tmp_path / "lora", qwen)
    check = kit.checks(kit.release(tmp_path / "lora", out))["gguf F16 in llama.cpp"]
    assert check.status == "passed" and "(bound 0.0001)" in check.detail
    assert "was given the saved model's" in check.detail


def test_a_missing_light_adapter(qwen, tmp_path, out, misled):
    families.save_lora(tmp_path / "lora", qwen, size=0.0005)
    misled(lambda folder: shutil.copy(qwen / "model.safetensors", folder))
    with pytest.raises(weightship.CheckFailed, match="does not answer like the saved model"):
        kit.release(tmp_path / "lora", out)


def without_the_bias(folder):
    def edit(tensors):
        for name in (name for name in tensors if name.endswith("correction_bias")):
            tensors[name].zero_()

    tiny.edit_tensors(folder / "model.safetensors", edit)


@pytest.mark.parametrize(
    "edit", [without_the_bias, lambda folder: tiny.edit_json(folder / "config.json", n_group=1)]
)
def test_a_fault_in_nothing_but_the_choosing(edit, tmp_path, out, misled):
    """Given the saved model's experts, such a file has the right logits."""
    misled(edit)
    with pytest.raises(weightship.CheckFailed, match=r"picks another expert in \d+ of"):
        kit.release(families.save_base(tmp_path / "base", "deepseek_v3"), out)
