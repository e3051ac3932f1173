"""`average`, against torch's own weight averaging of what PEFT merges."""

import copy
import shutil
from dataclasses import replace

import peft
import pytest
import task_models
import tiny
import torch
import transformers
from overfitting import STEPS
from safetensors.torch import load_file
from torch.optim.swa_utils import AveragedModel

import weightship
from tests.checkpoints.training.shipping import is_streamed, live_step, ship
from weightship import tasks
from weightship.checkpoints.training.picking import pick
from weightship.model import average
from weightship.recipe.loading import load_recipe

KINDS = {
    "whole": None,
    "dora, head and biases": {"use_dora": True, "modules_to_save": ["lm_head"], "bias": "all"},
    "embeddings": {"target_modules": ["embed_tokens", "q_proj"]},
    "trainable tokens": {"trainable_token_indices": tiny.IDS[0, :3].tolist()},
}


def mean_of(models):
    merged = [getattr(each, "merge_and_unload", lambda m=each: m)() for each in models]
    mean = AveragedModel(merged[0])
    for model in merged:
        mean.update_parameters(model)
    return mean.module


def trained(base, run, steps):
    return [peft.PeftModel.from_pretrained(tiny.load(base), run / f"checkpoint-{n}") for n in steps]


def assert_same_weights(release, model):
    found = tiny.load(release).state_dict()
    for name, expected in model.state_dict().items():
        torch.testing.assert_close(found[name][: len(expected)], expected, atol=1e-6, rtol=0)


def save_three(folder, model, settings):
    """Whole models, or adapters on `model`. Returns them, live."""
    base, models = tiny.save_base(folder / "base", model), []
    for step in (1, 2, 3):
        save = folder / f"run/checkpoint-{step}"
        if settings is None:
            models.append(copy.deepcopy(model))
            for parameter in models[-1].parameters():
                parameter.data += 0.002 * torch.randn_like(parameter)
            tiny.save_base(save, models[-1])
        else:
            models.append(tiny.save_adapter(save, base, seed=step, **settings))
    return models


def steps_of(checkpoint, count, **settings):
    found = pick(
        load_recipe({"checkpoint": checkpoint, "average": count, "output": "/o", **settings})
    )
    return [int(each.rpartition("-")[2]) for each in (found.checkpoint, *found.averaged)]


def test_the_best_three_of_a_real_training(base, run, losses, tmp_path):
    steps = sorted(list(losses)[:3], reverse=True)
    recipe = {"pick": "best", "average": 3, "vocab": {"add_tokens": ["<laugh>"]}, "verify": {}}
    release = ship(tmp_path, run / f"checkpoint-{STEPS[-1]}", **recipe)
    assert_same_weights(release.path, mean_of(trained(base, run, steps)))
    assert {"behaviour per module", "behaviour of the average"} <= {
        check.name for check in release.checks if check.status == "passed"
    }
    lineage = [record for record in release.manifest.inputs if record.role != "base"]
    assert [record.location for record in lineage] == [f"run/checkpoint-{n}" for n in steps]
    assert len({record.digest for record in lineage}) == 3
    assert ship(tmp_path, **recipe).status == "up to date"

    tiny.edit_tensors(
        run / f"checkpoint-{steps[-1]}/adapter_model.safetensors",
        lambda tensors: {name: 2 * tensor for name, tensor in tensors.items()},
    )
    assert ship(tmp_path, **recipe | {"verify": {"behaviour": False}}).id != release.id


@pytest.mark.parametrize("kind", KINDS)
def test_the_mean_is_that_of_the_merged_weights(kind, tmp_path):
    model = tiny.llama(attention_bias=True, tie_word_embeddings=kind != "embeddings")
    models = save_three(tmp_path, model, KINDS[kind])
    release = ship(tmp_path, average=3, verify={})
    assert is_streamed(release)
    if kind.startswith("dora"):  # PEFT's merge would tie its copy of the head to the embedding.
        for each in models:
            each.base_model.model.config.tie_word_embeddings = False
    assert_same_weights(release.path, mean_of(models))


@pytest.mark.parametrize("is_adapted", [False, True])
def test_experts(is_adapted, tmp_path):
    config = transformers.MixtralConfig(
        vocab_size=tiny.VOCABULARY, hidden_size=16, intermediate_size=24, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=2, num_local_experts=3,
    )  # fmt: skip
    experts = {
        "target_modules": [],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    }
    models = save_three(
        tmp_path, transformers.MixtralForCausalLM(config), experts if is_adapted else None
    )
    release = ship(tmp_path, average=3, verify={})
    assert is_streamed(release)
    assert_same_weights(release.path, mean_of(models))


def test_state_dicts_with_lora_inside_and_a_last_one_that_is_a_copy(base, tmp_path):
    models = [tiny.adapt(tiny.llama(seed=step), seed=step) for step in (1, 2)]
    for name, model in zip(("step=1", "step=2", "last"), (*models, models[1]), strict=True):
        torch.save({"state_dict": model.state_dict()}, tmp_path / f"{name}.ckpt")
    recipe = {"checkpoint": "*.ckpt", "base": str(base), "lora": {"alpha": 8}, "verify": {}}
    release = ship(tmp_path, average=2, **recipe)
    assert is_streamed(release)
    assert_same_weights(release.path, mean_of(models))


def test_bfloat16_is_rounded_after_the_mean_in_a_flow_of_ones_own(tmp_path):
    models = save_three(tmp_path, tiny.llama(torch.bfloat16), {})
    plan = tasks.merge_lora(tasks.load_checkpoint(tmp_path / "run", average=3), {"merge": True})
    with tasks.staging(tmp_path / "out") as staged:
        staged = tasks.verify_hashes(tasks.save_serving(plan, staged))
        tasks.publish(tasks.verify_behaviour(plan, staged))
    found, expected = load_file(tmp_path / "out/model.safetensors"), mean_of(models).state_dict()
    differing = sum((found[name] != expected[name].bfloat16()).sum() for name in expected)
    # Rounding each merge first would change a quarter of them.
    assert differing < 1e-3 * sum(tensor.numel() for tensor in expected.values())


@pytest.mark.parametrize("settings", [None, {"size": 0.02}], ids=["whole", "lora"])
def test_the_check_notices_a_checkpoint_that_is_left_out(settings, tmp_path, monkeypatch):
    save_three(tmp_path, tiny.llama(), settings)
    honest = average.Mean.array_reader
    monkeypatch.setattr(
        average.Mean, "array_reader", lambda m, *a: honest(replace(m, parts=m.parts[:2]), *a)
    )
    words = "not what PEFT computes" if settings else "not the mean of the 3"
    with pytest.raises(weightship.CheckFailed, match=words):
        ship(tmp_path, average=3, verify={})


def test_which_are_the_newest(run, tmp_path):
    assert steps_of(run / "checkpoint-*", 3) == steps_of(run, 3) == [30, 25, 20]
    assert steps_of(run / "checkpoint-15", 2) == [15, 10]
    (run / "checkpoint-25/trainer_state.json").unlink()
    tiny.edit_json(run / "checkpoint-20/trainer_state.json", log_history=[{"of": "another"}])
    assert steps_of(run / "checkpoint-*", 3) == [30, 15, 10]
    other = shutil.copytree(
        run / "checkpoint-5", tmp_path / "b/checkpoint-5", copy_function=shutil.copy
    )
    assert steps_of([run / "checkpoint-30", other], 2) == [30, 5]  # Its log shows it to be a copy.
    tiny.edit_json(other / "trainer_state.json", log_history=[{"of": "another"}])
    assert steps_of([run / "checkpoint-30", other], 2) == [5, 30]
    with pytest.raises(weightship.InputError, match="only 1 to take"):
        steps_of(tmp_path / "*/checkpoint-*", 2)


def test_an_average_goes_live_holds_its_place_and_can_be_rolled_back(run, best, tmp_path):
    recipe = {"pick": {"metric": "eval_loss"}, "average": 2}
    single = ship(tmp_path)
    mean = ship(tmp_path, **recipe)
    assert mean.promoted
    (run / f"checkpoint-{best}").rename(tmp_path / "aside")
    assert "a better checkpoint" in ship(tmp_path, **recipe).notes[-1]
    (tmp_path / "aside").rename(run / f"checkpoint-{best}")
    weightship.promote(single)
    assert not ship(tmp_path, **recipe, serving={"dtype": "float16"}).promoted
    assert live_step(tmp_path) == STEPS[-1]


def test_checkpoints_of_other_models_are_refused(base, tmp_path):
    tiny.save_base(tmp_path / "a", tiny.llama(hidden_act="gelu"))
    tiny.save_adapter(tmp_path / "b", base)
    tiny.save_adapter(tmp_path / "c", base, target_modules=["q_proj"])
    tiny.save_adapter(tmp_path / "d", tiny.save_base(tmp_path / "other", tiny.llama(seed=1)))
    for pair, words in [
        ([base, "./a"], "hidden_act"),
        (["./b", "./c"], "layers"),
        (["./b", "./d"], "the base"),
    ]:
        with pytest.raises(weightship.InputError, match=f"(?s)cannot be averaged.*{words}"):
            ship(tmp_path, checkpoint=pair, average=2)
    with pytest.raises(weightship.InputError, match="over merged weights"):
        ship(tmp_path, average=2, lora={"merge": False})


def test_embedders_whose_dense_layers_differ_are_refused(tmp_path):
    for seed, name in enumerate("ab"):
        task_models.save_embedder(tmp_path / name, seed=seed)
    with pytest.raises(weightship.InputError, match="different weights in 2_Dense/"):
        ship(tmp_path, checkpoint=["./a", "./b"], average=2)
