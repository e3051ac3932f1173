"""A chat template that loops or builds too much ends the command, and others render as ever."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny

import weightship
from weightship.chat_templates import ChatRejected, TemplateOverLimit, budget, render_chat

HELLO = [{"role": "user", "content": "Hello"}]
FOREVER = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
PLAIN = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"


def doubling(start, step):
    return (
        f"{{% set ns = namespace(x={start}) %}}"
        f"{{% for _ in range(99) %}}{{% set ns.x = {step} %}}{{% endfor %}}{{{{ ns.x }}}}"
    )


ENDLESS = {
    "nested loops": FOREVER,
    "a loop's filter": "{% set r = range(99999) %}{% for a in r %}{% for b in r if b < 0 %}"
    "{% endfor %}{% endfor %}",
    "a branching macro": "{% macro f(n) %}{% if n %}{% set _ = f(n - 1) %}{% set _ = f(n - 1) %}"
    "{% endif %}{% endmacro %}{{ f(60) }}",
    "a recursive loop": "{% for a in [0, 0] recursive %}{% if loop.depth < 60 %}"
    "{% set _ = loop([0, 0]) %}{% endif %}{% endfor %}",
}
TOO_DEEP = {
    "a macro": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "brackets": "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
}
TOO_LARGE = {
    "source": "a" * (1 << 20) + "a",
    "range": "{% for a in range(10 ** 12) %}{% endfor %}",
    "output": "{% for a in range(99999) %}" + "text " * 100 + "{% endfor %}",
    "captured output": "{% set x %}{% for a in range(99999) %}{{ 'a' * 999 }}{% endfor %}"
    "{% endset %}",
    "+": doubling("'a'", "ns.x + ns.x"),
    "~": doubling("'a'", "ns.x ~ ns.x"),
    "lists": doubling("'a' * 999", "[ns.x, ns.x]"),
    "tuples": doubling("'a' * 999", "(ns.x, ns.x)"),
    "dicts": doubling("'a' * 999", "dict(a=ns.x, b=ns.x)"),
    "squares": doubling("3", "ns.x * ns.x"),
    **{
        expression: "{{ " + expression + " }}"
        for expression in (
            "9 ** (9 ** 11)",
            "'a' * 10 ** 10",
            "10 ** 10 * [0]",
            "[messages] * 10 ** 6",
            "'a' | center(10 ** 10)",
            "'a'.ljust(10 ** 10)",
            "'a\\n' | indent(width=10 ** 10)",
            "'%9999999999s' % 'a'",
            "'%*s' | format(10 ** 10, 'a')",
            "'{:9999999999}'.format('a')",
            "'{:>{}}'.format('a', 10 ** 10)",
            "('a' * 99999).replace('a', 'b' * 99999)",
            "('a' * 99999) | replace('', 'b' * 99999)",
            "('a' * 99999).join('b' * 99999)",
            "range(99999) | map('string') | join('b' * 99999)",
            "range(99999) | map('center', 99999) | list",
            "[0] | batch(10 ** 10, 0) | list",
            "messages | tojson(indent=10 ** 10)",
        )
    },
}

# What published templates do, in one: macros, namespaces, tools, scans and white space control.
BUSY = """\
{%- macro schema(value) -%}
  {%- if value is mapping -%}
    { {%- for key, inner in value | dictsort %}{{ key }}:{{ schema(inner) }}{% endfor -%} }
  {%- else -%}{{ value | tojson }}{%- endif -%}
{%- endmacro -%}
{{ eos_token }}{% for tool in tools or [] %}{{ schema(tool) ~ tool | tojson(indent=2) }}{% endfor %}
{% set ns = namespace(seen=[], text='') %}
{% for message in messages if message.role != 'tool' %}
    {% set ns.seen = ns.seen + [message] %}
    {% set ns.text = ns.text + message.content %}
    {% set first, rest = (message.content[:1], message.content[1:]) %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% generation %}{{ '<{}>'.format(message.role) + first + rest | trim }}{% endgeneration %}
    {{ '%d of %d' % (loop.index, loop.length) }}{{ message.content.split('</think>')[-1] }}
    {{ message.content | replace('\\r\\n', '\\n') | indent(4) }}{{ '-' * 3 }}{{ message.missing }}
{% endfor %}
{{ ns.seen | selectattr('role', 'eq', 'user') | map(attribute='role') | join(', ') }}
{{ ', '.join(ns.seen | map(attribute='role')) }}{{ ns.text | length }}
{% if add_generation_prompt %}<assistant>{% endif %}
"""


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.tokenizer()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(budget, "MAX_SECONDS", 0.2)


@pytest.mark.parametrize("name", ENDLESS)
def test_an_endless_template_is_stopped_in_any_thread(name, tokenizer, impatient):
    with ThreadPoolExecutor(1) as thread, pytest.raises(TemplateOverLimit, match="probably loops"):
        thread.submit(render_chat, tokenizer, HELLO, chat_template=ENDLESS[name]).result()


@pytest.mark.parametrize("name", TOO_DEEP)
def test_endless_recursion_is_no_rejection_of_the_record(name, tokenizer):
    with pytest.raises(TemplateOverLimit, match="too deeply"):
        render_chat(tokenizer, HELLO, chat_template=TOO_DEEP[name])


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_huge_value_is_refused(name, tokenizer):
    reason = "a range" if name == "range" else "characters|bits"
    with pytest.raises(TemplateOverLimit, match=reason):
        render_chat(tokenizer, HELLO, chat_template=TOO_LARGE[name])


@pytest.mark.parametrize(("turns", "length"), [(3, 1), (1000, 100), (2, 300_000)])
def test_a_template_gives_the_text_that_transformers_gives(turns, length, tokenizer):
    roles = ["system", *["user", "assistant", "tool"] * turns][: turns + 1]
    chat = [{"role": role, "content": " <think>é</think>a\r\n" * length} for role in roles]
    tools = [{"function": {"name": "f", "parameters": {"city": {"type": "string"}}}}]
    options = {"chat_template": BUSY, "tools": tools, "add_generation_prompt": True}
    expected = tokenizer.apply_chat_template(chat, tokenize=False, **options)
    assert render_chat(tokenizer, chat, **options) == expected


def test_a_long_chat_is_given_more_time(tokenizer, monkeypatch):
    monkeypatch.setattr(budget, "MAX_SECONDS", 0.01)
    scanning = "{% for a in range(500) %}{% for b in range(2000) %}{% endfor %}{% endfor %}done"
    with pytest.raises(TemplateOverLimit):
        render_chat(tokenizer, HELLO, chat_template=scanning)
    assert render_chat(tokenizer, HELLO * 20_000, chat_template=scanning) == "done"


@pytest.mark.parametrize("template", ["{{ raise_exception('No.') }}", "{{ 1 + '' }}", "{% if"])
def test_a_templates_own_error_is_a_rejection(template, tokenizer):
    with pytest.raises(ChatRejected):
        render_chat(tokenizer, HELLO, chat_template=template)


def test_the_callers_own_rendering_has_no_limit(tokenizer):
    render_chat(tokenizer, HELLO, chat_template=PLAIN)
    text = tokenizer.apply_chat_template(HELLO, chat_template="{{ 'a' * 10**7 }}", tokenize=False)
    assert len(text) == 10**7


def model_with(template, folder):
    tiny.save_base(folder)
    (folder / "chat_template.jinja").write_text(template)
    return folder


def test_stats_names_the_record_on_which_the_template_loops(tmp_path, impatient):
    looping = f"{{% if messages[0].content == 'b' %}}{FOREVER}{{% endif %}}{PLAIN}"
    model = model_with(looping, tmp_path / "model")
    dataset = tmp_path / "train.jsonl"
    chats = [[{"role": "user", "content": text}] for text in "aab"]
    dataset.write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    with pytest.raises(weightship.InputError, match=r"Record 3: .* probably loops"):
        weightship.stats(dataset, model)


@pytest.mark.parametrize(
    "condition", ["true", "tools", "messages[0].role == 'system'", "messages[-1].role == 'tool'"]
)
def test_a_template_that_loops_on_an_ordinary_request_is_not_released(
    condition, tmp_path, impatient
):
    model = model_with(f"{{% if {condition} %}}{FOREVER}{{% endif %}}{PLAIN}", tmp_path / "model")
    with pytest.raises(weightship.InputError, match=r"(?s)cannot be served.*probably loops"):
        tiny.release(model, tmp_path / "release", verify={"behaviour": False})
    assert not (tmp_path / "release").exists()


def test_a_named_template_is_tried_too_and_the_recipe_can_replace_a_faulty_one(tmp_path, impatient):
    model = tiny.save_base(tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    named = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": FOREVER}]
    tiny.edit_json(model / "tokenizer_config.json", chat_template=named)
    with pytest.raises(weightship.InputError, match="probably loops"):
        tiny.release(model, tmp_path / "release")

    (tmp_path / "mended.jinja").write_text(PLAIN)
    looping = model_with(FOREVER, tmp_path / "looping")
    vocab = {"chat_template": tmp_path / "mended.jinja"}
    assert tiny.release(looping, tmp_path / "release", vocab=vocab).status == "published"
