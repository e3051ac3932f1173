"""The most used families, each with the keys of its published config.json at a tiny size.

Widths are multiples of 64, which GGUF's Q8_0, FP8 and MLX all accept. A config names a token where
the published one has its id.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from transformers.utils import is_timm_available

from . import layouts
from . import published_tokenizers as tokenizers
from .vocabularies import ByteLevel, SentencePiece


@dataclass(frozen=True)
class Family:
    """How one family is published.

    Attributes:
        title: What its makers call it.
        stops: The tokens that end a reply, with spaces between them.
        layout: Turns the tensors that transformers saves into the published ones.
        spare_rows: How many more rows the embedding has than the tokenizer has tokens.
        files: The processor's JSON files, by name.
    """

    title: str
    config: dict
    vocabulary: ByteLevel | SentencePiece
    stops: str
    layout: Callable | None = None
    spare_rows: int = 0
    files: dict = field(default_factory=dict)


SIZES = {
    "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 4096, "initializer_range": 0.08,
}  # fmt: skip
DECODER = SIZES | {"head_dim": 32, "rms_norm_eps": 1e-6}
TOWER = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.08}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
SLIDING, FULL = "sliding_attention", "full_attention"


def _config(model_type, architecture, *parts, **keys):
    """Joins the parts of a config."""
    joined = {key: value for part in (*parts, keys) for key, value in part.items()}
    return {"model_type": model_type, "architectures": [architecture]} | joined


def _tokens(**tokens):
    """Returns a config's keys for tokens: `eos_token_id` for `eos`, and so on."""
    return {f"{role}_token_id": token for role, token in tokens.items()}


QWEN = DECODER | _tokens(bos="<|endoftext|>", eos="<|im_end|>") | {"hidden_act": "silu"}
QWEN_4 = QWEN | {"rope_theta": 1e6, "rope_scaling": None}
QWEN_STOPS = "<|im_end|> <|endoftext|>"
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
QWEN_MARKS = _tokens(
    image="<|image_pad|>", video="<|video_pad|>", vision_start="<|vision_start|>",
    vision_end="<|vision_end|>",
)  # fmt: skip
QWEN_TOWER = TOWER | {
    "depth": 2, "num_heads": 2, "in_channels": 3, "out_hidden_size": 64, "patch_size": 16,
    "spatial_merge_size": 2, "temporal_patch_size": 2,
}  # fmt: skip
QWEN3_TOWER = QWEN_TOWER | {"hidden_act": "gelu_pytorch_tanh", "num_position_embeddings": 64}
DELTA_NET = {
    "num_hidden_layers": 4, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "head_dim": 64,
}  # fmt: skip
QWEN35 = DECODER | DELTA_NET | {
    "eos_token_id": "<|endoftext|>", "attn_output_gate": True, "mlp_only_layers": [],
    "layer_types": ["linear_attention"] * 3 + [FULL], "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
        "mrope_interleaved": True, "mrope_section": [3, 3, 2],
    },
}  # fmt: skip


def _qwen_pictures(processor, patch=16):
    """Returns the files of a Qwen processor."""
    area = (2 * patch) ** 2
    shared = HALVES | {
        "size": {"shortest_edge": 4 * area, "longest_edge": 40 * area}, "patch_size": patch,
        "temporal_patch_size": 2, "merge_size": 2, "processor_class": processor,
    }  # fmt: skip
    return {
        "preprocessor_config.json": shared | {"image_processor_type": "Qwen2VLImageProcessorFast"}
    }


GEMMA = DECODER | _tokens(bos="<bos>", eos="<eos>", pad="<pad>") | {
    "hidden_activation": "gelu_pytorch_tanh", "sliding_window": 512,
}  # fmt: skip
GEMMA3 = GEMMA | {
    "num_hidden_layers": 6, "query_pre_attn_scalar": 32, "rope_theta": 1e6,
    "rope_local_base_freq": 1e4, "sliding_window_pattern": 6,
}  # fmt: skip
GEMMA_ON_DEVICE = GEMMA | {
    "final_logit_softcapping": 30.0, "hidden_size_per_layer_input": 64,
    "vocab_size_per_layer_input": None,
}  # fmt: skip
# llama.cpp takes the first 20 layers to have a cache of their own, the first 10 to be sparse, and
# every layer to get 256 inputs. Its deviation of the activations divides by one less than
# transformers', which shows in a narrow layer.
GEMMA3N = GEMMA_ON_DEVICE | {
    "num_hidden_layers": 25, "intermediate_size": [1024] * 25, "num_kv_shared_layers": 5,
    "layer_types": ([SLIDING] * 4 + [FULL]) * 5, "hidden_size_per_layer_input": 256,
    "activation_sparsity_pattern": [0.95] * 10 + [0.0] * 15, "altup_active_idx": 0,
    "altup_num_inputs": 4, "laurel_rank": 64, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
    "initializer_range": 0.02,
}  # fmt: skip
GEMMA_STOPS = "<eos> <end_of_turn>"
MISTRAL = SIZES | _tokens(bos="<s>", eos="</s>") | {
    "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None, "tie_word_embeddings": False,
}  # fmt: skip
ROUTED = {
    "n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "n_group": 1,
    "topk_group": 1, "moe_intermediate_size": 64, "norm_topk_prob": True,
    "routed_scaling_factor": 2.5, "tie_word_embeddings": False,
}  # fmt: skip
YARN = {"beta_fast": 32.0, "beta_slow": 1.0, "original_max_position_embeddings": 4096}


def _own_code(module, prefix):
    """Returns the `auto_map` of a model that came with code before transformers had its classes."""
    return {
        "AutoConfig": f"configuration_{module}.{prefix}Config",
        "AutoModelForCausalLM": f"modeling_{module}.{prefix}ForCausalLM",
    }


# fmt: off
FAMILIES = {
    "qwen3_5": Family(
        "Qwen3.5",
        _config(
            "qwen3_5", "Qwen3_5ForConditionalGeneration", QWEN_MARKS, tie_word_embeddings=True,
            text_config=QWEN35 | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
            vision_config=QWEN3_TOWER | {"model_type": "qwen3_5", "deepstack_visual_indexes": []},
        ),
        tokenizers.QWEN35, QWEN_STOPS, layouts.qwen_draft_layer, 48,
        _qwen_pictures("Qwen3VLProcessor"),
    ),
    "qwen3_5_moe": Family(
        "Qwen3.5 MoE",
        _config(
            "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", QWEN_MARKS,
            tie_word_embeddings=False,
            text_config={key: value for key, value in QWEN35.items() if key != "intermediate_size"}
            | QWEN_EXPERTS
            | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64},
            vision_config=QWEN3_TOWER
            | {"model_type": "qwen3_5_moe", "deepstack_visual_indexes": []},
        ),
        tokenizers.QWEN35_MOE, QWEN_STOPS, layouts.qwen_fused_experts, 48,
        _qwen_pictures("Qwen3VLProcessor"),
    ),
    # Its config does not count the draft layer that its weights have.
    "qwen3_next": Family(
        "Qwen3-Next",
        _config(
            "qwen3_next", "Qwen3NextForCausalLM", QWEN_4, DELTA_NET, QWEN_EXPERTS,
            shared_expert_intermediate_size=64, partial_rotary_factor=0.25, decoder_sparse_step=1,
            norm_topk_prob=True, mlp_only_layers=[], tie_word_embeddings=False,
        ),
        tokenizers.QWEN3_NEXT, QWEN_STOPS, layouts.qwen_draft_layer, 51,
    ),
    "qwen3_vl": Family(
        "Qwen3-VL",
        _config(
            "qwen3_vl", "Qwen3VLForConditionalGeneration", QWEN_MARKS, tie_word_embeddings=True,
            text_config=QWEN_4 | {
                "model_type": "qwen3_vl_text", "tie_word_embeddings": True,
                "rope_scaling": {
                    "rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5],
                },
            },
            vision_config=QWEN3_TOWER | {"model_type": "qwen3_vl", "deepstack_visual_indexes": [0]},
        ),
        tokenizers.QWEN3_VL, QWEN_STOPS, None, 51, _qwen_pictures("Qwen3VLProcessor"),
    ),
    # mlx-lm takes the published size of the vocabulary, unless the top of the config gives another.
    "gemma3": Family(
        "Gemma 3",
        _config(
            "gemma3", "Gemma3ForConditionalGeneration", mm_tokens_per_image=16,
            boi_token_index="<start_of_image>", eoi_token_index="<end_of_image>",
            image_token_index="<image_soft_token>", eos_token_id=GEMMA_STOPS.split(),
            text_config=GEMMA3 | {
                "model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
            vision_config=TOWER | {
                "model_type": "siglip_vision_model", "num_hidden_layers": 2, "image_size": 32,
                "num_attention_heads": 2, "patch_size": 4, "vision_use_head": False,
            },
        ),
        tokenizers.GEMMA3, GEMMA_STOPS, layouts.siglip_in_a_wrapper, 63,
        {
            "preprocessor_config.json": HALVES | {
                "image_processor_type": "Gemma3ImageProcessor", "image_seq_length": 16,
                "processor_class": "Gemma3Processor", "size": {"height": 32, "width": 32},
                "resample": 2,
            },
            "processor_config.json": {"image_seq_length": 16, "processor_class": "Gemma3Processor"},
        },
    ),
    # <image_soft_token> has no row.
    "gemma3_text": Family(
        "Gemma 3, text only",
        _config("gemma3_text", "Gemma3ForCausalLM", GEMMA3, eos_token_id=GEMMA_STOPS.split()),
        tokenizers.GEMMA3, GEMMA_STOPS, None, -1,
    ),
    "gemma3n_text": Family(
        "Gemma 3n, text only", _config("gemma3n_text", "Gemma3nForCausalLM", GEMMA3N),
        tokenizers.GEMMA3, GEMMA_STOPS, layouts.calm_gemma3n, 63,
    ),
    # As for Gemma 3, the top of the config has the size of the vocabulary for mlx-lm's sake.
    "gemma4": Family(
        "Gemma 4",
        _config(
            "gemma4", "Gemma4ForConditionalGeneration",
            _tokens(
                boi="<|image>", eoi="<image|>", image="<|image|>", boa="<|audio>", eoa="<audio|>",
                audio="<|audio|>", video="<|video|>",
            ),
            eoa_token_index="<audio|>", tie_word_embeddings=True,
            text_config=GEMMA_ON_DEVICE | {
                "model_type": "gemma4_text", "num_hidden_layers": 4, "global_head_dim": 64,
                "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2,
                "use_bidirectional_attention": "vision",  # llama.cpp assumes it at this width.
                "use_double_wide_mlp": True, "attention_k_eq_v": False, "enable_moe_block": False,
                "num_global_key_value_heads": None, "tie_word_embeddings": True,
                "rope_parameters": {
                    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
                    FULL: {
                        "rope_type": "proportional", "rope_theta": 1e6,
                        "partial_rotary_factor": 0.25,
                    },
                },
            },
            vision_config=TOWER | {
                "model_type": "gemma4_vision", "num_hidden_layers": 2, "num_attention_heads": 2,
                "num_key_value_heads": 2, "head_dim": 32, "patch_size": 4, "rms_norm_eps": 1e-6,
                "position_embedding_size": 256, "pooling_kernel_size": 3,
                "use_clipped_linears": True,
            },
            audio_config={
                "model_type": "gemma4_audio", "hidden_size": 64, "num_hidden_layers": 1,
                "num_attention_heads": 2, "output_proj_dims": 64,
            },
        ),
        tokenizers.GEMMA4, "<eos> <turn|> <|tool_response>", layouts.unused_keys_and_values, 0,
        {
            "processor_config.json": {
                "processor_class": "Gemma4Processor", "image_seq_length": 70,
                "image_processor": {
                    "image_processor_type": "Gemma4ImageProcessor", "patch_size": 4,
                    "max_soft_tokens": 70, "pooling_kernel_size": 3,
                },
                "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
                "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
            },
        },
    ),
    # As in the copies that people train, its experts are not in MXFP4.
    "gpt_oss": Family(
        "gpt-oss",
        _config(
            "gpt_oss", "GptOssForCausalLM", DECODER, _tokens(eos="<|return|>", pad="<|endoftext|>"),
            head_dim=64, intermediate_size=64, num_local_experts=4, num_experts_per_tok=2,
            experts_per_token=2, layer_types=[SLIDING, FULL], sliding_window=128, swiglu_limit=7.0,
            attention_bias=True, max_position_embeddings=131072, initial_context_length=4096,
            rms_norm_eps=1e-5, rope_theta=150000, tie_word_embeddings=False,
            rope_scaling=YARN | {"rope_type": "yarn", "factor": 32.0, "truncate": False},
        ),
        tokenizers.GPT_OSS, "<|return|> <|endoftext|> <|call|>", None, 55,
    ),
    "phi4": Family(
        "Phi-4 mini",
        _config(
            "phi3", "Phi3ForCausalLM", SIZES,
            _tokens(bos="<|endoftext|>", eos="<|endoftext|>", pad="<|endoftext|>"),
            auto_map=_own_code("phi3", "Phi3") | {"AutoTokenizer": "Xenova/gpt-4o"},
            hidden_size=128, num_attention_heads=2, num_key_value_heads=1, rms_norm_eps=1e-5,
            partial_rotary_factor=0.75, rope_theta=1e4,
            max_position_embeddings=131072, original_max_position_embeddings=4096,
            sliding_window=262144, tie_word_embeddings=True,
            rope_scaling={
                "type": "longrope", "short_factor": [1.0] * 24,
                "long_factor": [float(n) for n in range(1, 25)],
            },
        ),
        tokenizers.PHI4, "<|end|> <|endoftext|>", None, 54,
    ),
    "ministral3": Family(
        "Ministral 3",
        _config(
            "mistral3", "Mistral3ForConditionalGeneration", image_token_index="[IMG]",
            spatial_merge_size=2, vision_feature_layer=-1, multimodal_projector_bias=False,
            projector_hidden_act="gelu",
            text_config=DECODER | {
                "model_type": "ministral3", "max_position_embeddings": 65536, "rms_norm_eps": 1e-5,
                "sliding_window": None, "tie_word_embeddings": True,
                "rope_parameters": YARN | {
                    "rope_type": "yarn", "type": "yarn", "factor": 16.0, "rope_theta": 1e6,
                    "llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0,
                },
            },
            vision_config=TOWER | {
                "model_type": "pixtral", "num_hidden_layers": 2, "num_attention_heads": 2,
                "head_dim": 32, "image_size": 256, "patch_size": 8, "hidden_act": "silu",
                "num_channels": 3, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
            },
        ),
        tokenizers.TEKKEN, "</s>", None, 0,
        {
            "processor_config.json": {
                "processor_class": "PixtralProcessor", "patch_size": 8, "spatial_merge_size": 2,
                "image_token": "[IMG]", "image_break_token": "[IMG_BREAK]",
                "image_end_token": "[IMG_END]",
                "image_processor": HALVES | {
                    "image_processor_type": "PixtralImageProcessorFast", "patch_size": 8,
                    "size": {"longest_edge": 256},
                },
            },
        },
    ),
    # As in the copies that people train, its weights are not in FP8.
    "deepseek_v3": Family(
        "DeepSeek-V3",
        _config(
            "deepseek_v3", "DeepseekV3ForCausalLM", SIZES, ROUTED,
            _tokens(bos=tokenizers.DEEPSEEK_BOS, eos=tokenizers.DEEPSEEK_EOS),
            auto_map=_own_code("deepseek", "DeepseekV3"), num_key_value_heads=4, q_lora_rank=64,
            kv_lora_rank=64, qk_nope_head_dim=64, qk_rope_head_dim=32, v_head_dim=64,
            n_routed_experts=8, n_group=2, first_k_dense_replace=1, moe_layer_freq=1,
            num_nextn_predict_layers=1, scoring_func="sigmoid", topk_method="noaux_tc",
            rms_norm_eps=1e-6, max_position_embeddings=163840, rope_theta=1e4,
            rope_scaling=YARN
            | {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0},
        ),
        tokenizers.DEEPSEEK, tokenizers.DEEPSEEK_EOS, layouts.deepseek_draft_layer, 59,
    ),
    "lfm2": Family(
        "LFM2",
        _config(
            "lfm2", "Lfm2ForCausalLM",
            {key: value for key, value in SIZES.items() if key != "intermediate_size"},
            _tokens(bos="<|startoftext|>", eos="<|im_end|>", pad="<|pad|>"), num_hidden_layers=3,
            full_attn_idxs=[1], block_dim=64, block_ff_dim=192, rope_theta=1e6,
            block_auto_adjust_ff_dim=True, block_ffn_dim_multiplier=1.0, block_use_swiglu=True,
            conv_L_cache=3, conv_bias=False, conv_dim=64, norm_eps=1e-5, num_heads=4,
            block_multiple_of=64,
        ),
        tokenizers.LFM2, "<|im_end|>", None, 64,
    ),
}
# The large Gemma 4s hear no sound, share no cache, and take a global layer's keys for its values.
_GEMMA4 = FAMILIES["gemma4"]
FAMILIES["gemma4_moe"] = replace(
    _GEMMA4, title="Gemma 4 MoE", layout=layouts.calm_attention,
    config=_GEMMA4.config | {
        "audio_config": None,
        "text_config": _GEMMA4.config["text_config"] | {
            "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "attention_k_eq_v": True,
            "num_global_key_value_heads": 1, "use_double_wide_mlp": False, "enable_moe_block": True,
            "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64,
        },
        "vision_config": _GEMMA4.config["vision_config"]
        | {"use_clipped_linears": False, "standardize": True},
    },
)
_NEMOTRON = _config(
    "nemotron_h", "NemotronHForCausalLM", SIZES, _tokens(bos="<s>", eos="</s>", pad="<unk>"),
    auto_map=_own_code("nemotron_h", "NemotronH"), num_hidden_layers=4,
    hybrid_override_pattern="M-*-", mamba_num_heads=4, mamba_head_dim=32, n_groups=2,
    ssm_state_size=32, conv_kernel=4, chunk_size=16, expand=2, layer_norm_epsilon=1e-5,
    head_dim=32, mlp_hidden_act="relu2", mamba_hidden_act="silu", use_conv_bias=True,
    attention_bias=False, mamba_proj_bias=False, mlp_bias=False, use_bias=False,
    tie_word_embeddings=False,
)
FAMILIES |= {
    # Its config has `Infinity`, which is not JSON.
    "nemotron_h": Family(
        "Nemotron-H", _NEMOTRON | {"rms_norm_eps": 1e-5, "time_step_limit": [0.0, math.inf]},
        tokenizers.NEMOTRON, "</s> <|im_end|>", None, 58,
    ),
    # Mamba's heads are not `expand` times as wide as the model, and nothing uses RoPE's keys.
    "nemotron_h_moe": Family(
        "Nemotron 3 Nano",
        _NEMOTRON | ROUTED | {
            "hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 128,
            "norm_eps": 1e-5, "mamba_num_heads": 8, "rope_theta": 10000,
            "partial_rotary_factor": 1.0, "sliding_window": None,
        },
        tokenizers.NEMOTRON, "</s> <|im_end|>", None, 58,
    ),
    "llama": Family(
        "Llama 3",
        _config(
            "llama", "LlamaForCausalLM", DECODER,
            _tokens(bos="<|begin_of_text|>", eos=["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"]),
            max_position_embeddings=131072, rope_theta=5e5, tie_word_embeddings=True,
            rope_scaling={
                "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0,
                "high_freq_factor": 4.0, "original_max_position_embeddings": 8192,
            },
        ),
        tokenizers.LLAMA3, "<|end_of_text|> <|eom_id|> <|eot_id|>",
    ),
    "qwen2": Family(
        "Qwen2.5",
        _config(
            "qwen2", "Qwen2ForCausalLM", {k: v for k, v in QWEN_4.items() if k != "head_dim"},
            sliding_window=4096, use_sliding_window=False, tie_word_embeddings=True,
        ),
        tokenizers.QWEN2, QWEN_STOPS, None, 55,
    ),
    # The text model's keys are at the top of its config.
    "qwen2_5_vl": Family(
        "Qwen2.5-VL",
        _config(
            "qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", QWEN_MARKS,
            {key: value for key, value in QWEN_4.items() if key != "head_dim"},
            rope_scaling={"type": "mrope", "mrope_section": [2, 3, 3]}, tie_word_embeddings=True,
            vision_config=QWEN_TOWER | {
                "patch_size": 14, "fullatt_block_indexes": [1], "window_size": 112,
                "hidden_act": "silu",
            },
        ),
        tokenizers.QWEN2_VL, QWEN_STOPS, None, 55, _qwen_pictures("Qwen2_5_VLProcessor", 14),
    ),
    "qwen3": Family(
        "Qwen3",
        _config("qwen3", "Qwen3ForCausalLM", QWEN_4, tie_word_embeddings=True),
        tokenizers.QWEN3, QWEN_STOPS, None, 51,
    ),
    "qwen3_moe": Family(
        "Qwen3 MoE",
        _config(
            "qwen3_moe", "Qwen3MoeForCausalLM", QWEN_4, QWEN_EXPERTS, norm_topk_prob=True,
            decoder_sparse_step=1, mlp_only_layers=[], tie_word_embeddings=False,
        ),
        tokenizers.QWEN3, QWEN_STOPS, None, 51,
    ),
    "mistral": Family(
        "Mistral 7B", _config("mistral", "MistralForCausalLM", MISTRAL), tokenizers.MISTRAL, "</s>"
    ),
    "mixtral": Family(
        "Mixtral",
        _config(
            "mixtral", "MixtralForCausalLM", MISTRAL, num_local_experts=4, num_experts_per_tok=2
        ),
        tokenizers.MIXTRAL, "</s>",
    ),
    "gemma2": Family(
        "Gemma 2",
        _config(
            "gemma2", "Gemma2ForCausalLM", GEMMA, query_pre_attn_scalar=32, rope_theta=1e4,
            attn_logit_softcapping=50.0, final_logit_softcapping=30.0,
        ),
        tokenizers.GEMMA2, GEMMA_STOPS,
    ),
    "glm4_moe": Family(
        "GLM-4.5",
        _config(
            "glm4_moe", "Glm4MoeForCausalLM", DECODER, ROUTED,
            _tokens(eos=["<|endoftext|>", "<|user|>", "<|observation|>"], pad="<|endoftext|>"),
            first_k_dense_replace=1, num_nextn_predict_layers=1, partial_rotary_factor=0.5,
            attention_bias=True, use_qk_norm=False, rope_theta=1e6, rope_scaling=None,
        ),
        tokenizers.GLM4, "<|endoftext|> <|user|> <|observation|>", layouts.deepseek_draft_layer, 50,
    ),
    "smollm3": Family(
        "SmolLM3",
        _config(
            "smollm3", "SmolLM3ForCausalLM", SIZES,
            _tokens(bos="<|begin_of_text|>", eos="<|im_end|>", pad="<|finetune_right_pad_id|>"),
            num_hidden_layers=4, no_rope_layer_interval=4, no_rope_layers=[1, 1, 1, 0],
            rms_norm_eps=1e-6, rope_theta=5e6, rope_scaling=None, tie_word_embeddings=True,
        ),
        tokenizers.SMOLLM3, "<|im_end|>",
    ),
    "olmo3": Family(
        "OLMo 3",
        _config(
            "olmo3", "Olmo3ForCausalLM", SIZES, _tokens(eos="<|endoftext|>", pad="<|pad|>"),
            num_hidden_layers=4, layer_types=[SLIDING] * 3 + [FULL], sliding_window=4096,
            max_position_embeddings=32768, rms_norm_eps=1e-6, rope_theta=5e5,
            rope_scaling=YARN | {
                "rope_type": "yarn", "factor": 8.0, "attention_factor": 1.2079441541679836,
            },
            tie_word_embeddings=False,
        ),
        tokenizers.OLMO3, "<|im_end|> <|endoftext|>",
    ),
}
# Its vision tower is timm's, which needs torchvision. 448 tokens are for text.
GEMMA3N_WITH_TOWERS = Family(
    "Gemma 3n",
    _config(
        "gemma3n", "Gemma3nForConditionalGeneration",
        _tokens(
            boi="<start_of_image>", eoi="<end_of_image>", image="<image_soft_token>",
            boa="<start_of_audio>", eoa="<end_of_audio>", audio="<audio_soft_token>",
            eos=GEMMA_STOPS.split(),
        ),
        vision_soft_tokens_per_image=4, audio_soft_tokens_per_image=188,
        text_config=GEMMA3N | {"model_type": "gemma3n_text", "vocab_size_per_layer_input": 448},
        vision_config={
            "model_type": "gemma3n_vision", "architecture": "mobilenetv5_300m_enc",
            "do_pooling": False, "hidden_size": 2048, "label_names": ["LABEL_0", "LABEL_1"],
            "num_classes": 2, "vocab_offset": 448, "vocab_size": 2,
            "model_args": {"channel_multiplier": 0.01, "msfa_output_resolution": 2},
        },
        audio_config={
            "model_type": "gemma3n_audio", "hidden_size": 64, "conf_num_hidden_layers": 1,
            "conf_num_attention_heads": 2, "sscp_conv_channel_size": [8, 4], "vocab_offset": 450,
            "vocab_size": 62,
        },
    ),
    tokenizers.GEMMA3N, GEMMA_STOPS, layouts.calm_gemma3n, 60,
    {
        "preprocessor_config.json": {
            "processor_class": "Gemma3nProcessor", "size": {"height": 64, "width": 64},
            "image_processor_type": "SiglipImageProcessorFast", "do_normalize": False,
            "feature_extractor_type": "Gemma3nAudioFeatureExtractor", "resample": 2,
        },
        "processor_config.json": {
            "processor_class": "Gemma3nProcessor", "image_seq_length": 4, "audio_seq_length": 188,
        },
    },
)
# fmt: on
if is_timm_available():
    FAMILIES["gemma3n"] = GEMMA3N_WITH_TOWERS
