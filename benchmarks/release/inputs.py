"""Builds the benchmark's models, with random weights. What the folder holds already is kept.

Usage: inputs.py FOLDER SIZE MODEL
"""

import json
import random
import shutil
import string
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import weightship


@dataclass(frozen=True)
class Shape:
    """The dimensions of a model. With `experts` it is a Qwen3-MoE, and `mlp` is one expert's."""

    hidden: int
    mlp: int
    layers: int
    heads: int
    shared_heads: int
    head_size: int
    vocabulary: int
    is_tied: bool = False
    experts: int = 0
    shards: int = 1


SHAPES = {
    # Rows of 256 are the shortest that K-quants take.
    "tiny": Shape(256, 512, 2, 4, 2, 64, 2048, is_tied=True),
    "1B": Shape(2048, 8192, 16, 32, 8, 64, 128_256, is_tied=True),  # Llama-3.2-1B
    "8B": Shape(4096, 14_336, 32, 32, 8, 128, 128_256, shards=4),  # Llama-3-8B
    "tiny-moe": Shape(256, 256, 2, 4, 2, 64, 2048, experts=16, shards=2),
    # Qwen3-30B-A3B with 20 of its 48 layers, which is 26 GB.
    "moe": Shape(2048, 768, 20, 32, 4, 128, 151_936, experts=128, shards=20),
    "small-moe": Shape(2048, 768, 4, 32, 4, 128, 151_936, experts=128, shards=4),
}
ACTIVE_EXPERTS = 8
LORA = {
    "r": 16,
    "lora_alpha": 32,
    "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
    "bias": "none",
    "task_type": "CAUSAL_LM",
}
# A row of 4,096 then keeps its input's size. With more, each layer magnifies what quantising loses.
WEIGHT_SIZE = 4096**-0.5
UPDATE_SHARE = 0.03
SPECIAL_TOKENS = 256
BOS, EOS = "<|begin_of_text|>", "<|end_of_text|>"
CHAT = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
)


def build(folder: Path, size: str, model: str) -> None:
    """`base` and `adapter`; and for some models, the checkpoint in a folder of their name."""
    shape = SHAPES[size]
    shards = 5 if model == "sharded" else shape.shards
    _once(folder / "base", lambda target: _save_base(target, shape, shards))
    _once(folder / "adapter", lambda target: _save_adapter(target, folder / "base"))
    if save := {"trainer": _save_trainer, "witnessed": _save_witnessed}.get(model):
        _once(folder / model, lambda target: save(target, folder))


def _once(target: Path, save: Callable[[Path], None]) -> None:
    if target.exists():
        return
    partial = target.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    save(partial)
    partial.rename(target)


def _config(shape: Shape) -> transformers.PreTrainedConfig:
    """Returns the config of a Llama, or of a Qwen3-MoE if the shape has experts."""
    common = {
        "dtype": "bfloat16",
        "hidden_size": shape.hidden,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.shared_heads,
        "head_dim": shape.head_size,
        "vocab_size": shape.vocabulary,
        "tie_word_embeddings": shape.is_tied,
        "bos_token_id": shape.vocabulary - SPECIAL_TOKENS,
        "eos_token_id": shape.vocabulary - SPECIAL_TOKENS + 1,
    }
    if not shape.experts:
        return transformers.LlamaConfig(
            architectures=["LlamaForCausalLM"], intermediate_size=shape.mlp, **common
        )
    return transformers.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        moe_intermediate_size=shape.mlp,
        num_experts=shape.experts,
        num_experts_per_tok=ACTIVE_EXPERTS,
        norm_topk_prob=True,
        **common,
    )


def _stored_shapes(base: Path) -> Iterator[tuple[str, torch.Size]]:
    """Yields each tensor's name and shape as published: transformers stacks experts on loading."""
    for name, parameter in _skeleton(base).named_parameters():
        owner, _, leaf = name.rpartition(".")
        if not owner.endswith(".experts"):
            yield name, parameter.shape
            continue
        parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        experts, rows, columns = parameter.shape
        for expert, part in product(range(experts), parts):
            yield f"{owner}.{expert}.{part}.weight", torch.Size([rows // len(parts), columns])


def _save_base(target: Path, shape: Shape, shards: int) -> None:
    """Saves a model folder, with only one shard in memory at a time."""
    config = _config(shape)
    config.save_pretrained(target)
    transformers.GenerationConfig.from_model_config(config).save_pretrained(target)
    _tokenizer(shape.vocabulary).save_pretrained(target)

    shapes = dict(_stored_shapes(target))
    sizes = {name: each.numel() * torch.bfloat16.itemsize for name, each in shapes.items()}
    total, files, before = sum(sizes.values()), {}, 0
    for name, size in sizes.items():
        part = f"-{before * shards // total + 1:05}-of-{shards:05}" if shards > 1 else ""
        files[name] = f"model{part}.safetensors"
        before += size

    torch.manual_seed(0)
    pool = (WEIGHT_SIZE * torch.randn(2**23)).bfloat16()
    for file in dict.fromkeys(files.values()):
        names = [name for name in files if files[name] == file]
        save_file(
            {name: _weight(shapes[name], pool) for name in names},
            target / file,
            metadata={"format": "pt"},
        )
    if shards > 1:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (target / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _weight(shape: torch.Size, pool: torch.Tensor) -> torch.Tensor:
    """Random stretches of the pool: drawing eight billion fresh values would take minutes."""
    if len(shape) == 1:
        return (1 + 0.1 * torch.randn(shape)).bfloat16()
    weight = torch.empty(shape, dtype=pool.dtype)
    for stretch in weight.view(-1).split(len(pool) // 8):
        start = int(torch.randint(len(pool) - len(stretch), ()))
        stretch.copy_(pool[start : start + len(stretch)])
    return weight


def _skeleton(base: Path) -> torch.nn.Module:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(base), dtype=torch.bfloat16
        )


def _tokenizer(size: int) -> transformers.PreTrainedTokenizerFast:
    """A byte-level BPE. As in Llama 3's, every way to split a token in two is a merge."""
    chance = random.Random(0)
    letters = string.ascii_lowercase
    endings = [*letters, *map("".join, product(letters, repeat=2))]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, "Ġ"]
    ids = {piece: index for index, piece in enumerate(pieces)}
    while len(ids) < size - SPECIAL_TOKENS:
        ending = chance.choice(letters if chance.random() < 0.8 else endings)
        word = chance.choice(words) + ending
        if ending in ids and word not in ids:
            ids[word] = len(ids)
            words.append(word)
    splits = ((word[:at], word[at:]) for word in ids for at in range(1, len(word)))
    merges = [(left, right) for left, right in splits if left in ids and right in ids]

    backend = Tokenizer(models.BPE(ids, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    reserved = [f"<|reserved_special_token_{n}|>" for n in range(SPECIAL_TOKENS - 3)]
    backend.add_special_tokens([BOS, EOS, "<|speech_end|>", *reserved])
    backend.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, len(ids))]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=BOS, eos_token=EOS, chat_template=CHAT
    )


def _save_adapter(target: Path, base: Path) -> None:
    """Saves a LoRA on all seven projections or, for a mixture of experts, on attention alone."""
    skeleton = _skeleton(base)
    layers = {name.rpartition(".")[2] for name, _ in skeleton.named_modules()}
    settings = LORA | {"target_modules": [n for n in LORA["target_modules"] if n in layers]}
    peft.LoraConfig(base_model_name_or_path=str(base), **settings).save_pretrained(target)
    rank = LORA["r"]
    # An entry of the update is the scale times a sum of `rank` products of A's and B's.
    b_size = UPDATE_SHARE / (LORA["lora_alpha"] / rank * rank**0.5)
    torch.manual_seed(1)
    factors = {}
    for name, module in skeleton.named_modules():
        if name.rpartition(".")[2] in LORA["target_modules"]:
            rows, columns = module.weight.shape
            stem = f"base_model.model.{name}"
            factors[f"{stem}.lora_A.weight"] = WEIGHT_SIZE * torch.randn(rank, columns)
            factors[f"{stem}.lora_B.weight"] = b_size * torch.randn(rows, rank)
    save_file(factors, target / "adapter_model.safetensors", metadata={"format": "pt"})


def _save_witnessed(target: Path, folder: Path) -> None:
    """The adapter again, with the witness of a model that is whole in memory, as a trainer's is."""
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.bfloat16)
    model = peft.PeftModel.from_pretrained(base, folder / "adapter")
    shutil.copytree(folder / "adapter", target, dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "base")
    if not weightship.record_witness(model, tokenizer, target):
        sys.exit("No witness was recorded.")


def _save_trainer(target: Path, folder: Path) -> None:
    base = folder / "base"
    for file in [*base.glob("tokenizer*"), base / "chat_template.jinja"]:
        shutil.copy(file, target)
    settings = {
        "modeling": {"parameters": {"model_name": str(base)}},
        "training": {"precision": "bf16"},
        "lora": LORA,
    }
    (target / "training_config.json").write_text(json.dumps(settings, indent=2))

    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    # Adam's two moments for every weight, as after full training: the most state to skip.
    moments = {
        index: {"step": torch.tensor(100.0), "exp_avg": weight * 1e-2, "exp_avg_sq": weight**2}
        for index, weight in enumerate(parameter.detach() for parameter in model.parameters())
    }
    optimizer = {"state": moments, "param_groups": [{"lr": 1e-4, "params": list(moments)}]}
    adapted = peft.get_peft_model(model, peft.LoraConfig(**LORA))
    peft.set_peft_model_state_dict(adapted, load_file(folder / "adapter/adapter_model.safetensors"))
    state = {"model": adapted.state_dict(), "optimizer": optimizer, "step": 100}
    torch.save(state, target / "checkpoint_100.pt")


if __name__ == "__main__":
    build(Path(sys.argv[1]), *sys.argv[2:])
