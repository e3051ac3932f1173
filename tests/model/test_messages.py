"""A refusal names its cause, and advises only what can help."""

import pytest
import tiny
import transformers

import weightship


def refusal(checkpoint, out, **recipe):
    with pytest.raises(weightship.InputError) as caught:
        tiny.release(checkpoint, out, **recipe)
    return str(caught.value)


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("unknown", [{"model_type": "new"}, {"architectures": ["NewForCausalLM"]}])
def test_trust_is_not_advised_for_a_model_without_code(unknown, trust, base, out):
    tiny.edit_json(base / "config.json", **unknown)
    message = refusal(base, out, trust_remote_code=trust)
    assert "upgrade transformers" in message
    assert "trust_remote_code" not in message


def test_filling_is_not_advised_if_the_base_itself_lacks_a_tensor(adapter, base, out):
    tiny.edit_tensors(
        base / "model.safetensors", lambda each: each.__delitem__("model.norm.weight")
    )
    message = refusal(adapter, out)
    assert "model.norm.weight" in message
    assert "fill_missing_from_base" not in message


def test_cause_under_a_validators_heading_is_quoted(base, out):
    tiny.edit_json(base / "config.json", num_attention_heads=5)
    assert "not a multiple of the number of attention heads" in refusal(base, out)


def test_bare_assertion_in_a_library_is_quoted(base, out, monkeypatch):
    def build(self, config):
        if config.rms_norm_eps > 1:
            raise AssertionError

    monkeypatch.setattr(transformers.LlamaForCausalLM, "__init__", build)
    tiny.edit_json(base / "config.json", rms_norm_eps=7.0)
    message = refusal(base, out)
    assert "a condition does not hold" in message
    assert "test_messages.py, in build" in message
