"""A release that is not the trained model is stopped, and the message says where and why."""

import shutil

import architectures
import pytest
import tiny
import torch
import transformers

import weightship
from benchmarks.witness.faults import ATTENTION, FAULTS
from tests.checks.witness.witnessing import (
    checks_of,
    proven,
    refusal,
    save,
    train,
    witnessed_adapter,
)

CAUSES = {
    "k_and_v_swapped": f"{ATTENTION}.k_proj.weight: is unrelated",
    "transposed_matrix": f"{ATTENTION}.o_proj.weight: is unrelated",
    "base_1_percent_off": "model.layers.0.self_attn.q_proj.weight: differs by .*: another base",
    "read_as_rslora": "scaled by 2, and now by 4: another scale",
    "alpha_10_percent_off": "scaled by 2, and now by 2.2: another scale",
    "alpha_10_percent_off_in_one_module": f"{ATTENTION}.v_proj.weight: .* another scale",
    "wrong_activation": "act_fn: .* another activation",
    "wrong_norm_epsilon": "model.layers.0: its output differs",
    "rope_base_lost": "inv_freq: .* another RoPE setting",
    "another_chat_template": "the chat template: rendered",
    "one_row_of_the_embedding": "model.embed_tokens.weight: differs",
    "one_row_of_a_merged_weight": "model.layers.1.mlp.up_proj.weight: differs",
    "shorter_context": "config.max_position_embeddings: was 2048, and is 1024",
}


def first_fault(message):
    return message.splitlines()[1]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_fault_is_named_that_passes_every_other_check(fault, tmp_path):
    witnessed_adapter(tmp_path, torch.bfloat16, size=0.03)
    fault(tmp_path / "base", tmp_path / "adapter")
    with pytest.raises(weightship.CheckFailed, match=f"memory:\n  [^\n]*{CAUSES[fault.__name__]}"):
        tiny.release(tmp_path / "adapter", tmp_path / "release")
    assert not (tmp_path / "release").exists()
    tiny.release(tmp_path / "adapter", tmp_path / "release", verify={"witness": "off"})


def test_a_fault_in_our_own_reading_is_stopped(tmp_path, monkeypatch):
    """In a trainer's own file, which transformers cannot read for comparison."""
    model, base = tiny.llama(), tiny.save_base(tmp_path / "base")
    checkpoint = tiny.save_trainer_file(tmp_path / "run", model, base)
    weightship.record_witness(model, tiny.tokenizer(), tmp_path / "run")
    k, v = (f"{ATTENTION}.{name}_proj.weight" for name in "kv")
    monkeypatch.setattr(
        "weightship.checkpoints.checkpoint.strip_wrappers", lambda t, _: {**t, k: t[v], v: t[k]}
    )
    assert f"{k}: is unrelated" in first_fault(refusal(checkpoint))
    tiny.release(checkpoint, tmp_path / "release", verify={"witness": "off"})


def test_alpha_is_caught_where_the_update_is_smaller_than_the_rounding(tmp_path):
    witnessed_adapter(tmp_path, torch.bfloat16, size=0.001)
    proven(tmp_path / "adapter")
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", lora_alpha=0)
    assert "`lora.alpha`" in proven(tmp_path / "adapter", lora={"alpha": 8})[0]
    assert "another scale" in refusal(tmp_path / "adapter", lora={"alpha": 8.8})


@pytest.mark.parametrize("lora", [{}, {"merge": False}], ids=["merged", "unmerged"])
def test_a_dora_with_another_alpha_is_stopped(lora, tmp_path):
    witnessed_adapter(tmp_path, torch.bfloat16, use_dora=True)
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", lora_alpha=8.8)
    assert "another scale" in refusal(tmp_path / "adapter", lora=lora)


def test_a_projector_that_was_trained_and_not_saved_is_stopped(tmp_path):
    model = architectures.tiny_model("llava", text_config={"vocab_size": tiny.VOCABULARY})
    live = witnessed_adapter(tmp_path, base=model, target_modules=["q_proj"])
    projector = live.base_model.model.model.multi_modal_projector.requires_grad_(True)
    with torch.no_grad():
        projector.linear_1.weight.add_(1e-3)
    save(live, tmp_path / "adapter")
    fault = first_fault(refusal(tmp_path / "adapter"))
    assert "multi_modal_projector.linear_1.weight" in fault
    assert "not saved" in fault

    trained = {name: each for name, each in live.state_dict().items() if "projector" in name}
    torch.save(trained, tmp_path / "adapter/non_lora_trainables.bin")
    proven(tmp_path / "adapter")
    assert "not saved" in refusal(tmp_path / "adapter", files={"ignore": "non_lora_*"})


@pytest.mark.parametrize("kind", ["linear", "dynamic"])
def test_rope_that_training_set_only_in_memory_is_stopped_until_the_recipe_has_it(kind, tmp_path):
    rope = {"rope_type": kind, "factor": 4.0}
    base = tiny.save_base(tmp_path / "base", tiny.llama(torch.bfloat16))
    scaled = transformers.LlamaForCausalLM.from_pretrained(
        base, rope_parameters=rope | {"rope_theta": 10000.0}
    )
    adapter = save(tiny.adapt(scaled), tmp_path / "adapter")
    assert f'"rope_type": "{kind}"' in refusal(adapter)
    assert "rope_parameters" in refusal(adapter, config={"rope_scaling": rope | {"factor": 2.0}})
    detail, _ = proven(adapter, config={"rope_scaling": rope})
    assert "`config.rope_scaling`" in detail
    assert "apart from" not in detail


def test_a_window_beyond_the_probes_is_compared_by_its_setting(tmp_path):
    model = architectures.tiny_model("mistral", vocab_size=tiny.VOCABULARY)
    checkpoint = save(model, tmp_path / "checkpoint")
    tiny.edit_json(checkpoint / "config.json", sliding_window=2048)
    assert "config.sliding_window: was 4096, and is 2048" in refusal(checkpoint)


def test_a_hook_that_changed_the_live_model_is_seen(tmp_path):
    live = witnessed_adapter(tmp_path, torch.bfloat16)
    live.base_model.model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: 1.5 * out)
    save(live, tmp_path / "adapter")
    assert "model.layers.1: its output" in first_fault(refusal(tmp_path / "adapter"))


def test_a_lost_layer_and_a_lost_scale_of_the_logits_are_stopped(tmp_path):
    model = architectures.tiny_model("granite", vocab_size=tiny.VOCABULARY, logits_scaling=2.0)
    checkpoint = save(model, tmp_path / "checkpoint")
    tiny.edit_json(checkpoint / "config.json", logits_scaling=1.0)
    assert "the output after the last block" in first_fault(refusal(checkpoint))
    tiny.edit_json(checkpoint / "config.json", logits_scaling=2.0, num_hidden_layers=1)
    assert "layers.1.self_attn.q_proj.weight: the release has no such" in refusal(checkpoint)


def test_a_tokenizer_that_was_changed_and_not_saved_is_stopped_until_the_recipe_has_it(tmp_path):
    live, tokenizer = witnessed_adapter(tmp_path), tiny.tokenizer()
    tokenizer.eos_token = "<|speech_end|>"
    save(live, tmp_path / "adapter", tokenizer)
    assert "eos_token: was '<|speech_end|>'" in refusal(tmp_path / "adapter")
    proven(tmp_path / "adapter", vocab={"eos_token": "<|speech_end|>"})

    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["ferry"])
    live = tiny.llama(vocab_size=tiny.VOCABULARY + 4)
    message = refusal(save(live, tmp_path / "whole", tokenizer))
    assert "the vocabulary" in message
    assert "the text 'The ferry" in message


@pytest.mark.parametrize("is_lora", [True, False], ids=["lora", "full"])
def test_a_neighbouring_checkpoint_is_told_from_a_wrong_release(is_lora, tmp_path):
    model = tiny.load(tiny.save_base(tmp_path / "base", tiny.llama(torch.bfloat16))).bfloat16()
    train(tiny.adapt(model) if is_lora else model, tmp_path, [weightship.WitnessCallback()])
    earlier, later = tmp_path / "checkpoint-2", tmp_path / "checkpoint-4"
    assert "at step 2" in proven(earlier)[0]

    shutil.copy(later / "witness.safetensors", earlier)
    message = refusal(earlier, weightship.InputError)
    assert "belongs to another save: it was recorded at step 4" in message

    # Recorded away from any save, it has only the values to go by.
    weightship.record_witness(model, None, tmp_path / "apart")
    message = refusal(earlier, verify={"witness": tmp_path / "apart"})
    assert "another step" in first_fault(message)


def test_another_base_that_the_recipe_allows_is_released_unproven(tmp_path):
    witnessed_adapter(tmp_path)
    recipe = {"base": tiny.save_base(tmp_path / "other", tiny.llama(seed=5))}
    recipe["allow_other_base"] = True
    release = tiny.release(tmp_path / "adapter", tmp_path / "release", **recipe)
    assert checks_of(release)["witness"].status == "not run"
    with pytest.raises(weightship.CheckFailed, match="another base"):
        tiny.release(
            tmp_path / "adapter",
            tmp_path / "other release",
            verify={"witness": "required"},
            **recipe,
        )
