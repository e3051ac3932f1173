"""Fine-tunes of any saved model, written as PEFT and the Trainer write them."""

import json

import peft
import torch
import transformers
from transformers.pytorch_utils import Conv1D

# PEFT cannot adapt these. Mamba reads their weights without calling them, and the last two compute
# something else than a product with one matrix.
_NOT_ADAPTABLE = ("mixer.out_proj", "mamba.out_proj", "dt_proj", ".router", "o_a_proj")


def load(folder):
    """Loads a folder in stock transformers, in float32, and fails if a tensor is missing."""
    kind = json.loads((folder / "config.json").read_text())["architectures"][0]
    model, report = getattr(transformers, kind).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"], report["missing_keys"]
    return model.eval()


def adapt_everything(model, size=0.05, towers=True, **settings):
    """Puts a LoRA with random factors on every linear layer but the heads, and on all experts.

    Without `towers`, only the language model is adapted. `settings` go to the LoraConfig.
    """
    head, trained = model.get_output_embeddings(), _trained(model, towers)
    trained -= {each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)}
    layers = [
        name
        for name, layer in model.named_modules()
        # Attention pooling reads its projection's weight without calling it.
        if isinstance(layer, torch.nn.Linear | Conv1D)
        and layer is not head
        and layer.weight in trained
        and not isinstance(layer, torch.nn.modules.linear.NonDynamicallyQuantizableLinear)
        and not name.endswith(_NOT_ADAPTABLE)
    ]
    experts = [
        name
        for name, weight in model.named_parameters()
        if ".experts." in name and weight.ndim == 3 and weight in trained
    ]
    everything = {"target_modules": layers, "target_parameters": experts or None}
    live = peft.get_peft_model(
        model, peft.LoraConfig(**{"r": 2, "lora_alpha": 6} | everything | settings)
    )
    for name, parameter in live.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=size)
    return live.eval()


def save_lora(folder, base, size=0.05, **settings):
    """Saves `adapt_everything` of the base in that folder, and returns the live, unmerged model."""
    torch.manual_seed(1)
    live = adapt_everything(load(base), size, **settings)
    live.save_pretrained(folder, save_embedding_layers=False)
    _save_tokenizer(folder, base)
    return live


def save_full(folder, base, size=0.02, towers=True):
    """Moves every weight of the base in that folder, saves the model, and returns it.

    As after a real training, the checkpoint has transformers' config and tensors: no draft layer,
    no tokenizer.model and no processor. Without `towers`, only the language model moves.
    """
    torch.manual_seed(1)
    live = load(base)
    trained = _trained(live, towers)
    with torch.no_grad():
        for parameter in live.parameters():
            if parameter.requires_grad and parameter in trained:
                parameter.add_(size * torch.randn_like(parameter))
    live.save_pretrained(folder)
    _save_tokenizer(folder, base)
    return live


def _trained(model, towers):
    """Returns the set of a model's parameters, or of its language model's alone."""
    is_whole = towers or model.config.get_text_config() is model.config
    return set((model if is_whole else model.get_decoder()).parameters())


def _save_tokenizer(folder, base):
    """Loads the base's tokenizer, if it has one, and saves it again."""
    if (base / "tokenizer_config.json").exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(base, trust_remote_code=False)
        tokenizer.save_pretrained(folder)
