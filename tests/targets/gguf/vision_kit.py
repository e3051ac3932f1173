"""A tiny vision model of each family that gets a projector file, with its processor's files."""

import peft
import torch
import transformers

from tests.targets.gguf import kit

TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}
TEXT = {
    "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 2048,
    "initializer_range": 0.1,
}  # fmt: skip
TILE_TOWER = TOWER | {"image_size": 64, "patch_size": 16}
TILES = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
GEMMA_ROLES = {"pad_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>", "add_dummy_prefix": False}
QWEN_MARKS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
PIXTRAL_MARKS = ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]


def template(image, start="", end="<|im_end|>"):
    return (
        start + "{% for m in messages %}{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
        "{% else %}{% for part in m.content %}{% if part.type == 'image' %}" + image + "{% else %}"
        "{{ part.text }}{% endif %}{% endfor %}{% endif %}" + end + "{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )  # fmt: skip


def bpe(marks, image, kind="GPT2Tokenizer"):
    tokenizer = kit.bpe(kind, template(image))
    tokenizer.add_tokens(marks, special_tokens=True)
    tokenizer.pad_token = "<|endoftext|>"
    return tokenizer


def gemma_tokenizer(folder, **marks):
    chat = template(marks["boi_token"], "{{ bos_token }}", "{{ eos_token }}")
    symbols = [*marks.values(), "\n", "\n\n"]
    kit.sentencepiece(folder, "GemmaTokenizer", chat, user_defined_symbols=symbols, **GEMMA_ROLES)
    return transformers.GemmaTokenizer.from_pretrained(
        folder, chat_template=chat, add_bos_token=True, **marks
    )


def text(tokenizer, **settings):
    roles = {f"{r}_token_id": getattr(tokenizer, f"{r}_token_id") for r in ("bos", "eos", "pad")}
    return TEXT | roles | {"vocab_size": len(tokenizer)} | settings


def gemma3(folder, **images):
    marks = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<soft>",
    }
    tokenizer = gemma_tokenizer(folder, **marks)
    config = transformers.Gemma3Config(
        text_config=text(tokenizer, num_hidden_layers=6, query_pre_attn_scalar=16),
        vision_config=TOWER | {"image_size": 32, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=16,
        **{f"{name}_index": getattr(tokenizer, f"{name}_id") for name in marks},
    )
    pixels = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32}, **images)
    processor = transformers.Gemma3Processor(pixels, tokenizer, tokenizer.chat_template, 16)
    return config, [processor]


def gemma4(folder):
    marks = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    tokenizer = gemma_tokenizer(folder, **marks)
    language = text(
        tokenizer, layer_types=["sliding_attention", "full_attention"], global_head_dim=32,
        hidden_size_per_layer_input=0, use_bidirectional_attention="vision",
    )  # fmt: skip
    tower = {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4}
    config = transformers.Gemma4Config(
        text_config=language,
        vision_config=TOWER | tower | {"position_embedding_size": 256},
        audio_config=TOWER | {"output_proj_dims": 32, "num_hidden_layers": 1},
        **{f"{name}_id": getattr(tokenizer, f"{name}_id") for name in marks},
    )
    return config, [
        tokenizer,
        transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70),
    ]


def idefics3(folder, **images):
    marks = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer = bpe(marks + places, "<image>")
    tokenizer.add_tokens(["\n\n"])  # llama.cpp needs it, and real tokenizers have it.
    config = transformers.Idefics3Config(
        text_config=text(tokenizer, architectures=["LlamaForCausalLM"]),
        vision_config=TILE_TOWER,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    pixels = transformers.Idefics3ImageProcessorPil(**TILES | images)
    processor = transformers.Idefics3Processor(
        pixels, tokenizer, image_seq_len=4, chat_template=tokenizer.chat_template
    )
    return config, [processor]


def smolvlm(folder):
    """Its processor needs torchvision, so only its parts are saved."""
    config, (processor,) = idefics3(folder)
    settings = {name: getattr(config, name) for name in ("image_token_id", "pad_token_id")}
    config = transformers.SmolVLMConfig(
        text_config=config.text_config, vision_config=TILE_TOWER, **settings
    )
    return config, [processor.tokenizer, transformers.SmolVLMImageProcessorPil(**TILES)]


def qwen(model_type, patch, rope=None, **tower):
    def build(folder):
        image = "<|vision_start|><|image_pad|><|vision_end|>"
        tokenizer = bpe(QWEN_MARKS, image, "Qwen2Tokenizer")
        names = ("vision_start", "vision_end", "image", "video")
        ids = zip(names, tokenizer.convert_tokens_to_ids(QWEN_MARKS), strict=True)
        sections = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
        config = transformers.AutoConfig.for_model(
            model_type,
            text_config=text(tokenizer, rope_parameters=sections | (rope or {})),
            vision_config={"depth": 3, "num_heads": 2, "patch_size": patch} | tower,
            **{f"{name}_token_id": index for name, index in ids},
        )
        area = (2 * patch) ** 2
        limits = {"shortest_edge": 4 * area, "longest_edge": 40 * area}
        return config, [
            tokenizer,
            transformers.Qwen2VLImageProcessorPil(patch_size=patch, size=limits),
        ]

    return build


def pixtral(model_type, **settings):
    def build(folder):
        tokenizer = bpe(PIXTRAL_MARKS, "[IMG]")
        tower = {"model_type": "pixtral", "head_dim": 16, "image_size": 256, "patch_size": 8}
        config = transformers.AutoConfig.for_model(
            model_type,
            text_config=text(tokenizer, model_type="mistral", sliding_window=None),
            vision_config=TOWER | tower | {"hidden_act": "silu"},
            image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
            vision_feature_layer=-1,
            tie_word_embeddings=False,
            **settings,
        )
        pixels = transformers.PixtralImageProcessorPil(size={"longest_edge": 256}, patch_size=8)
        return config, [tokenizer, pixels]

    return build


def llava(folder):
    """It has CLIP's tower, which the converter does not know."""
    tokenizer = bpe(["<image>"], "<image>")
    config = transformers.LlavaConfig(
        text_config=text(tokenizer),
        vision_config=TOWER | {"image_size": 32, "patch_size": 16},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    return config, [tokenizer, transformers.CLIPImageProcessorPil(crop_size=32)]


QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64}
QWEN3_TOWER = QWEN_TOWER | {"num_position_embeddings": 64, "deepstack_visual_indexes": [0]}
INTERLEAVED = {"mrope_interleaved": True}
FAMILIES = {
    "gemma3": gemma3,
    "idefics3": idefics3,
    "qwen2_vl": qwen("qwen2_vl", 14, embed_dim=32, hidden_size=64),
    "qwen2_5_vl": qwen("qwen2_5_vl", 14, fullatt_block_indexes=[1], **QWEN_TOWER),
    "qwen3_vl": qwen("qwen3_vl", 16, INTERLEAVED, **QWEN3_TOWER),
    "smolvlm": smolvlm,
    "pixtral": pixtral("llava", vision_feature_select_strategy="full"),
    "mistral3": pixtral("mistral3", spatial_merge_size=2),
}


def save_model(folder, build, dtype=torch.bfloat16, **settings):
    config, preprocessors = build(folder, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():  # Some start as zeros or ones, or so small that a picture has no effect.
        for name, weight in model.named_parameters():
            if weight.ndim == 1 or not ("language_model" in name or "text_model" in name):
                weight.add_(0.05 * torch.randn_like(weight))
    model.to(dtype).save_pretrained(folder)
    for each in preprocessors:
        each.save_pretrained(folder)
    return folder


def save_adapter(folder, base, modules, size=0.003):
    """A LoRA on the modules whose names match."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    torch.manual_seed(1)
    live = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=2, target_modules=modules))
    with torch.no_grad():
        for name, weight in live.named_parameters():
            if "lora_B" in name:
                weight.normal_(std=size)
    live.save_pretrained(folder)
    return folder
