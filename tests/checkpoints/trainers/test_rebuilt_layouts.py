"""Layouts of trainers that need a GPU, rebuilt as their source writes them."""

import json
import shutil

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.checkpoints.trainers.judging import refusal, released
from weightship.checkpoints.checkpoint import open_checkpoint


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_ranks(actor, state, mesh=(2,), placements=lambda tensor: [Shard(0)]):
    """Real DTensors, one rank after the other."""
    size = torch.Size(mesh).numel()
    actor.mkdir(parents=True)
    for rank in range(size):
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
        try:
            devices, spread = init_device_mesh("cpu", mesh), {}
            for name, tensor in state.items():
                whole = DTensor.from_local(tensor, devices, [Replicate()] * len(mesh))
                spread[name] = whole.redistribute(placements=placements(tensor))
            torch.save(spread, actor / f"model_world_size_{size}_rank_{rank}.pt")
        finally:
            torch.distributed.destroy_process_group()
        torch.save({"rng": torch.ones(4)}, actor / f"extra_state_world_size_{size}_rank_{rank}.pt")
    tiny.llama(architectures=["LlamaForCausalLM"]).config.save_pretrained(actor / "huggingface")
    tiny.tokenizer().save_pretrained(actor / "huggingface")
    return actor


@pytest.mark.parametrize(
    ("mesh", "placements"),
    [
        ((1,), lambda tensor: [Shard(0)]),
        ((7,), lambda tensor: [Shard(0)]),  # Some ranks hold fewer rows, or none.
        ((3,), lambda tensor: [Shard(1) if tensor.ndim > 1 else Replicate()]),
        ((2, 3), lambda tensor: [Replicate(), Shard(0)]),
    ],
    ids=["one rank", "uneven", "by columns", "hybrid"],
)
def test_verls_ranks_give_the_model(mesh, placements, tmp_path):
    live = tiny.llama(seed=3)
    save_ranks(tmp_path / "global_step_5/actor", live.state_dict(), mesh, placements)
    tiny.assert_same_logits(released("global_step_5/actor"), live)


def test_verls_step_is_released_without_its_critic_or_its_copy(tmp_path):
    live = tiny.llama(seed=3)
    for step, model in ((20, live), (5, tiny.llama())):
        actor = save_ranks(tmp_path / f"global_step_{step}/actor", model.state_dict())
        save_ranks(actor.with_name("critic"), tiny.llama(seed=4).state_dict())
        torch.save({"seed": torch.ones(2, 2)}, actor.with_name("data.pt"))
        tiny.llama(torch.bfloat16, seed=3).save_pretrained(actor / "huggingface")
    for named in ("global_step_*", "global_step_*/actor"):
        release = released(named)
        tiny.assert_same_logits(release, live)
        assert tiny.read_json(release / "release.json")["origin"]["step"] == 20

    for path in tmp_path.glob("global_step_20/actor/model_world*"):
        path.unlink()
    (tmp_path / "global_step_20/actor/fsdp_config.json").write_text("{}")
    tiny.assert_same_logits(released("global_step_20"), live.bfloat16().float(), 0.02)


@pytest.mark.parametrize("kept", ["base_model", "lora_"])
def test_verls_lora_is_merged(kept, tmp_path):
    base = tiny.save_base(tmp_path / "base")
    live = tiny.adapt(tiny.load(base), lora_alpha=12)
    actor = save_ranks(
        tmp_path / "actor", {k: t for k, t in live.state_dict().items() if kept in k}
    )
    more = {"base": "base"} if kept == "lora_" else {}
    assert "Set lora.alpha" in refusal(actor, **more)
    tiny.assert_same_logits(released(actor, lora={"alpha": 12}, **more), live)
    settings = {"r": 4, "lora_alpha": 12, "task_type": "CAUSAL_LM"}
    (actor / "lora_train_meta.json").write_text(json.dumps(settings))
    tiny.assert_same_logits(released(actor, **more), live)


def test_verls_ranks_must_all_be_there_and_be_their_own(tmp_path):
    actor = save_ranks(tmp_path / "actor", tiny.llama().state_dict(), (4,))
    second, third = (actor / f"model_world_size_4_rank_{rank}.pt" for rank in (1, 2))
    shutil.copy(third, second)
    assert "is not that of rank 1" in refusal(actor)
    second.unlink()
    assert f"lacks 1 of its 4 ranks:\n  {second.name}" in refusal(actor)
    shutil.copy(third, actor / "model_world_size_8_rank_0.pt")
    assert "several saves" in refusal(actor)

    both_ways = save_ranks(
        tmp_path / "tp", {"a.weight": torch.ones(4, 4)}, (2, 2), lambda _: [Shard(0), Shard(1)]
    )
    assert "tensor or expert parallelism" in refusal(both_ways)


def test_a_link_out_of_verls_config_folder_publishes_nothing(tmp_path):
    actor = save_ranks(tmp_path / "actor", tiny.llama().state_dict())
    (tmp_path / "customers.txt").write_text("private")
    (actor / "huggingface/LICENSE").symlink_to(tmp_path / "customers.txt")
    assert "from outside it" in refusal(actor)
    assert len(open_checkpoint(str(actor)).weights.files) == 2


@pytest.mark.parametrize("kind", ["adapter", "consolidated"])
def test_nemos_step_holds_its_model_two_folders_down(kind, tmp_path):
    step, base = tmp_path / "epoch_0_step_9", tiny.save_base(tmp_path / "base")
    (step / "optim").mkdir(parents=True)
    torch.save({"state": torch.ones(2, 2)}, step / "step_scheduler.pt")
    if kind == "adapter":
        live = tiny.save_adapter(step / "model", base)
        (step / "model/automodel_peft_config.json").write_text("{}")
    else:
        (step / "model/.hf_metadata").mkdir(parents=True)
        save_file({"a": torch.ones(2, 2)}, step / "model/shard-00001-model-00001.safetensors")
        assert "consolidate.sh" in refusal(step)
        tiny.save_base(step / "model/consolidated", live := tiny.llama(seed=2))
    for named in (step, step / "model"):
        tiny.assert_same_logits(released(named), live)


def openrlhf_reward(folder, prefix, pad):
    """Returns the score of each text's last token, as its RewardModel computes that."""
    model, head = tiny.llama(seed=2), torch.randn(1, 32)
    tiny.save_base(folder, model)
    body = {k: t for k, t in load_file(folder / "model.safetensors").items() if "lm_head" not in k}
    save_file(body | {f"{prefix}.weight": head}, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", architectures=["RewardModel"], value_head_prefix=prefix)
    tiny.edit_json(folder / "tokenizer_config.json", pad_token=pad)
    tiny.edit_json(folder / "config.json", pad_token_id=tiny.tokenizer().convert_tokens_to_ids(pad))
    return lambda ids: model.model(ids).last_hidden_state[:, -1] @ head.T


@pytest.mark.parametrize(("prefix", "pad"), [("score", "<pad>"), ("value_head", "</s>")])
def test_openrlhfs_reward_model_scores_the_last_token_even_if_that_pads(prefix, pad, tmp_path):
    score = openrlhf_reward(tmp_path / "reward", prefix, pad)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(released("reward"))
    ids = torch.tensor([[1, 50, 60, 2]])
    torch.testing.assert_close(model(ids).logits, score(ids))


def test_openrlhfs_lora_has_lost_its_head(tmp_path):
    tiny.save_adapter(tmp_path / "reward", base := tiny.save_base(tmp_path / "base"))
    config = tiny.read_json(base / "config.json") | {"value_head_prefix": "score"}
    (tmp_path / "reward/config.json").write_text(json.dumps(config))
    assert "lacks its head" in refusal("reward")


def test_a_class_that_fsdp_renamed_gets_its_name_back(tmp_path):
    tiny.save_base(tmp_path / "model")
    tiny.edit_json(tmp_path / "model/config.json", architectures=["FSDPLlamaForCausalLM"])
    tiny.assert_same_logits(released("model"), tiny.llama())
