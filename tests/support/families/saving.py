"""Writes a family's tiny model into a folder."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from .catalogue import FAMILIES


def save_base(folder, name, dtype=torch.float32, **settings):
    """Saves the family of that name as it is published, and returns the folder.

    `settings` replace keys of the text model's config.
    """
    family = FAMILIES[name]
    folder.mkdir(parents=True, exist_ok=True)
    ids = family.vocabulary.save(folder)
    published = _with_ids(family.config, ids)
    text = published.get("text_config", published)
    text |= {"vocab_size": len(ids) + family.spare_rows} | settings
    if text.get("vocab_size_per_layer_input", 0) is None:
        text["vocab_size_per_layer_input"] = text["vocab_size"]
    if "vocab_size" in published:
        published["vocab_size"] = text["vocab_size"]
    published["dtype" if "rope_parameters" in text else "torch_dtype"] = str(dtype).split(".")[1]
    _write(folder / "config.json", published)

    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, published["architectures"][0])._from_config(config).float()
    roughen(model)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    if family.layout:
        tensors = family.layout(tensors, config.get_text_config())
    tensors = {name: tensor.to(dtype, copy=True) for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})

    stops = [ids[token] for token in family.stops.split()]
    roles = {key: text[key] for key in ("bos_token_id", "pad_token_id") if key in text}
    generation = roles | {"eos_token_id": stops if stops[1:] else stops[0]}
    files = {"config.json": published, "generation_config.json": generation} | family.files
    for file, content in files.items():
        _write(folder / file, content)
    for reference in published.get("auto_map", {}).values():
        if "." in reference:
            code = folder / f"{reference.partition('.')[0]}.py"
            code.write_text('raise RuntimeError("The code of a model must never run.")\n')
    return folder


def roughen(model):
    """Adds noise to what starts as zeros or ones, which would hide its loss or a mix-up."""
    with torch.no_grad():
        biases = [each for name, each in model.named_buffers() if name.endswith("correction_bias")]
        for tensor in (*model.parameters(), *biases):
            if tensor.is_floating_point() and (tensor.ndim < 2 or not tensor.any()):
                tensor.add_(0.05 * torch.randn_like(tensor))


def _with_ids(value, ids, key=""):
    """Copies a config, with the id of each token that it names in place of the token."""
    if isinstance(value, dict):
        return {name: _with_ids(each, ids, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_ids(each, ids, key) for each in value]
    return ids[value] if key.endswith(("_token_id", "_token_index")) and value else value


def _write(path, content):
    """Writes a JSON file."""
    path.write_text(json.dumps(content, indent=2))
