"""What llama.cpp cannot convert, load or prompt is refused before any weight is written."""

import families
import pytest
import tiny
from tokenizers import AddedToken

import weightship
from tests.targets.gguf import kit
from weightship.targets.gguf import converter, dry_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]


@pytest.fixture
def planned(out, monkeypatch):
    """Plans a release, and writes nothing of it."""
    monkeypatch.setattr(dry_run, "_passed", set())
    return lambda model: weightship.run(
        {"checkpoint": model, "output": out, "gguf": True}, dry_run=True
    )


def test_an_assertion_of_the_converter_is_quoted(tmp_path, planned):
    base = families.save_base(tmp_path / "base", "gemma3_text", attn_logit_softcapping=20.0)
    with pytest.raises(weightship.InputError, match=r"gemma\.py.*attn_logit_softcapping") as error:
        planned(base)
    assert "AssertionError" not in str(error.value)


def test_a_setting_that_llama_cpp_misses(tmp_path, planned, monkeypatch):
    base = families.save_base(tmp_path / "base", "nemotron_h")
    monkeypatch.setattr(converter, "correct_converter", lambda conversion: None)
    with pytest.raises(weightship.InputError, match="cannot run NemotronH"):
        planned(base)


def test_a_tokenizer_that_llama_cpp_gets_wrong(tmp_path, planned):
    tokenizer = kit.bpe()
    tokenizer.add_tokens([AddedToken("<pause>", rstrip=True)])
    with pytest.raises(weightship.CheckFailed, match="does not tokenize like"):
        planned(kit.save_model(tmp_path / "base", tokenizer=tokenizer))


def test_it_runs_once_for_a_model_and_its_files_take_no_space(base, tmp_path, planned, monkeypatch):
    used = []

    def run(function, *arguments):
        result = kit.in_a_fork(function, *arguments)
        if function is converter.convert:
            paths = (arguments[0].model / "model.safetensors", arguments[0].outputs["F16"])
            used.append(max(path.stat().st_blocks * 512 / path.stat().st_size for path in paths))
        return result

    monkeypatch.setattr(dry_run, "run_isolated", run)
    planned(base)
    planned(base)
    assert len(used) == 1 and used[0] < 0.2
    changed = kit.save_model(tmp_path / "changed")
    tiny.edit_json(changed / "config.json", rms_norm_eps=1e-4)
    planned(changed)
    assert len(used) == 2
