"""Models that name code of their own: code that is no longer needed, and code with odd inputs."""

import re

import families
import pytest
import tiny
import torch
import transformers

import weightship
from weightship.checks import behaviour

WRAPPER = """
import torch, transformers
class WrapperConfig(transformers.PretrainedConfig):
    model_type = "wrapper"
    def __init__(self, llm_config=None, **others):
        self.llm_config = transformers.LlamaConfig(**(llm_config or {{}}))
        super().__init__(**others)
class Wrapper(transformers.PreTrainedModel):
    config_class = WrapperConfig
    main_input_name = "pixel_values"
    def __init__(self, config):
        super().__init__(config)
        self.tower = torch.nn.Linear(3, 32)
        self.language_model = transformers.LlamaForCausalLM(config.llm_config)
        self.post_init()
    def forward(self, {arguments}):
        embedded = self.language_model.get_input_embeddings()(input_ids)
        embedded = embedded + image_flags.sum() * self.tower(pixel_values)
        return self.language_model(inputs_embeds=embedded)
"""
REQUIRED = "pixel_values, input_ids, image_flags"
OPTIONAL = "pixel_values=None, input_ids=None, image_flags=None"
INPUTS = {"pixel_values": torch.ones(3), "input_ids": tiny.IDS, "image_flags": torch.ones(1)}


@pytest.fixture(autouse=True)
def _own_modules(tmp_path_factory, monkeypatch):
    """Keeps the copies that transformers makes of custom code out of the user's cache."""
    folder = tmp_path_factory.getbasetemp() / "modules"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder))


@pytest.fixture
def phi(tmp_path):
    base = families.save_base(tmp_path / "base", "phi4")
    assert "/" in tiny.read_json(base / "config.json")["auto_map"]["AutoTokenizer"]
    return base


def test_card_loads_the_class_that_was_checked(phi, tmp_path, out, monkeypatch):
    live = families.save_lora(tmp_path / "adapter", phi)
    tiny.release(tmp_path / "adapter", out)
    code = re.search(r"(?s)```python\n(.*?)```", (out / "README.md").read_text())[1]
    monkeypatch.chdir(out)
    exec(code.replace("max_new_tokens=64", "max_new_tokens=1"), names := {})
    torch.testing.assert_close(tiny.logits(names["model"]), tiny.logits(live), atol=2e-4, rtol=0)


@pytest.mark.parametrize("trust", [False, True])
def test_full_fine_tune_loses_the_names_of_files_that_it_lacks(trust, phi, tmp_path, out):
    live = families.save_full(tmp_path / "checkpoint", phi)
    release = tiny.release(tmp_path / "checkpoint", out, trust_remote_code=trust)
    assert {c.name: c.status for c in release.manifest.checks}["checkpoint reading"] == "passed"
    served = transformers.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    torch.testing.assert_close(tiny.logits(served), tiny.logits(live), atol=2e-4, rtol=0)


def test_stale_code_that_is_trusted_points_to_the_built_in_class(phi, refused):
    refused(phi, "must never run", "remove trust_remote_code", trust_remote_code=True)


def save_wrapper(folder, arguments):
    """Saves a model like InternVL and a LoRA on it, and returns the adapter and the live model."""
    base = folder / "base"
    tiny.tokenizer().save_pretrained(base)
    (base / "wrapper.py").write_text(WRAPPER.format(arguments=arguments))
    (base / "config.json").write_text("{}")
    tiny.edit_json(
        base / "config.json",
        model_type="wrapper",
        llm_config=tiny.llama().config.to_diff_dict(),
        auto_map={"AutoConfig": "wrapper.WrapperConfig", "AutoModel": "wrapper.Wrapper"},
    )
    config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=True)
    model = transformers.AutoModel.from_config(config, trust_remote_code=True)
    model.save_pretrained(base)
    live = tiny.adapt(model, target_modules=["q_proj", "down_proj", "tower"])
    live.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return folder / "adapter", live


@pytest.mark.parametrize(("arguments", "dtype"), [(REQUIRED, "keep"), (OPTIONAL, "float16")])
def test_forward_with_own_inputs_is_checked_through_its_language_model(
    arguments, dtype, tmp_path, out
):
    adapter, live = save_wrapper(tmp_path, arguments)
    release = tiny.release(adapter, out, trust_remote_code=True, serving={"dtype": dtype})
    checks = {check.name: check for check in release.manifest.checks}
    assert "over 64 positions" in checks["behaviour end to end"].detail
    assert "`language_model`" in checks["behaviour end to end, the model's own forward"].detail
    assert "tower" in checks["behaviour end to end, other modules"].detail
    served = transformers.AutoModel.from_pretrained(out, trust_remote_code=True).float()
    with torch.no_grad():
        found, expected = served(**INPUTS).logits, live(**INPUTS).logits
    torch.testing.assert_close(found, expected, atol=2e-4 if dtype == "keep" else 0.01, rtol=0)


def test_miswired_language_model_is_caught(tmp_path, out, monkeypatch):
    adapter, _ = save_wrapper(tmp_path, REQUIRED)
    instantiate = behaviour.instantiate

    def without_last_layer(release, **options):
        model = instantiate(release, **options)
        model.language_model.config.num_hidden_layers = 1
        return model

    monkeypatch.setattr(behaviour, "instantiate", without_last_layer)
    with pytest.raises(weightship.CheckFailed, match="does not answer like its source"):
        tiny.release(adapter, out, trust_remote_code=True)
