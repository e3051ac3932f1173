"""Releases a LoRA on a published family, and measures how far vLLM's answers are from PEFT's.

The tests take a few of these cases, and `python -m benchmarks.vllm_families` all of them.
"""

import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import httpx
import torch
import transformers

import weightship
from tests.support import families
from tests.support.families.catalogue import FAMILIES, QWEN_EXPERTS, Family

NAME = "tuned"
CHAT = [{"role": "user", "content": "What is the weather like today, and should I take a coat?"}]
# The largest error, as a share of the distance between the base and the fine-tune.
LIMITS = {"float32": 1e-4, "bfloat16": 0.15, "int8": 0.15, "fp8": 0.4}
# vLLM otherwise lets a quantised model start with tensors that it did not find.
STRICT = ("--model-loader-extra-config", '{"enable_weights_track": true}')
DRAFTING = (
    *("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}'),
    "--no-enable-prefix-caching",  # Beside linear attention and drafts, it needs Triton.
)


@dataclass(frozen=True)
class Case:
    """A family, at sizes that vLLM's CPU kernels take.

    Attributes:
        settings: Replace keys of the text model's config.
        is_untied: Whether training changes the head apart from the embeddings.
        options: What `vllm serve` gets beside the options that weightship prints.
        dtype: The dtype in which the 16-bit folder is served.
    """

    family: Family
    settings: dict = field(default_factory=dict)
    is_untied: bool = False
    options: tuple[str, ...] = ()
    dtype: str = "float32"


def _variant(name, title=None, **sections):
    """Returns a family with other keys in its config. A dict is merged into that section."""
    family = FAMILIES[name]
    merged = {k: family.config[k] | v if isinstance(v, dict) else v for k, v in sections.items()}
    return replace(family, title=title or family.title, config=family.config | merged)


def _of_type(name, title, model_type, architecture, **sections):
    """Returns a family with the tokenizer and sizes of another."""
    return _variant(name, title, model_type=model_type, architectures=[architecture], **sections)


def _with_runs_of_newlines(family):
    """Adds the published Gemma tokens that vLLM looks for around a picture."""
    options = family.vocabulary.options | {"user_defined_symbols": ["\n" * n for n in (1, 2, 3, 4)]}
    return replace(family, vocabulary=replace(family.vocabulary, options=options))


_LINEAR_ATTENTION = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
_QWEN3_VL_MOE = _of_type(
    "qwen3_vl", "Qwen3-VL MoE", "qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration",
    text_config=QWEN_EXPERTS | {"model_type": "qwen3_vl_moe_text", "norm_topk_prob": True},
    vision_config={"model_type": "qwen3_vl_moe"},
)  # fmt: skip
_GRANITE = _of_type("mixtral", "Granite MoE", "granitemoe", "GraniteMoeForCausalLM")
_COMMAND_R = _of_type(
    "llama", "Command R", "cohere", "CohereForCausalLM", rope_scaling=None, rms_norm_eps=None
)

CASES = {name: Case(family) for name, family in FAMILIES.items()} | {
    # The kernel for linear attention takes only bfloat16, and that for latent attention one size.
    **{
        name: Case(FAMILIES[name], _LINEAR_ATTENTION, options=DRAFTING, dtype="bfloat16")
        for name in ("qwen3_5", "qwen3_5_moe", "qwen3_next")
    },
    "deepseek_v3": Case(
        FAMILIES["deepseek_v3"], {"kv_lora_rank": 512, "qk_rope_head_dim": 64}, options=DRAFTING
    ),
    "glm4_moe": Case(FAMILIES["glm4_moe"], options=DRAFTING),
    "gemma3": Case(_with_runs_of_newlines(FAMILIES["gemma3"])),
    # vLLM reads this key of the published config, which transformers does not.
    **{
        name: Case(_variant(name, vision_config={"default_output_length": 70}))
        for name in ("gemma4", "gemma4_moe")
    },
    "qwen3_vl_moe": Case(_QWEN3_VL_MOE, {"moe_intermediate_size": 96}),
    "granitemoe": Case(_GRANITE, {"attention_multiplier": 0.25}),
    "cohere": Case(_COMMAND_R, {"logit_scale": 0.5}),
}
CASES |= {
    f"{name}-untied": replace(CASES[name], is_untied=True)
    for name in "gemma2 gemma3 gemma3n_text gemma4 cohere qwen3".split()
}


@dataclass(frozen=True)
class Tuned:
    """A case's adapter on disk, the live model that saved it, and its base."""

    case: Case
    adapter: Path
    live: torch.nn.Module
    base: torch.nn.Module
    prompt: list[int]

    def release(self, output, *schemes):
        """Releases the adapter, with a folder for each 8-bit scheme."""
        exports = {"compressed": {"schemes": schemes}} if schemes else {}
        recipe = {"name": NAME, "checkpoint": self.adapter, "output": output, **exports}
        return weightship.run(recipe)

    def commands(self, release):
        """Returns the command for each folder, by its dtype or scheme. All but one are printed."""
        printed = {command[2].rpartition("/")[2]: command for command in printed_commands(release)}
        advised = [each for each in release.manifest.changes if "--model-impl" in each]
        plain = ["vllm", "serve", release.path, "--served-model-name", NAME]
        plain += ["--dtype", self.case.dtype, *(["--model-impl", "transformers"] * bool(advised))]
        commands = {self.case.dtype: plain} | printed
        return {kind: [*words, *STRICT, *self.case.options] for kind, words in commands.items()}

    def error(self, url):
        """Returns the server's distance from the live model, as a share of the base's distance.

        A distance is the mean difference in log-probability of the server's five likeliest tokens,
        at each place of the prompt and of a short reply.
        """
        with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
            if self.live.config.model_type != "gpt_oss":  # vLLM has its own template for that.
                tokenised = client.post("/tokenize", json={"messages": CHAT}).raise_for_status()
                assert tokenised.json()["tokens"] == self.prompt
            request = {
                "model": NAME, "prompt": self.prompt, "max_tokens": 6, "temperature": 0,
                "ignore_eos": True, "prompt_logprobs": 5, "logprobs": 5, "return_token_ids": True,
                "return_tokens_as_token_ids": True,
            }  # fmt: skip
            reply = client.post("/v1/completions", json=request).raise_for_status()
        (choice,) = reply.json()["choices"]
        rows = [{n: e["logprob"] for n, e in row.items()} for row in choice["prompt_logprobs"][1:]]
        rows += choice["logprobs"]["top_logprobs"]
        places, tokens, served = zip(*(
            (place, int(token.removeprefix("token_id:")), logprob)
            for place, row in enumerate(rows) for token, logprob in row.items()
        ), strict=True)  # fmt: skip
        ids = torch.tensor([self.prompt + choice["token_ids"]])
        with torch.no_grad():
            live, base = (
                model(input_ids=ids, use_cache=False).logits[0].log_softmax(-1)[places, tokens]
                for model in (self.live, self.base)
            )
        return float((torch.tensor(served) - live).abs().mean() / (base - live).abs().mean())


def tune(name, folder, **changes):
    """Saves the base of that case, with `changes` to its attributes, and a LoRA on all layers."""
    case, base = replace(CASES[name], **changes), folder / "base"
    with mock.patch.dict(FAMILIES, {name: case.family}):
        families.save_base(base, name, **case.settings)
    torch.manual_seed(1)
    saved = ["lm_head"] if case.is_untied else None
    live = families.adapt_everything(families.load(base), modules_to_save=saved)
    for key, parameter in live.named_parameters():
        if "modules_to_save" in key:
            parameter.data.add_(0.05 * torch.randn_like(parameter))
    live.save_pretrained(folder / "adapter", save_embedding_layers=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, trust_remote_code=False)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    return Tuned(case, folder / "adapter", live, families.load(base), prompt)


def printed_commands(release):
    """Returns the words of each `vllm serve` command in a release's notes."""
    quoted = (part for note in release.notes for part in note.split("`")[1::2])
    return [shlex.split(each) for each in quoted if each.startswith("vllm serve ")]
