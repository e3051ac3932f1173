"""A tiny model of any type that transformers has, made by shrinking the type's default config."""

import dataclasses
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

# A type that has several classes gets that of the first of these mappings.
_MAPPINGS = (
    "IMAGE_TEXT_TO_TEXT MULTIMODAL_LM SPEECH_SEQ_2_SEQ SEQ_TO_SEQ_CAUSAL_LM MASKED_LM CAUSAL_LM "
    "CTC TDT RNNT TEXT_TO_WAVEFORM TEXT_TO_SPECTROGRAM SEQUENCE_CLASSIFICATION "
    "AUDIO_CLASSIFICATION IMAGE_CLASSIFICATION"
)
CLASSES = {
    model_type: name if isinstance(name, str) else name[0]
    for mapping in reversed(_MAPPINGS.split())
    for model_type, name in getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES", {}).items()
}


@dataclasses.dataclass(frozen=True)
class Sizes:
    """How small a config is made.

    Attributes:
        head: The width of an attention head, or None to leave heads as wide as they are.
        image: The side of a picture, or None to leave pictures and patches as they are.
    """

    vocabulary: int = 128
    width: int = 32
    inner: int = 48
    expert: int = 24
    heads: int = 4
    head: int | None = 8
    image: int | None = 16


_LAYERS = r"(\w+_)?(num_(\w+_)?layers|n_layers?|(en|de)coder_layers|depth)"
_NOT_LAYER_COUNTS = r".*(shared|dense|nextn|mtp|hash|feat_extract|buckets).*"
_WIDTHS = r"(.*_)?(size|sizes|dim|dims|channels?|units|rank|lowrank|width|features)(_.*)?"
_NOT_WIDTHS = (
    r".*(image|patch|window|chunk|block|kernel|vocab|codebook|position|head|rope|rotary|mel|feat_|"
    r"feature_size|input_size|stride|max_|grid|frame|hop|fft|context|group).*"
)
_WAVES = {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
_GLM_VISION = ("glm4v", "glm46v", "glm_ocr", "glmga")
_HALF_ROTATED = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_INDEXER = {
    "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 64,
    "indexer_compress_ratio": 4,
}  # fmt: skip
# What no rule can know, mostly because the default config does not make a working model.
SPECIAL = {
    **{name: {"text_config": {"rope_parameters": _HALF_ROTATED}} for name in _GLM_VISION},
    **{name: {"adapter_config": {"vision_feature_layer": [1, 0]}} for name in ("molmo2", "molmo3")},
    "bailing_hybrid": {"head_dim": 16},
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "data2vec-vision": {"out_indices": [0, 1]},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense", "sparse"]}},
    "dots1": {"n_shared_experts": 1},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "luke": {"entity_vocab_size": 16},
    "mamba2": {"expand": 1, "n_groups": 1},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "mobilebert": {"embedding_size": 16},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "step3p7": {"text_config": {"sliding_window": 64}},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "gpt_neo": {
        "attention_types": [[["global", "local"], 1]],
        "attention_layers": ["global", "local"],
    },
    "wav2vec2": _WAVES,
    "hubert": _WAVES,
    "parakeet_ctc": {"encoder_config": {"subsampling_conv_channels": 8}},
}


def tiny_model(model_type, **settings):
    """Builds a float32 model of width 32. `settings` replace keys of its config."""
    return build(tiny_config(model_type, Sizes(), **settings))


def build(config):
    """Builds the model that a config describes, always with the same random weights."""
    torch.manual_seed(0)
    kind = getattr(transformers, CLASSES[config.model_type])
    return kind._from_config(config, dtype=torch.float32).eval()


def tiny_config(model_type, sizes, derive=False, **settings):
    """Shrinks a type's default config.

    With `derive`, the config's class works out anew what it can, such as the kind of each layer.
    """
    kind = transformers.CONFIG_MAPPING[model_type]
    special = SPECIAL.get(model_type, {}) | settings
    return kind.from_dict(_shrunk(kind().to_dict(), sizes, derive, special))


def _shrunk(config, sizes, derive, special):
    """Returns a small copy of a config's dictionary, and of the configs inside it."""
    named = _named_sizes(sizes)
    small = config | {key: _smaller(key, value, sizes, named) for key, value in config.items()}
    small |= _fewer_layers(config, small) | _lower_token_ids(small, sizes) | _rotary(small, sizes)
    if derive:
        small = {key: value for key, value in small.items() if not _is_derived(config, key)}
    inner = {
        key: _shrunk(value, sizes, derive, special.get(key, {}))
        for key, value in config.items()
        if isinstance(value, dict) and key != "per_layer_config"
        if key.endswith("_config") or "model_type" in value
    }
    return small | special | inner


def _named_sizes(sizes):
    """Returns the value of each key whose meaning is known."""
    table = {
        "vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size "
        "src_vocab_size tgt_vocab_size text_vocab_size": sizes.vocabulary,
        "hidden_size d_model n_embd dim emb_dim word_embed_proj_dim embedding_size embed_dim "
        "out_hidden_size projection_dim mm_hidden_size upsample_groups codebook_dim": sizes.width,
        "intermediate_size d_ff ffn_dim n_inner hidden_dim ffn_hidden_size encoder_ffn_dim "
        "decoder_ffn_dim shared_expert_intermediate_size mlp_dim d_inner": sizes.inner,
        "moe_intermediate_size shared_intermediate_size": sizes.expert,
        "num_attention_heads n_head n_heads num_heads num_key_value_heads encoder_attention_heads "
        "decoder_attention_heads linear_num_heads linear_num_key_heads linear_num_value_heads "
        "mamba_n_heads n_mamba_heads": sizes.heads,
        "mamba_d_ssm": 2 * sizes.width,
        "mamba_d_head mamba_headdim": 2 * sizes.width // sizes.heads,
        "mamba_chunk_size mamba_d_state num_filters": 8,
        "num_local_experts num_experts n_routed_experts moe_num_experts": 4,
        "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts": 2,
        "n_group topk_group first_k_dense_replace bos_token_id": 1,
        "pad_token_id decoder_start_token_id num_kv_shared_layers": 0,
        "eos_token_id": 2,
        "max_source_positions": 20,
        "ngram_vocab_size_base": 64,
        "suppress_tokens begin_suppress_tokens out_features out_indices": None,
    }
    if sizes.head:
        table["head_dim d_kv d_head v_head_dim q_lora_rank kv_lora_rank"] = sizes.head
        table["qk_rope_head_dim qk_nope_head_dim rotary_dim"] = sizes.head // 2
    if sizes.image:
        table |= {"image_size": sizes.image, "patch_size mm_tokens_per_image": 4}
    return {key: value for keys, value in table.items() for key in keys.split()}


def _smaller(key, value, sizes, named):
    """Returns a small value for one key: the known one, or one that the key's words suggest."""
    if key == "qk_rope_head_dim" and not value:
        return value
    if key in named and (named[key] is None or not isinstance(value, list | tuple)):
        return named[key]
    if isinstance(value, list | tuple) and all(type(each) is int for each in value):
        if key == "eos_token_id":
            return named[key]
        if key in ("deepstack_visual_indexes", "fullatt_block_indexes"):
            return [0]
        if "depths" in key:
            return [1] * len(value)
        return value if _counts_layers(key) else [_smaller(key, n, sizes, named) for n in value]
    if type(value) is not int:
        return value
    if _counts_layers(key):
        return min(value, 2)
    if re.search(r"(attention|key_value|kv|query)_(n_)?heads$", key):
        return min(value, sizes.heads)
    if value > 256 and re.fullmatch(_WIDTHS, key) and not re.fullmatch(_NOT_WIDTHS, key):
        return sizes.inner if re.search("intermediate|ffn|mlp", key) else sizes.width
    return value


def _counts_layers(key):
    """Tells whether a key gives a number of layers."""
    return bool(re.fullmatch(_LAYERS, key)) and not re.fullmatch(_NOT_LAYER_COUNTS, key)


def _fewer_layers(config, small):
    """Cuts the lists that have an entry for each layer, so that one layer of each kind is left."""
    count = config.get("num_hidden_layers") or config.get("num_layers")
    lists = {
        key: value
        for key, value in small.items()
        if isinstance(value, list | tuple) and value
        if len(value) == count or key.endswith("layer_types")
    }
    if not lists:
        return {}
    layers = [repr(each) for each in zip(*lists.values(), strict=False)]
    kept = sorted({layers.index(each) for each in layers})
    kept += [len(layers) - 1] * (len(kept) < 2)
    cut = {key: [value[index] for index in kept] for key, value in lists.items()}
    if by_layer := config.get("per_layer_config"):
        old = {int(index): each for index, each in by_layer.items()}
        cut["per_layer_config"] = {new: old[n] for new, n in enumerate(kept) if n in old}
    return cut | {key: len(kept) for key in ("num_hidden_layers", "num_layers") if key in config}


def _lower_token_ids(config, sizes):
    """Gives the last rows of the vocabulary to the special tokens that have no row any more."""
    keys = [
        key
        for key, value in config.items()
        if re.search("token_(id|index)$|_patch_id$", key) and type(value) is int
        if value >= sizes.vocabulary or key.startswith("image_token")
    ]
    keys.sort(key=lambda key: not key.startswith("image_token"))
    return {key: sizes.vocabulary - 1 - place for place, key in enumerate(keys)}


def _rotary(config, sizes):
    """Fits the settings of rotary embeddings to narrower heads."""
    if not sizes.head:
        return {}
    if "qk_rope_head_dim" in config:
        widths = {"head_dim": sizes.head // 2, "qk_head_dim": sizes.head}
        return {key: width for key, width in widths.items() if key in config}
    if re.fullmatch(r"qwen.*_vl.*_text", config.get("model_type", "")):
        sections = {"mrope_section": [sizes.head // part for part in (4, 8, 8)]}
        return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | sections}
    return {}


def _is_derived(config, key):
    """Tells whether a config's class filled in a key's value by itself."""
    if key == "model_type" or config.get("model_type") not in transformers.CONFIG_MAPPING:
        return False
    kind = transformers.CONFIG_MAPPING[config["model_type"]]
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    return defaults.get(key) is None and not (key.endswith("_token_id") or _counts_layers(key))
