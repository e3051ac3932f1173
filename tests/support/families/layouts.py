"""How published weights differ from those that transformers saves.

Each function takes the saved tensors and the text model's config, and returns the published ones.
"""

import re

import torch


def qwen_draft_layer(tensors, config):
    """Adds the `mtp.*` tensors of Qwen3.5 and Qwen3-Next: 15 of them in a dense model."""
    width, last = config.hidden_size, config.num_hidden_layers - 1
    shapes = {"fc.weight": (width, 2 * width), "norm.weight": (width,)}
    shapes |= {f"pre_fc_norm_{part}.weight": (width,) for part in ("embedding", "hidden")}
    shapes |= {f"layers.0.{name}": shape for name, shape in _layer(tensors, last).items()}
    return tensors | _random("mtp.", shapes)


def qwen_fused_experts(tensors, config):
    """Adds the draft layer, whose experts lie apart, and fuses the experts of the other layers."""
    tensors = qwen_draft_layer(_split_experts(tensors), config)
    for layer in range(config.num_hidden_layers):
        prefix = f"model.language_model.layers.{layer}.mlp.experts"
        gate, up, down = (
            torch.stack(
                [tensors.pop(f"{prefix}.{n}.{part}_proj.weight") for n in range(config.num_experts)]
            )
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}
    return tensors


def deepseek_draft_layer(tensors, config):
    """Adds the draft layer of DeepSeek-V3 and GLM-4.5, which is numbered after the last layer."""
    width, count = config.hidden_size, config.num_hidden_layers
    shapes = _layer(tensors, count - 1) | {"eh_proj.weight": (width, 2 * width)}
    shapes |= {f"{name}.weight": (width,) for name in ("enorm", "hnorm", "shared_head.norm")}
    copies = {
        f"model.layers.{count}.embed_tokens.weight": tensors["model.embed_tokens.weight"].clone(),
        f"model.layers.{count}.shared_head.head.weight": tensors["lm_head.weight"].clone(),
    }
    return tensors | _random(f"model.layers.{count}.", shapes) | copies


def unused_keys_and_values(tensors, config):
    """Adds the projections that Gemma 3n and 4 store for layers which reuse an earlier cache."""
    kinds, extra = config.layer_types, {}
    for layer in range(len(kinds) - config.num_kv_shared_layers, len(kinds)):
        like = f".layers.{kinds.index(kinds[layer])}."
        extra |= {
            name.replace(like, f".layers.{layer}."): tensor.shape
            for name, tensor in tensors.items()
            if "_tower" not in name and re.search(rf"{like}self_attn\.(k_proj|v_proj|k_norm)", name)
        }
    return _random("", extra) | tensors


def calm_attention(tensors, _):
    """Softens the unscaled attention of Gemma 3n and 4, which would magnify rounding."""
    return tensors | {name: 0.2 * tensor for name, tensor in tensors.items() if "q_norm" in name}


def calm_gemma3n(tensors, config):
    """Softens the attention and fills the pad row, since llama.cpp divides by a row's length."""
    (rows,) = (tensor for name, tensor in tensors.items() if name.endswith(".embed_tokens.weight"))
    rows[config.pad_token_id] = rows[-1]
    return unused_keys_and_values(calm_attention(tensors, config), config)


def siglip_in_a_wrapper(tensors, _):
    """Names SigLIP's tensors `vision_tower.vision_model.*`, as transformers 4 did."""
    tower = re.compile(r"^vision_tower\.(?!vision_model)")
    return {tower.sub("vision_tower.vision_model.", name): each for name, each in tensors.items()}


def _layer(tensors, index):
    """Returns the shape of each tensor of one text layer, by its name within the layer."""
    inside = re.compile(rf"model\.(?:language_model\.)?layers\.{index}\.(.+)")
    return {m[1]: tensor.shape for name, tensor in tensors.items() if (m := inside.fullmatch(name))}


def _split_experts(tensors):
    """Gives each expert its own three matrices, where transformers saved them fused."""
    split = {}
    for name, tensor in tensors.items():
        prefix, _, last = name.rpartition(".")
        if not prefix.endswith(".experts"):
            split[name] = tensor
            continue
        parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
        for part, stack in zip(parts, tensor.chunk(len(parts), 1), strict=True):
            split |= {f"{prefix}.{n}.{part}.weight": each.clone() for n, each in enumerate(stack)}
    return split


def _random(prefix, shapes):
    """Returns a random tensor of each shape."""
    return {prefix + name: 0.05 * torch.randn(shape) for name, shape in shapes.items()}
