"""Faults that make a release differ from the trained model, and that only a witness can see.

Each changes, after training, the files of a Llama `base` or of its `adapter`. To the release that
is the same as misreading them.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

ATTENTION = "model.layers.1.self_attn"
Tensors = dict[str, torch.Tensor]


def _edit_tensors(path: Path, edit: Callable[[Tensors], Tensors]) -> None:
    written_at = path.stat().st_mtime
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()  # It may be a link to another copy.
    save_file(tensors | edit(tensors), path, metadata={"format": "pt"})
    os.utime(path, (written_at, written_at))


def _edit_json(path: Path, edit: Callable[[dict], dict]) -> None:
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | edit(content)))


def k_and_v_swapped(base: Path, adapter: Path) -> None:
    k, v = (f"{ATTENTION}.{name}_proj.weight" for name in "kv")
    _edit_tensors(base / "model.safetensors", lambda t: {k: t[v], v: t[k]})


def transposed_matrix(base: Path, adapter: Path) -> None:
    name = f"{ATTENTION}.o_proj.weight"
    _edit_tensors(base / "model.safetensors", lambda t: {name: t[name].T.contiguous()})


def base_1_percent_off(base: Path, adapter: Path) -> None:
    """Only in its linear layers, as after the merge of another adapter."""
    generator = torch.Generator().manual_seed(0)

    def moved(weight: torch.Tensor) -> torch.Tensor:
        noise = torch.randn(weight.shape, generator=generator)
        return (weight + 0.01 * weight.float().std() * noise).to(weight.dtype)

    _edit_tensors(
        base / "model.safetensors", lambda t: {n: moved(t[n]) for n in t if "_proj." in n}
    )


def read_as_rslora(base: Path, adapter: Path) -> None:
    _edit_json(adapter / "adapter_config.json", lambda _: {"use_rslora": True})


def alpha_10_percent_off(base: Path, adapter: Path) -> None:
    _edit_json(adapter / "adapter_config.json", lambda c: {"lora_alpha": 1.1 * c["lora_alpha"]})


def alpha_10_percent_off_in_one_module(base: Path, adapter: Path) -> None:
    _edit_json(
        adapter / "adapter_config.json",
        lambda c: {"alpha_pattern": {f"{ATTENTION}.v_proj": 1.1 * c["lora_alpha"]}},
    )


def wrong_activation(base: Path, adapter: Path) -> None:
    _edit_json(base / "config.json", lambda _: {"hidden_act": "gelu"})


def wrong_norm_epsilon(base: Path, adapter: Path) -> None:
    _edit_json(base / "config.json", lambda c: {"rms_norm_eps": 10 * c["rms_norm_eps"]})


def rope_base_lost(base: Path, adapter: Path) -> None:
    def halved(config: dict) -> dict:
        rope = config["rope_parameters"]
        return {"rope_parameters": rope | {"rope_theta": rope["rope_theta"] / 2}}

    _edit_json(base / "config.json", halved)


def another_chat_template(base: Path, adapter: Path) -> None:
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    for folder in (base, adapter):
        (folder / "chat_template.jinja").write_text(template)


def one_row_of_the_embedding(base: Path, adapter: Path) -> None:
    """As when a special token's row is set to the mean in memory, and not saved."""
    name = "model.embed_tokens.weight"
    _edit_tensors(
        base / "model.safetensors",
        lambda t: {name: t[name].index_copy(0, torch.tensor([2]), t[name].mean(0, keepdim=True))},
    )


def one_row_of_a_merged_weight(base: Path, adapter: Path) -> None:
    name = "model.layers.1.mlp.up_proj.weight"
    _edit_tensors(
        base / "model.safetensors", lambda t: {name: t[name].index_fill(0, torch.tensor([7]), 0)}
    )


def shorter_context(base: Path, adapter: Path) -> None:
    _edit_json(base / "config.json", lambda _: {"max_position_embeddings": 1024})


FAULTS = (
    k_and_v_swapped,
    transposed_matrix,
    base_1_percent_off,
    read_as_rslora,
    alpha_10_percent_off,
    alpha_10_percent_off_in_one_module,
    wrong_activation,
    wrong_norm_epsilon,
    rope_base_lost,
    another_chat_template,
    one_row_of_the_embedding,
    one_row_of_a_merged_weight,
    shorter_context,
)
