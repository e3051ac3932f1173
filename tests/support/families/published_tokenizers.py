"""The kind, the special tokens and the chat template of each family's tokenizer."""

from dataclasses import replace

from . import vocabularies
from .vocabularies import ByteLevel, SentencePiece


def _roles(**tokens):
    """Returns entries of tokenizer_config.json: `eos_token` for `eos`, and so on."""
    return {f"{role}_token": token for role, token in tokens.items()}


QWEN3 = ByteLevel(
    vocabularies.QWEN2,
    "<|endoftext|> <|im_start|> <|im_end|> <|vision_start|> <|vision_end|> <|image_pad|> "
    "<|video_pad|>",
    _roles(bos=None, eos="<|im_end|>", pad="<|endoftext|>", unk=None),
    "qwen3",
    plain="<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>",
    tokenizer_class="Qwen2Tokenizer",
)
QWEN2 = replace(QWEN3, template="qwen2_5", plain="<tool_call> </tool_call>")
QWEN2_VL = replace(QWEN2, template="qwen2_5_vl")
QWEN3_VL = replace(QWEN3, template="qwen3_vl")
QWEN3_NEXT = replace(QWEN3, template="qwen3_instruct_2507")
QWEN35 = replace(
    QWEN3,
    rules=vocabularies.QWEN35,
    template="qwen3_5_nothink",
    in_settings="<|audio_start|> <|audio_end|> <|audio_pad|>",
)
QWEN35_MOE = replace(QWEN35, template="qwen3_5_think")

_GEMMA_PIECES = {
    "pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>",
    "add_dummy_prefix": False, "user_defined_symbols": ["\n", "\n\n"],
}  # fmt: skip
_GEMMA_ROLES = _roles(bos="<bos>", eos="<eos>", pad="<pad>", unk="<unk>")
_GEMMA3_MARKS = _roles(boi="<start_of_image>", eoi="<end_of_image>", image="<image_soft_token>")
_GEMMA4_MARKS = _roles(
    boi="<|image>", eoi="<image|>", image="<|image|>", boa="<|audio>", eoa="<audio|>",
    audio="<|audio|>",
)  # fmt: skip
GEMMA2 = SentencePiece(
    "GemmaTokenizer", _GEMMA_ROLES, "gemma", _GEMMA_PIECES, "<mask> <start_of_turn> <end_of_turn>"
)
GEMMA3 = replace(
    GEMMA2,
    roles=_GEMMA_ROLES | _GEMMA3_MARKS | {"extra_special_tokens": _GEMMA3_MARKS},
    template="gemma3",
    special=f"{GEMMA2.special} <start_of_image> <end_of_image>",
    added="<image_soft_token>",
)
_GEMMA3N_MARKS = _GEMMA3_MARKS | _roles(
    boa="<start_of_audio>", eoa="<end_of_audio>", audio="<audio_soft_token>"
)
# The towers embed the added tokens: the first two are for pictures, and the others for sound.
GEMMA3N = replace(
    GEMMA3,
    roles=_GEMMA_ROLES | _GEMMA3N_MARKS | {"extra_special_tokens": _GEMMA3N_MARKS},
    special=f"{GEMMA2.special} <start_of_image> <start_of_audio>",
    added="<end_of_image> <image_soft_token> <end_of_audio> <audio_soft_token>",
    respelt={"<start_of_image>": "<image_soft_token>"},
)
GEMMA4 = replace(
    GEMMA2,
    roles=_GEMMA_ROLES | _GEMMA4_MARKS,
    template="gemma4",
    special="<mask> <|tool> <tool|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> "
    f'<|"|> <|think|> <|channel> <channel|> <|turn> <turn|> {" ".join(_GEMMA4_MARKS.values())} '
    "<|video|>",
    has_model_file=False,
    adds_bos=False,
)
GPT_OSS = ByteLevel(
    vocabularies.O200K,
    "<|startoftext|> <|endoftext|> <|return|> <|constrain|> <|channel|> <|start|> <|end|> "
    "<|message|> <|call|>",
    _roles(bos="<|startoftext|>", eos="<|return|>", pad="<|endoftext|>"),
    "gptoss",
    whole_words=True,
)
_PHI4_ROLES = "<|assistant|> <|end|> <|user|> <|system|>"
_PHI4_TOOLS = "<|tool|> <|/tool|> <|tool_call|> <|/tool_call|>"
PHI4 = ByteLevel(
    vocabularies.O200K,
    f"<|endoftext|> <|endofprompt|> {_PHI4_ROLES}",
    _roles(**dict.fromkeys(("bos", "eos", "pad", "unk"), "<|endoftext|>")),
    "phi4_mini",
    plain=_PHI4_TOOLS,
    stripping=f"{_PHI4_ROLES} {_PHI4_TOOLS}",
    tokenizer_class="GPT2Tokenizer",
)
MISTRAL = SentencePiece(
    "LlamaTokenizer",
    _roles(bos="<s>", eos="</s>", unk="<unk>") | {"legacy": False},
    "mistral_7b_v0_3",
    special="[INST] [/INST] [TOOL_CALLS] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS]",
)
MIXTRAL = replace(MISTRAL, template="mistral", special="")
TEKKEN = ByteLevel(
    vocabularies.TEKKEN,
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [SYSTEM_PROMPT] "
    "[/SYSTEM_PROMPT] [ARGS] [THINK] [/THINK] [MODEL_SETTINGS] [/MODEL_SETTINGS]",
    _roles(bos="<s>", eos="</s>", pad="<pad>", unk="<unk>"),
    "mistral_medium_3_5",
    tokenizer_class="TokenizersBackend",
    special_first=True,
    whole_words=True,
    adds_bos=True,
)
NEMOTRON = ByteLevel(
    vocabularies.TEKKEN,
    "<unk> <s> </s> <|im_start|> <|im_end|>",
    _roles(bos="<s>", eos="<|im_end|>", unk="<unk>"),
    "nemotron_3_nano",
    plain=QWEN3.plain,
    special_first=True,
    whole_words=True,
)


def _wide(tokens):
    """Spells tokens as DeepSeek does, with full-width bars and SentencePiece's mark for a space."""
    return tokens.replace("|", "\uff5c").replace("_", "\u2581")


DEEPSEEK_BOS, DEEPSEEK_EOS = _wide("<|begin_of_sentence|>"), _wide("<|end_of_sentence|>")
DEEPSEEK = ByteLevel(
    vocabularies.DEEPSEEK,
    f"{DEEPSEEK_BOS} {DEEPSEEK_EOS}",
    _roles(bos=DEEPSEEK_BOS, eos=DEEPSEEK_EOS, pad=DEEPSEEK_EOS, unk=None) | {"legacy": True},
    "deepseekv3",
    plain=_wide("<|User|> <|Assistant|> <|tool_calls_begin|> <|tool_calls_end|> <|tool_sep|>"),
    tokenizer_class="LlamaTokenizerFast",
    special_first=True,
    adds_bos=True,
)
LFM2 = ByteLevel(
    vocabularies.LLAMA3,
    "<|pad|> <|startoftext|> <|endoftext|> <|im_start|> <|im_end|> <|tool_list_start|> "
    "<|tool_list_end|> <|tool_call_start|> <|tool_call_end|>",
    _roles(bos="<|startoftext|>", eos="<|im_end|>", pad="<|pad|>"),
    "lfm2",
    special_first=True,
    adds_bos=True,
)
LLAMA3 = ByteLevel(
    vocabularies.LLAMA3,
    "<|begin_of_text|> <|end_of_text|> <|finetune_right_pad_id|> <|start_header_id|> "
    "<|end_header_id|> <|eom_id|> <|eot_id|> <|python_tag|>",
    _roles(bos="<|begin_of_text|>", eos="<|eot_id|>"),
    "llama3_2",
    whole_words=True,
    adds_bos=True,
)
SMOLLM3 = replace(
    LLAMA3,
    special=f"{LLAMA3.special} <|im_start|> <|im_end|>",
    roles=_roles(bos=None, eos="<|im_end|>", pad="<|im_end|>"),
    template="smollm3",
    plain=QWEN3.plain,
    adds_bos=False,
)
OLMO3 = ByteLevel(
    vocabularies.LLAMA3,
    "<|endoftext|> <|im_start|> <|im_end|> <|pad|>",
    _roles(bos="<|endoftext|>", eos="<|endoftext|>", pad="<|pad|>", unk="<|endoftext|>"),
    "olmo3_instruct",
    tokenizer_class="GPT2Tokenizer",
)
GLM4 = ByteLevel(
    vocabularies.LLAMA3,
    "<|endoftext|> [MASK] [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
    _roles(eos="<|endoftext|>", pad="<|endoftext|>"),
    "glm4moe",
    plain=QWEN3.plain,
    whole_words=True,
)
