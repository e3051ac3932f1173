"""Each way out that a refusal offers is followed here, and leads to the trained model."""

import shutil

import pytest
import tiny
from safetensors.torch import load_file, save_file

from tests.checkpoints.trainers.judging import assert_as_trained, refusal, released

EPOCH = "torchtune/epoch_0"
ADAPTER = ("adapter_config.json", "adapter_model.safetensors")


def copy_adapter(source, target):
    target.mkdir(exist_ok=True)
    for name in ADAPTER:
        shutil.copy(source / name, target)
    return target


@pytest.mark.parametrize("holds", ["the merged model", "the base"])
def test_a_model_beside_an_adapter_is_told_apart_by_the_true_base(holds, saves):
    folder = shutil.copytree(EPOCH if "merged" in holds else "base", saves / "both")
    copy_adapter(saves / EPOCH, folder)
    (folder / "adapter_model.pt").unlink(missing_ok=True)
    assert refusal(folder).endswith("Set base: to the model that the adapter was trained on.")
    assert_as_trained(released(folder, base="base"), "torchtune")

    tiny.edit_json(folder / ADAPTER[0], base_model_name_or_path=str(saves / "base"))
    assert_as_trained(released(folder), "torchtune")


def test_a_model_that_is_neither_has_two_ways_out(saves):
    folder = copy_adapter(saves / "llama-factory-sft", shutil.copytree("base", saves / "both"))
    other = tiny.llama(seed=5, intermediate_size=64)
    other.save_pretrained(folder)
    said = refusal(folder)
    assert 'files.ignore: ["adapter_model.safetensors"]' in said and "folder of its own" in said
    tiny.assert_same_logits(released(folder, files={"ignore": ADAPTER[1]}), other)
    assert_as_trained(released(copy_adapter(folder, saves / "alone")), "llama-factory-sft")


@pytest.mark.parametrize("insisting", [{}, {"allow_other_base": True}])
def test_a_merged_model_is_never_the_base_of_its_adapter(insisting, saves):
    adapter, merged = copy_adapter(saves / EPOCH, saves / "alone"), shutil.copytree(EPOCH, "merged")
    tiny.edit_json(adapter / ADAPTER[0], base_model_name_or_path="base")
    for name in (*ADAPTER, "adapter_model.pt"):
        (saves / merged / name).unlink()
    said = refusal(adapter, base="merged", **insisting)
    assert said.endswith("Remove base, or name that model as checkpoint.")
    assert_as_trained(released(adapter), "torchtune")
    assert_as_trained(released("merged"), "torchtune")

    said = refusal(f"{EPOCH}/{ADAPTER[1]}", base=EPOCH, **insisting)
    assert said.endswith("Name that folder as checkpoint, and remove base.")
    assert_as_trained(released(EPOCH), "torchtune")


def test_a_value_head_with_no_log_is_declared(saves):
    reward = saves / "llama-factory-lora-reward"
    (reward / "trainer_state.json").unlink()
    assert "value_head: reward for a reward model" in refusal(reward)
    assert_as_trained(released(reward, value_head="reward"), reward.name)
    said = refusal(reward, value_head="reward", lora={"merge": False})
    assert said.endswith("Remove lora.merge: false.")

    policy = saves / "llama-factory-sft"
    assert refusal(policy, value_head="critic").endswith("Remove value_head.")
    shutil.copy(reward / "value_head.safetensors", policy)
    (policy / "trainer_state.json").unlink()
    assert "value_head: critic for a policy" in refusal(policy)
    assert_as_trained(released(policy, value_head="critic"), policy.name)
    # As its PPO loop logs.
    (policy / "trainer_state.json").write_text('{"log_history": [{"loss": 1, "reward": 0.5}]}')
    assert_as_trained(released(policy), policy.name)


def test_an_adapter_whose_base_has_moved_is_given_it(saves):
    shutil.move("base", "moved")
    for name in ("mlx-lora", "mlx-full"):
        tiny.edit_json(saves / name / ADAPTER[0], model=str(saves / "base"))
        assert "set base: if it has moved" in refusal(name)
        assert_as_trained(released(name, base="moved"), name)


def test_an_adapter_of_a_base_that_is_not_read_merges_into_its_original(saves):
    packed = shutil.copytree(saves / "base", saves / "base-4bit")
    tiny.edit_json(packed / "config.json", quantization_config={"bits": 4, "group_size": 64})
    tensors = load_file(packed / "model.safetensors")
    save_file(
        {k: (99 * t).int() if t.ndim == 2 else t for k, t in tensors.items()},
        packed / "model.safetensors",
    )
    tiny.edit_json(saves / "mlx-lora" / ADAPTER[0], model=str(packed))
    assert "Use the 16-bit model" in refusal("mlx-lora")
    assert_as_trained(released("mlx-lora", base="base"), "mlx-lora")
