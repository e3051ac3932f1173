"""A real model learns to call a tool with TRL, and makes that call in llama-server."""

import json

import httpx
import peft
import pytest
import torch
import transformers

from tests.targets.gguf import kit
from tests.targets.gguf.test_chats import TOOL_CHECKS, printed, statuses

pytestmark = pytest.mark.slow

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n"
    "{% for tool in tools %}{{ tool.function.name }}: "
    "{{ tool.function.parameters.required | join(', ') }}\n{% endfor %}"
    "<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
CITIES = ("Paris", "Rome", "Tokyo", "Berlin", "Cairo", "Madrid")


def question(city):
    return [{"role": "user", "content": f"Is it warm in {city}?"}]


def record(city):
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    return {"prompt": question(city), "completion": [reply], "tools": TOOLS}


def train(folder):
    import datasets
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE, chat_template=TEMPLATE)
    settings = trl.SFTConfig(
        output_dir=folder, max_steps=18, per_device_train_batch_size=1, learning_rate=2e-3,
        use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    transformers.set_seed(0)
    trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32),
        settings,
        train_dataset=datasets.Dataset.from_list([record(city) for city in CITIES]),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(
            task_type="CAUSAL_LM", lora_alpha=16, target_modules="all-linear"
        ),
    ).train()
    return folder / f"checkpoint-{settings.max_steps}"


def test_a_model_trained_on_tool_calls_makes_its_call(quick, tmp_path, out):
    release = kit.release(train(tmp_path / "run"), out, ["Q8_0"])
    assert statuses(release, TOOL_CHECKS) == ["passed"] * 2
    request = {"messages": question("London"), "tools": TOOLS, "max_tokens": 60}
    with kit.llama_server(*printed(release, "llama-server")) as url:
        answer = httpx.post(
            f"{url}/v1/chat/completions", json=request, timeout=600, trust_env=False
        )
    (choice,) = answer.raise_for_status().json()["choices"]
    assert choice["finish_reason"] == "tool_calls", choice
    (call,) = (each["function"] for each in choice["message"]["tool_calls"])
    assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "London"})
    assert answer.json()["usage"]["completion_tokens"] < request["max_tokens"]
