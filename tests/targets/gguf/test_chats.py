"""Tools and thinking, from the release to the prompts that llama-server and Ollama build."""

import shlex
from pathlib import Path

import httpx
import pytest
import torch
import transformers

import weightship
from tests.targets.gguf import kit
from weightship.checks.server.recording import CONVERSATION
from weightship.inference.chat import conversation, render
from weightship.targets.gguf import chat, jinja_template, metadata, modelfile, ollama

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

QUESTION = [{"role": "user", "content": "Is it far?"}]
ASK = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}"
    '<call>{"name": "{{ call.function.name }}", '
    '"arguments": {{ call.function.arguments | tojson }}}'
    "</call>{% endfor %}<|im_end|>\n{% endfor %}"
)
TOOLS = "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
NO_THOUGHTS = "<think></think>"
THINKING = {
    "on": f"{{% if enable_thinking is false %}}{NO_THOUGHTS}{{% endif %}}",
    "off": f"{{% if enable_thinking %}}<think>{{% else %}}{NO_THOUGHTS}{{% endif %}}",
    "neither": (
        "{% if enable_thinking is defined %}"
        f"{{{{ '<think>' if enable_thinking else '{NO_THOUGHTS}' }}}}{{% endif %}}"
    ),
}
TOOL_CHECKS = [
    "gguf chat template, tool definitions",
    "gguf chat template, a tool call and its result",
]


def release_with(template, folder, family="llama"):
    base = kit.save_model_to_serve(folder / "base", family=family)
    (base / "chat_template.jinja").write_text(template)
    return kit.release(base, folder / "out")


def printed(release, program):
    """The command for `program` that the run printed, or None."""
    lines = (shlex.split(n.split("`")[1]) for n in release.notes if n.startswith("To serve"))
    return next((line for line in lines if Path(line[0]).name == program), None)


def statuses(release, names):
    return [kit.checks(release)[name].status for name in names]


def expected_prompt(release, messages=QUESTION, think=None, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(release.path)
    options |= {} if think is None else {"enable_thinking": think}
    options.setdefault("add_generation_prompt", True)
    return tokenizer.apply_chat_template(messages, tokenize=False, **options)


def ask_ollama(url, name, **request):
    request = {"model": name, "messages": QUESTION, "stream": False} | request
    request["options"] = {"num_predict": 1, "num_thread": 1}
    return httpx.post(f"{url}/api/chat", json=request, timeout=300, trust_env=False)


def ollama_prompt(url, name, **request):
    answer = ask_ollama(url, name, _debug_render_only=True, **request)
    return answer.json()["_debug_info"]["rendered_template"]


@pytest.fixture
def with_ollama(monkeypatch):
    monkeypatch.setattr(ollama, "find_ollama", kit.ollama)


@pytest.mark.parametrize("default", THINKING)
def test_the_printed_commands_keep_the_default_for_thinking(default, with_ollama, tmp_path):
    release = release_with(TOOLS + TURNS + ASK + THINKING[default], tmp_path)
    assert statuses(release, [*TOOL_CHECKS, "Ollama Modelfile"]) == ["passed"] * 3
    with kit.llama_server(*printed(release, "llama-server")) as url:
        assert kit.verify(release, url)[0] == 0
    if default == "off":
        with (
            kit.llama_server(*printed(release, "llama-server")[:-2]) as url,
            pytest.raises(weightship.CheckFailed, match="--reasoning"),
        ):
            weightship.verify(release, server=url)
    with kit.ollama_server(tmp_path / "home") as (url, run):
        run(*printed(release, "ollama"))
        assert kit.verify(release, url)[0] == 0
        for think in (None, False):
            assert ollama_prompt(url, "chat", think=think) == expected_prompt(release, think=think)
        tool = {"type": "function", "function": {"name": "wait"}}
        assert ask_ollama(url, "chat", tools=[tool]).status_code == httpx.codes.BAD_REQUEST
        if default != "on":
            assert ask_ollama(url, "chat", think=True).status_code == httpx.codes.BAD_REQUEST
            assert statuses(release, ["Ollama Modelfile, thinking on"]) == ["not run"]
            assert "Every version of Ollama refuses `think: true` and tools" in card(release)
            return
        assert ollama_prompt(url, "chat", think=True) == expected_prompt(release, think=True)
        # This is how Ollama asks for the answer in a `format`, once the model has thought.
        reply = {"role": "assistant", "content": "It is"}
        assert ollama_prompt(
            url, "chat", messages=[*QUESTION, reply | {"thinking": "Hm."}]
        ) == expected_prompt(
            release,
            [*QUESTION, reply | {"reasoning_content": "Hm."}],
            add_generation_prompt=False,
            continue_final_message=True,
        )
    assert "`think` works in version 0.24" in card(release)
    assert "Tools need llama-server or Ollama 0.30" in card(release)


def card(release):
    return " ".join((release.path / "README.md").read_text().split())


def save_thinker(folder, reply):
    """A model that gives `reply` to the questions of `verify --server`."""
    tokenizer = kit.bpe(template=TURNS + ASK + THINKING["on"])
    tokenizer.add_tokens(["<think>", "</think>"])
    kit.save_model(folder, "qwen3", tokenizer, torch.float32, head_dim=16)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    chats = [conversation(["user", "assistant"] * 3, CONVERSATION[:n]) for n in (1, 3, 5)]
    prompts = [tokenizer.encode(render(tokenizer, each)) for each in chats]
    answer = tokenizer.encode(reply + tokenizer.eos_token)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for prompt in prompts * 20:
        labels = torch.tensor([[-100] * len(prompt) + answer])
        model(torch.tensor([prompt + answer]), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder


def test_a_model_that_thinks_in_ollama(with_ollama, tmp_path):
    thinker = save_thinker(tmp_path / "thinker", "<think>\nthe bread\n</think>\n\nthe boat")
    release = kit.release(thinker, tmp_path / "out")
    with kit.ollama_server(tmp_path / "home") as (url, run):
        run(*printed(release, "ollama"))
        request = {"model": "chat", "messages": conversation(["user"], CONVERSATION)}
        answer = httpx.post(
            f"{url}/api/chat", json=request | {"stream": False}, timeout=300, trust_env=False
        )
        message = answer.json()["message"]
        assert (message["thinking"].strip(), message["content"]) == ("the bread", "the boat")
        # Ollama lists no log-probabilities for the tags, or for the blanks after them.
        status, findings = kit.verify(release, url)
        assert (status, findings["answers"], findings["stops"]) == (0, "passed", "passed")
        other = save_thinker(tmp_path / "other", "<think>\nthe flour\n</think>\n\nthe ferry")
        assert kit.verify(kit.release(other, tmp_path / "apart/out"), url)[0] == 1


def test_a_command_that_loses_the_default_for_thinking_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(chat, "server_options", lambda model, tokenizer: ())
    with pytest.raises(weightship.CheckFailed, match="unlike transformers, for one question"):
        release_with(TURNS + ASK + THINKING["off"], tmp_path)


def test_a_modelfile_that_ignores_think_is_stopped(with_ollama, tmp_path, monkeypatch):
    right = modelfile.render_modelfile
    monkeypatch.setattr(
        modelfile, "render_modelfile", lambda *given: right(*given).replace(".IsThinkSet", "false")
    )
    with pytest.raises(weightship.CheckFailed, match="Ollama renders a chat unlike transformers"):
        release_with(TURNS + ASK + THINKING["on"], tmp_path)


def test_variables_that_llama_server_sets_otherwise_are_put_right(tmp_path, monkeypatch):
    """As in Llama 3.1's template and OLMo 3's."""
    template = (
        "Today is {{ date_string | default('1 May 2020') }}."
        "{% if tools is not none %}{{ tools | tojson }}{% endif %}"
    ) + TURNS
    release = release_with(template + ASK, tmp_path / "right")
    assert statuses(release, ["gguf chat template", *TOOL_CHECKS]) == ["passed"] * 3
    monkeypatch.setattr(metadata, "template_entries", lambda tokenizer: {})
    with pytest.raises(weightship.CheckFailed, match="llama-server"):
        release_with(template + ASK, tmp_path / "wrong")


def test_a_template_that_needs_no_help_is_shipped_as_it_is():
    dated = "{{ date_string | default(strftime_now('%d %b %Y')) }}"
    for template in (kit.CHATML, dated + TOOLS + TURNS + ASK + THINKING["off"], None):
        assert jinja_template.template_entries(kit.bpe(template=template)) == {}


def test_a_template_with_no_place_for_tools_claims_nothing_of_them(tmp_path):
    release = release_with(kit.CHATML, tmp_path)
    assert not set(TOOL_CHECKS) & kit.checks(release).keys()
    assert "Ollama" not in " ".join(release.manifest.changes)
    assert printed(release, "llama-server")[-2:] == ["--alias", "chat"]


def test_tools_that_llama_server_renders_otherwise_are_not_passed(tmp_path):
    """Its Jinja has no `pprint`."""
    release = release_with(TOOLS.replace("tojson", "pprint") + TURNS + ASK, tmp_path)
    assert statuses(release, ["gguf chat template", *TOOL_CHECKS]) == ["passed", *["not run"] * 2]
    assert "do not send this model tools" in kit.checks(release)[TOOL_CHECKS[0]].detail


def test_a_file_whose_template_differs_only_for_tools_is_stopped(tmp_path, monkeypatch):
    template = TOOLS + TURNS + ASK
    wrong = {jinja_template.TEMPLATE_KEY: template.replace("Tools:", "Functions:")}
    monkeypatch.setattr(metadata, "template_entries", lambda tokenizer: wrong)
    with pytest.raises(weightship.CheckFailed, match="unlike transformers, for tool definitions"):
        release_with(template, tmp_path)


def test_a_second_template_for_tools_is_proven(tmp_path):
    templates = {"default": kit.CHATML, "tool_use": TOOLS + TURNS + ASK}
    base = kit.save_model(tmp_path / "base", tokenizer=kit.bpe(template=templates))
    release = kit.release(base, tmp_path / "out")
    assert statuses(release, TOOL_CHECKS) == ["passed"] * 2
    assert "Ollama refuses them" in card(release)


def test_reasoning_that_ollama_cuts_from_a_qwen3_is_named(with_ollama, tmp_path):
    release = release_with(kit.CHATML, tmp_path, "qwen3")
    names = ["Ollama Modelfile", "Ollama Modelfile, special text"]
    assert statuses(release, names) == ["passed", "not run"]
