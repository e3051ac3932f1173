"""Chat templates of the usual shapes, each judged by the prompts that Ollama renders."""

import httpx
import pytest

import weightship
from tests.targets.gguf import kit
from weightship.model.model import Model
from weightship.targets.gguf import modelfile, ollama, stand_in

pytestmark = pytest.mark.slow

MODEL = Model("the model", {}, {}, trust_remote_code=False)
LLAMA = {"general.architecture": "llama"}
TEMPLATES = {
    "a default system prompt": kit.CHATML,
    "no system turn": kit.INSTRUCT,
    "a dated header, and trimming": (
        "{{ bos_token }}Today: {{ strftime_now('%d %b %Y, %B, %m') }}\n"
        "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}\n{% endfor %}<assistant>"
    ),
    "the system prompt in the first user turn": (
        "{% for m in messages %}{% if m.role == 'system' %}user: {{ m.content }}\n\n"
        "{% elif loop.index0 == 1 and messages[0].role == 'system' %}{{ m.content }};"
        "{% else %}{{ m.role }}: {{ m.content }};{% endif %}{% endfor %}assistant:"
    ),
    "replies without their reasoning": (
        "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' and '</think>' in "
        "m.content %}{{ m.content.split('</think>')[-1].lstrip('\\n') }}"
        "{% else %}{{ m.content }}{% endif %};{% endfor %}<assistant>"
    ),
    "text that means something to Go or a Modelfile": (
        '{% for m in messages %}{% raw %}{{ .System }} """ \\n\t\x7f\u200b \uff5c{% endraw %}'
        '{{ m.content }}"{% endfor %}""'
    ),
}


def tokenizer_with(template):
    tokenizer = kit.bpe(template=template)
    tokenizer.add_bos_token = "bos_token" in template
    return tokenizer


@pytest.mark.parametrize("shape", TEMPLATES)
def test_ollama_renders_what_transformers_does(shape, tmp_path):
    kit.ollama()
    tokenizer = tokenizer_with(TEMPLATES[shape])
    (tmp_path / "Modelfile").write_text(modelfile.render_modelfile(MODEL, tokenizer, "chat.gguf"))
    (check,) = ollama.check_modelfile(tmp_path / "Modelfile", LLAMA, MODEL, tokenizer, None)
    assert check.status == "passed"


def test_a_turn_that_transformers_refuses_is_refused():
    content = modelfile.render_modelfile(MODEL, tokenizer_with(kit.INSTRUCT), "chat.gguf")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    with stand_in.ollama_with_stand_in(kit.ollama(), content, LLAMA, kit.bpe()) as server:
        answer = server.post("/api/chat", json={"model": "release", "messages": messages})
    assert answer.status_code == httpx.codes.INTERNAL_SERVER_ERROR
    assert "has no form for" in answer.text


def test_a_template_that_numbers_its_turns_gets_no_modelfile(quick, tmp_path, out):
    template = "{% for m in messages %}[{{ loop.index }}] {{ m.content }}\n{% endfor %}>"
    release = kit.release(
        kit.save_model(tmp_path / "base", tokenizer=kit.bpe(template=template)), out
    )
    check = kit.checks(release)["Ollama Modelfile"]
    assert (check.status, check.detail[:16]) == ("not run", "none was written")
    assert {path.name for path in (out / "gguf").iterdir()} == {"README.md", "chat-F16.gguf"}
    assert [note for note in release.notes if "llama-server" in note]
    assert not [note for note in release.notes if " create " in note]


def test_a_template_that_drops_reasoning_from_every_role_is_named(quick, tmp_path):
    tokenizer = kit.bpe(template=kit.CHATML.replace("m.content", "m.content.split('</think>')[-1]"))
    checks = list(ollama.check_modelfile(tmp_path / "Modelfile", LLAMA, MODEL, tokenizer, None))
    assert [check.status for check in checks if "</think>" in check.detail] == ["not run"]


def test_a_system_prompt_that_moves_to_the_last_turn_is_refused_and_named(quick, tmp_path):
    template = (
        "{% for m in messages if m.role != 'system' %}[{{ m.role }}]"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}{% endfor %}"
    )
    tokenizer = kit.bpe(template=template)
    assert '"system"' not in modelfile.render_modelfile(MODEL, tokenizer, "chat.gguf")
    checks = ollama.check_modelfile(tmp_path / "Modelfile", LLAMA, MODEL, tokenizer, None)
    assert "Ollama Modelfile, system prompt" in [check.name for check in checks]


@pytest.mark.parametrize("architecture", ["gemma4", "laguna", "nemotron_h"])
def test_a_modelfile_whose_template_ollama_would_ignore_is_stopped(architecture, tmp_path):
    """The Modelfile is written as for a Llama, and only the file tells the architecture."""
    kit.ollama()
    tokenizer, path = kit.bpe(), tmp_path / "Modelfile"
    path.write_text(modelfile.render_modelfile(MODEL, tokenizer, "chat.gguf"))
    metadata = {"general.architecture": architecture}
    with pytest.raises(weightship.CheckFailed, match="Ollama renders a chat unlike transformers"):
        list(ollama.check_modelfile(path, metadata, MODEL, tokenizer, None))
