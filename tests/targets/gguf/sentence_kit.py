"""Tiny embedders and rerankers of the families that llama.cpp runs, saved as their trainers do."""

import io
import json
import shutil
import string

import task_models
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from tests.targets.gguf import kit

LENGTH = 160
_GEMMA = {"query_pre_attn_scalar": 16, "num_hidden_layers": 6}  # The sixth has full attention.
JUDGE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>Relevant?"
)


def unigram():
    """XLM-R's tokenizer, as transformers 5 saves it: with no sentencepiece.bpe.model."""
    from sentencepiece import SentencePieceTrainer, sentencepiece_model_pb2

    written, corpus = io.BytesIO(), [*kit.CORPUS, string.printable]
    SentencePieceTrainer.train(
        sentence_iterator=iter(corpus), model_writer=written, vocab_size=200,
        character_coverage=1, num_threads=1, minloglevel=2,
    )  # fmt: skip
    trained = sentencepiece_model_pb2.ModelProto.FromString(written.getvalue())
    specials = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    pieces = [(each.piece, each.score) for each in trained.pieces[3:]]
    return transformers.XLMRobertaTokenizer(
        vocab=[*specials, *pieces, ("<mask>", 0.0)],
        _spm_precompiled_charsmap=trained.normalizer_spec.precompiled_charsmap,
    )


def roberta_bpe():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=448,
        special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(kit.CORPUS, trainer)
    model = json.loads(backend.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    return transformers.RobertaTokenizer(vocab=model["vocab"], merges=merges)


def qwen_bpe(template=None):
    """Like Qwen3-Embedding's, it ends a text with a token that is not its EOS."""
    tokenizer = kit.bpe("Qwen2Tokenizer", template)
    tokenizer.pad_token = "<|endoftext|>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="$A <|endoftext|>", special_tokens=[("<|endoftext|>", tokenizer.pad_token_id)]
    )
    return tokenizer


def _tokenizer(family, folder):
    if family in ("gemma3_text", "llama"):
        kind = "LlamaTokenizer" if family == "llama" else "GemmaTokenizer"
        tokenizer = kit.sentencepiece(folder, kind, None, add_dummy_prefix=family == "llama")
        tokenizer.add_eos_token, tokenizer.pad_token = True, tokenizer.eos_token
        return tokenizer
    makers = {"xlm-roberta": unigram, "roberta": roberta_bpe, "modernbert": roberta_bpe}
    makers |= {"qwen2": qwen_bpe, "qwen3": qwen_bpe}
    return makers.get(family, task_models.word_pieces)()


def save_body(folder, family, auto=transformers.AutoModel, tokenizer=None, **settings):
    tokenizer = tokenizer or _tokenizer(family, folder)
    tokenizer.model_max_length = LENGTH
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "hidden_dim" if family == "distilbert" else "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,
    }
    sizes |= {
        "modernbert": {"local_attention": 16, "cls_token_id": 0, "sep_token_id": 2},
        "gemma3_text": {"sliding_window": 16, "use_bidirectional_attention": True} | _GEMMA,
    }.get(family, {})
    if family in ("gemma3_text", "llama", "qwen2", "qwen3"):
        sizes |= {"num_key_value_heads": 2, "head_dim": 16}
    roles = {f"{r}_token_id": getattr(tokenizer, f"{r}_token_id") for r in ("bos", "eos", "pad")}
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(family, **sizes | roles | settings))
    with torch.no_grad():  # Norms start as ones and biases as zeros, which would hide their loss.
        for vector in (each for each in model.parameters() if each.ndim == 1):
            vector.add_(0.1 * torch.randn_like(vector))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_embedder(folder, family, pooling="mean", after=None, body=None, reader=None, **options):
    """`after` gets sentence-transformers' modules, and returns those that follow the pooling."""
    import sentence_transformers
    from sentence_transformers.sentence_transformer import modules

    source = save_body(folder.with_name(f"{folder.name}-body"), family, **body or {})
    pooled = modules.Pooling(64, pooling, include_prompt=options.pop("include_prompt", True))
    rest = after(modules) if after else [modules.Normalize()]
    parts = [modules.Transformer(str(source), **reader or {}), pooled, *rest]
    embedder = sentence_transformers.SentenceTransformer(modules=parts, **options)
    embedder.save(str(folder), create_model_card=False)
    if (source / "tokenizer.model").exists():
        shutil.copy(source / "tokenizer.model", folder)
    return folder


def gemma_layers(modules):
    """EmbeddingGemma's modules after the pooling."""
    plain = {"bias": False, "activation_function": torch.nn.Identity()}
    return [modules.Dense(64, 96, **plain), modules.Dense(96, 64, **plain), modules.Normalize()]


def save_reranker(folder, family, activation=torch.nn.Identity, **settings):
    import sentence_transformers

    auto, body = transformers.AutoModelForSequenceClassification, folder.with_name("body")
    save_body(body, family, auto, num_labels=1, **settings)
    reranker = sentence_transformers.CrossEncoder(str(body), activation_fn=activation())
    reranker.save(str(folder), create_model_card=False)
    return folder


def save_judge(folder, **settings):
    """A decoder that answers yes or no, after a default prompt, like Qwen3-Reranker."""
    import sentence_transformers
    from sentence_transformers.cross_encoder import modules

    auto, body = transformers.AutoModelForCausalLM, folder.with_name("body")
    save_body(body, "qwen3", auto, qwen_bpe(JUDGE), **settings)
    parts = [
        modules.Transformer(str(body), transformer_task="text-generation"),
        modules.LogitScore(true_token_id=40, false_token_id=50),
    ]
    prompts = {"prompts": {"query": "Judge."}, "default_prompt_name": "query"}
    sentence_transformers.CrossEncoder(modules=parts, **prompts).save(
        str(folder), create_model_card=False
    )
    return folder
