"""Every method in PEFT's registry is judged by the logits of the live, unmerged model."""

import pickle
import sys

import peft
import pytest
import tiny
import torch
from peft.import_utils import is_bnb_4bit_available, is_bnb_available
from peft.tuners.oft.layer import OFTRotationModule
from safetensors.torch import save_file

import weightship
from weightship import tasks
from weightship.checkpoints.files.truncation import describe_stalled_tail
from weightship.checkpoints.formats.safetensors_file import read_header
from weightship.checkpoints.witness import read_witness
from weightship.storage.files import LocalFile
from weightship.tensors.lazy import Stored

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
# With and without a bias, and square, wide and tall.
TARGETS = ["q_proj", "v_proj", "up_proj", "down_proj"]
# What a method needs to fit so small a model. Any other is given its defaults.
SMALL = {
    "ADALORA": {"init_r": 4, "target_r": 2, "total_step": 4},
    "ADAMSS": {"r": 8, "num_subspaces": 2},
    "BEFT": {"target_modules": ["q_proj", "v_proj"]},
    "BOFT": {"boft_n_butterfly_factor": 2},
    "C3A": {"block_size": 8},
    "FOURIERFT": {"n_frequency": 40, "scaling": 30.0},
    "FROD": {"progressbar": False},
    "GRALORA": {"r": 4, "alpha": 8},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm", "norm"]},
    "MISS": {"r": 8},
    "OFT": {"oft_block_size": 8},
    "PSOFT": {"r": 4, "psoft_alpha": 4},
    "RANDLORA": {"r": 4, "randlora_alpha": 8},
    "ROAD": {"group_size": 8},
    "SHIRA": {"r": 2},
    "TRAINABLE_TOKENS": {"target_modules": None, "token_indices": tiny.IDS[0, :3].tolist()},
    "VBLORA": {"num_vectors": 8, "vector_length": 8},
    "WAVEFT": {"n_frequency": 40, "scaling": 2.0},
}
WITHOUT_MERGE = {"ADAPTION_PROMPT", "LILY", "POLY", "SHADOW", "XLORA"} | {
    method.value
    for method, config in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()
    if issubclass(config, peft.PromptLearningConfig)
}
METHODS = sorted(method.value for method in peft.PEFT_TYPE_TO_CONFIG_MAPPING)


@pytest.fixture
def base(tmp_path):
    model = tiny.llama(attention_bias=True, tie_word_embeddings=True, num_hidden_layers=1)
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return tiny.save_base(tmp_path / "base", model)


def train(method, model, folder, seed=1, size=0.05, **settings):
    """Saves an adapter whose trainable tensors have all moved, and returns the live model."""
    torch.manual_seed(seed)
    settings = {"target_modules": TARGETS} | SMALL.get(method, {}) | settings
    live = peft.get_peft_model(model, peft.PEFT_TYPE_TO_CONFIG_MAPPING[method](**settings))
    with torch.no_grad():
        for parameter in live.parameters():
            if parameter.requires_grad:
                parameter.add_(size * torch.randn_like(parameter))
    live.save_pretrained(folder)
    return live.eval()


@pytest.mark.parametrize("method", METHODS)
def test_method_is_merged_as_it_ran_or_refused(method, base, tmp_path, out, refused):
    folder = tmp_path / "adapter"
    if method in WITHOUT_MERGE:
        train("IA3", tiny.load(base), folder)
        tiny.edit_json(folder / CONFIG, peft_type=method)
        refused(folder, method, "No weights do that")
        return
    live = train(method, tiny.load(base), folder)
    assert not torch.allclose(tiny.logits(live), tiny.logits(tiny.load(base)), atol=2e-3)
    weightship.record_witness(live, tiny.tokenizer(), folder)
    release = tiny.release(folder, out, verify={"witness": "required"})
    tiny.assert_same_logits(out, live)
    checks = {check.name: check for check in release.checks}
    assert {check.status for check in release.checks} == {"passed"}
    assert "behaviour per module" in checks
    assert "(streamed)" in checks["loads in transformers"].detail


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("OFT", {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["norm"]}),
        ("ROAD", {"modules_to_save": ["lm_head"]}),
        ("BOFT", {"bias": "all"}),
        ("LORA", {"use_bdlora": peft.BdLoraConfig(TARGETS[:2], TARGETS[2:], nblocks=2)}),
        ("VERA", {"save_projection": False}),
        ("VBLORA", {"save_only_topk_weights": True}),
    ],
)
def test_options_of_a_method(method, settings, base, tmp_path, out):
    live = train(method, tiny.load(base), tmp_path / "adapter", **settings)
    tiny.release(tmp_path / "adapter", out)
    tiny.assert_same_logits(out, live)


def test_gloras_buffers_of_zeros_are_no_sign_of_a_stalled_download(tmp_path, out):
    model = tiny.llama(intermediate_size=1024, num_hidden_layers=1)
    live = train("GLORA", tiny.load(tiny.save_base(tmp_path / "base", model)), tmp_path / "adapter")
    tiny.release(tmp_path / "adapter", out, verify={"behaviour": False})
    tiny.assert_same_logits(out, live)


def test_zeros_that_end_another_tensor_named_zeros_are_a_stalled_download(tmp_path):
    file = tmp_path / "model.safetensors"
    save_file({"layer.zeros": torch.randn(64, 64)}, file)
    file.write_bytes(file.read_bytes()[:-5000] + bytes(5000))
    opened = LocalFile(file)
    assert "layer.zeros" in describe_stalled_tail(opened, read_header(opened)[0])


@pytest.mark.skipif(not hasattr(OFTRotationModule, "rotate"), reason="this PEFT has only `merge`")
@pytest.mark.parametrize("settings", [{}, {"block_share": True}, {"coft": True, "eps": 0.1}])
def test_oft_is_merged_without_building_its_whole_rotation(
    settings, base, tmp_path, out, monkeypatch
):
    live = train("OFT", tiny.load(base), tmp_path / "adapter", **settings)
    monkeypatch.delattr(OFTRotationModule, "_block_diagonal")
    tiny.release(tmp_path / "adapter", out)
    tiny.assert_same_logits(out, live)


def test_adalora_whose_ranks_were_pruned(base, tmp_path, out):
    live = train("ADALORA", tiny.load(base), tmp_path / "adapter", size=0.2)
    live(tiny.IDS, labels=tiny.IDS).logits.square().mean().backward()
    for step in (1, 4):
        live.base_model.update_and_allocate(step)
    live.save_pretrained(tmp_path / "adapter")
    ranks = tiny.read_json(tmp_path / "adapter" / CONFIG)["rank_pattern"]
    assert not all(map(all, ranks.values()))
    tiny.release(tmp_path / "adapter", out)
    tiny.assert_same_logits(out, live)


@pytest.mark.parametrize("method", ["IA3", "VERA", "BEFT"])
def test_unmerged_release_loads_in_peft(method, base, tmp_path, out):
    live = train(method, tiny.load(base), tmp_path / "adapter", target_modules=TARGETS)
    tiny.release(tmp_path / "adapter", out, lora={"merge": False})
    loaded = peft.PeftModel.from_pretrained(tiny.load(base), out)
    torch.testing.assert_close(tiny.logits(loaded), tiny.logits(live))


@pytest.mark.parametrize("method", ["OFT", "ADAMSS", "FROD", "OSF"])
def test_witness_of_a_training_in_bfloat16_shows_another_step(method, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", tiny.llama(torch.bfloat16))
    live = train(method, tiny.load(base).bfloat16(), tmp_path / "adapter")
    weightship.record_witness(live, tiny.tokenizer(), tmp_path / "adapter")
    tiny.release(tmp_path / "adapter", out, verify={"witness": "required"})
    train(method, tiny.load(base), tmp_path / "other", seed=2)
    weightship.record_witness(live, tiny.tokenizer(), tmp_path / "other")
    with pytest.raises(weightship.CheckFailed, match="q_proj"):
        tiny.release(tmp_path / "other", tmp_path / "stopped")


@pytest.mark.parametrize("method", ["FROD", "OSF"])
def test_autocast_excuses_no_rounding_of_float32_factors(method, base, tmp_path, out):
    folder = tmp_path / "adapter"
    live = train(method, tiny.load(base), folder, size=0.01)
    with torch.autocast("cpu", torch.bfloat16):
        weightship.record_witness(live, tiny.tokenizer(), folder)
    assert read_witness(LocalFile(folder / "witness.safetensors")).precision == "bfloat16"
    tiny.release(folder, out, verify={"witness": "required"})
    train(method, tiny.load(base), folder, size=0.0102)
    with pytest.raises(weightship.InputError, match="another step"):
        tiny.release(folder, tmp_path / "stopped")


def test_average_is_the_mean_of_the_merges(base, tmp_path, out):
    steps = [train("OFT", tiny.load(base), tmp_path / f"run/checkpoint-{n}", n) for n in (1, 2)]
    tiny.release(tmp_path / "run/checkpoint-*", out, average=2)
    first, second = (step.merge_and_unload().state_dict() for step in steps)
    for name, found in tiny.load(out).state_dict().items():
        torch.testing.assert_close(found, (first[name] + second[name]) / 2)


@pytest.mark.skipif("PACA" not in METHODS, reason="this PEFT has no PaCA")
def test_merge_that_is_wrong_in_peft_is_stopped(base, tmp_path, out, monkeypatch):
    # One column of 48 is trained, which the one-hot inputs do not meet.
    train("PACA", tiny.load(base), tmp_path / "adapter", r=1, paca_alpha=1, size=0.01)
    merge = peft.tuners.paca.layer.Linear.merge

    def forgetful(layer):
        return None if layer.in_features == 48 else merge(layer)

    monkeypatch.setattr(peft.tuners.paca.layer.Linear, "merge", forgetful)
    with pytest.raises(weightship.CheckFailed, match=r"down_proj: .* dense inputs") as stopped:
        tiny.release(tmp_path / "adapter", out)
    assert "down_proj.weight" not in str(stopped.value)
    assert not out.exists()


def test_what_cannot_be_done_is_refused_with_its_cause(base, tmp_path, refused):
    oft, lora = tmp_path / "oft", tmp_path / "lora"
    train("OFT", tiny.load(base), oft)
    train("LORA", tiny.load(base), lora)
    refused(lora, "OFT", "added up", lora={"adapters": [{"path": oft}]})
    refused(base, "OFT", "scale", lora={"adapters": [{"path": oft, "weight": 0.5}]})
    ties = {"method": "ties", "density": 0.5}
    refused(base, "OFT", "pruned", lora={"adapters": [{"path": oft}], "combine": ties})
    refused(oft, "no lora_alpha", lora={"alpha": 2})

    train("BEFT", tiny.load(base), tmp_path / "beft", target_modules=TARGETS)
    refused(tmp_path / "beft", "down_proj", "no bias", "lora.merge: false")
    train("IA3", tiny.load(base), tmp_path / "idle", size=0)
    for merge in (True, False):
        refused(tmp_path / "idle", "changes no weight", lora={"merge": merge})

    tiny.edit_json(oft / CONFIG, next_years_trick=True)
    refused(oft, "next_years_trick")
    tiny.edit_json(oft / CONFIG, next_years_trick=False, target_modules=["k_proj", *TARGETS[1:]])
    refused(oft, "lacks", "k_proj.oft_R", "q_proj.oft_R")
    tiny.edit_json(oft / CONFIG, peft_type="NEXT_YEARS")
    refused(oft, "NEXT_YEARS", "does not know")


def test_whole_model_with_the_layers_of_another_method_is_refused(base, tmp_path, refused):
    live = train("OFT", tiny.load(base), tmp_path / "adapter")
    refused(tiny.save_base(tmp_path / "whole", live.get_base_model()), "no LoRA", "oft_R")


def test_adapters_are_merged_in_turn_as_the_refusal_advises(base, tmp_path, out):
    first = train("IA3", tiny.load(base), tmp_path / "first")
    train("OFT", tiny.load(base), tmp_path / "second")
    tiny.release(tmp_path / "first", tmp_path / "half")
    further = {"adapters": [{"path": tmp_path / "second"}]}
    tiny.release(tmp_path / "half", out, lora=further, allow_other_base=True)
    live = peft.PeftModel.from_pretrained(first.merge_and_unload(), tmp_path / "second")
    tiny.assert_same_logits(out, live)


def test_a_worker_merges_a_module_from_its_weights_alone(base, tmp_path, monkeypatch):
    live = train("VERA", tiny.load(base), tmp_path / "adapter")
    plan = tasks.merge_lora(tasks.load_checkpoint(str(tmp_path / "adapter")))
    name = "model.layers.0.mlp.up_proj.weight"
    sent = pickle.loads(pickle.dumps(plan.release.model.tensors[name]))
    read, reader = [], Stored.array_reader

    def noting(tensor, on_read=None):
        if tensor.file.name == "model.safetensors" and len(tensor.shape) > 1:
            read.append(tensor.shape)
        return reader(tensor, on_read)

    monkeypatch.setattr(Stored, "array_reader", noting)
    torch.testing.assert_close(sent.load(), live.merge_and_unload().get_parameter(name))
    assert read == [(48, 32)]


@pytest.mark.parametrize("method", ["LORA", "IA3"])
def test_bitsandbytes_is_not_imported(method, base, tmp_path, out, monkeypatch):
    train(method, tiny.load(base), tmp_path / "adapter")
    (tmp_path / "path").mkdir()
    (tmp_path / "path/bitsandbytes.py").write_text("raise SystemExit('asks the Hub for a kernel')")
    monkeypatch.syspath_prepend(tmp_path / "path")
    monkeypatch.delitem(sys.modules, "bitsandbytes", raising=False)
    tiny.release(tmp_path / "adapter", out)
    assert "bitsandbytes" not in sys.modules
    assert is_bnb_available()  # For a training that follows.
    is_bnb_available.cache_clear()
    is_bnb_4bit_available.cache_clear()
