"""Factors for each expert, judged by a live model whose experts are linear layers of their own."""

import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import weightship
from weightship.model.lora.variants import experts

SAMPLES = Path(__file__).parents[4] / "shared/samples/families"
WEIGHTS = "adapter_model.safetensors"
SIZES = {
    "vocab_size": tiny.VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "head_dim": 8,
    "num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2,
    "initializer_range": 0.1,
}  # fmt: skip


def linear(weight, bias=None):
    layer = nn.Linear(*weight.shape[::-1], bias=bias is not None)
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    return layer


def routed(outputs, indices, weights):
    chosen = torch.stack(outputs, 1).take_along_dim(indices[..., None], 1)
    return (chosen * weights[..., None]).sum(1)


class SingleExperts(nn.ModuleList):
    def __init__(self, fused):
        super().__init__(
            nn.ModuleDict(
                {"gate_proj": linear(gate), "up_proj": linear(up), "down_proj": linear(down)}
            )
            for gate, up, down in zip(*fused.gate_up_proj.chunk(2, 1), fused.down_proj, strict=True)
        )

    def forward(self, x, indices, weights):
        outputs = [e.down_proj(nn.functional.silu(e.gate_proj(x)) * e.up_proj(x)) for e in self]
        return routed(outputs, indices, weights)


class UnslothMLP(nn.Module):
    """gpt-oss's mixture under the names that unsloth gives its layers."""

    def __init__(self, mlp):
        super().__init__()
        self.router = nn.ModuleDict({"linear": linear(mlp.router.weight, mlp.router.bias)})
        self.experts, self.gate = nn.ModuleDict(), mlp.experts._apply_gate
        for name in ("gate_up_proj", "down_proj"):
            weights, biases = getattr(mlp.experts, name), getattr(mlp.experts, f"{name}_bias")
            self.experts[f"{name}s"] = nn.ModuleList(map(linear, weights.mT, biases))

    def forward(self, hidden):
        x, pairs = hidden.flatten(0, 1), zip(*self.experts.values(), strict=True)
        scores, indices = self.router.linear(x).topk(2)
        outputs = [down(self.gate(up(x))) for up, down in pairs]
        return routed(outputs, indices, scores.softmax(-1)).view_as(hidden), None


def qwen(base, *, is_stored_fused):
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**SIZES, num_experts=3, moe_intermediate_size=16)
    model = transformers.Qwen3MoeForCausalLM(config)
    model = tiny.load(tiny.save_base(base, model, save_original_format=not is_stored_fused))
    assert ("experts.down_proj" in str(list(load_file(base / "model.safetensors")))) is (
        is_stored_fused
    )
    for layer in model.model.layers:
        layer.mlp.experts = SingleExperts(layer.mlp.experts)
    model.config.model_type = "unfused"  # Or PEFT would look for the fused experts.
    return model


def gpt_oss(base):
    torch.manual_seed(0)
    config = transformers.GptOssConfig(**SIZES, num_local_experts=3, intermediate_size=32)
    model = transformers.GptOssForCausalLM(config)  # As published, down_proj is square.
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.1)
    model = tiny.load(tiny.save_base(base, model))
    for layer in model.model.layers:
        layer.mlp = UnslothMLP(layer.mlp)
    return model


def save(model, folder, **settings):
    live = tiny.adapt(model, **settings)
    live.save_pretrained(folder, save_embedding_layers=False)
    return live


@pytest.mark.parametrize("is_stored_fused", [True, False], ids=["fused", "apart"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lora_dropout": 0.1, "use_rslora": True, "rank_pattern": {"1.up_proj": 2, "q_proj": 3}},
        {"target_modules": r".*\.experts\.[02]\.up_proj"},
    ],
    ids=["all", "ranks", "some"],
)
def test_factors_for_each_expert(settings, is_stored_fused, tmp_path, out):
    model = qwen(tmp_path / "base", is_stored_fused=is_stored_fused)
    live = save(model, tmp_path / "adapter", **settings)
    release = tiny.release(tmp_path / "adapter", out)
    tiny.assert_same_logits(out, live)
    assert {check.status for check in release.checks} == {"passed"}


@pytest.mark.parametrize("base", ["published", "unsloth's"])
def test_unsloths_layers_for_gpt_oss(base, tmp_path, out):
    model = gpt_oss(tmp_path / "base")
    published = set(load_file(tmp_path / "base/model.safetensors"))
    if base == "unsloth's":
        model.save_pretrained(tmp_path / "base")
    targets = r".*\.(q_proj|router\.linear|(gate_up|down)_projs\.\d+)"
    live = save(model, tmp_path / "adapter", target_modules=targets)
    weightship.record_witness(live, tiny.tokenizer(), tmp_path / "adapter")
    tiny.release(tmp_path / "adapter", out, verify={"witness": "required"})
    tiny.assert_same_logits(out, live)
    assert set(load_file(out / "model.safetensors")) == published


def test_update_in_the_wrong_expert_is_stopped(tmp_path, out, monkeypatch):
    save(gpt_oss(tmp_path / "base"), tmp_path / "adapter", target_modules=r".*down_projs\.0")
    slot_of = experts.slot_of
    monkeypatch.setattr(experts, "slot_of", lambda model, name: slot_of(model, f"{name[:-1]}1"))
    with pytest.raises(weightship.CheckFailed, match=r"experts\.down_proj: off by"):
        tiny.release(tmp_path / "adapter", out)


def test_what_cannot_be_done_is_refused_with_its_cause(tmp_path, refused):
    adapter = tmp_path / "adapter"
    save(gpt_oss(tmp_path / "base"), adapter, target_modules=r".*_projs\.\d+")
    refused(adapter, "single experts", "lora.merge: true", lora={"merge": False})
    lost = "layers.1.mlp.experts.down_projs.2"
    tiny.edit_tensors(adapter / WEIGHTS, lambda ts: {k: t for k, t in ts.items() if lost not in k})
    refused(adapter, "lacks", lost)
    tiny.edit_json(adapter / "adapter_config.json", use_dora=True)
    refused(adapter, "DoRA", "single experts")


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the shared samples are absent")
@pytest.mark.parametrize("name", ["factors-for-each-expert", "oft-adapter"])
def test_sample(name, tmp_path, out):
    folder = shutil.copytree(SAMPLES / name, tmp_path / name)
    tiny.release(folder / "adapter", out)
    inputs = load_file(folder / "expected.safetensors")
    expected = inputs.pop("logits")
    torch.testing.assert_close(tiny.load(out)(**inputs).logits, expected, atol=2e-4, rtol=0)
