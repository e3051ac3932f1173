"""A tiny real model for each task, saved by the library that trains it."""

import string

import tiny
import torch
import transformers
from safetensors.torch import save_file

TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
PROMPTS = {"query": "query: ", "document": "passage: "}


def word_pieces():
    """A BERT tokenizer that spells words out, and takes 64 tokens."""
    letters = string.ascii_lowercase + string.digits
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *string.punctuation]
    pieces += [f"##{letter}" for letter in letters]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    return transformers.BertTokenizer(vocab=vocab, model_max_length=64)


def save_bert(folder, kind=transformers.BertModel, seed=0, **settings):
    torch.manual_seed(seed)
    tokenizer = word_pieces()
    config = transformers.BertConfig(
        vocab_size=len(tokenizer), hidden_size=32, intermediate_size=64, num_hidden_layers=2,
        num_attention_heads=4, max_position_embeddings=64, initializer_range=0.2, **settings,
    )  # fmt: skip
    kind(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_embedder(folder, pooling="mean", dense=True, normalise=True, prompts=PROMPTS, seed=0):
    import sentence_transformers
    from sentence_transformers.sentence_transformer import modules

    body = save_bert(folder.with_name(f"{folder.name}-body"), seed=seed)
    parts = [modules.Transformer(str(body)), modules.Pooling(32, pooling)]
    parts += [modules.Dense(32, 16)] * dense + [modules.Normalize()] * normalise
    embedder = sentence_transformers.SentenceTransformer(modules=parts, prompts=prompts)
    embedder.save(str(folder), create_model_card=False)
    return folder


def save_reranker(folder, seed=0, **options):
    import sentence_transformers

    kind = transformers.BertForSequenceClassification
    body = save_bert(folder.with_name(f"{folder.name}-body"), kind, seed, num_labels=1)
    sentence_transformers.CrossEncoder(str(body), **options).save(
        str(folder), create_model_card=False
    )
    return folder


def save_text_classifier(folder, seed=0):
    names = dict(enumerate(["bad", "good", "neither"]))
    return save_bert(folder, transformers.BertForSequenceClassification, seed, id2label=names)


def save_token_classifier(folder, seed=0):
    kind = transformers.BertForTokenClassification
    return save_bert(folder, kind, seed, id2label=dict(enumerate(TAGS)))


def save_image_classifier(folder, seed=0):
    torch.manual_seed(seed)
    config = transformers.ViTConfig(
        hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4,
        image_size=32, patch_size=8, initializer_range=0.2,
        id2label=dict(enumerate(["cat", "dog", "fox"])),
    )  # fmt: skip
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
    return folder


def save_speech_recogniser(folder, seed=0):
    torch.manual_seed(seed)
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase]
    config = transformers.Wav2Vec2Config(
        vocab_size=len(letters), hidden_size=32, intermediate_size=48, num_hidden_layers=2,
        num_attention_heads=4, conv_dim=(16,) * 7, num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=2, initializer_range=0.2, feat_extract_norm="layer",
    )  # fmt: skip
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)
    (folder / "vocab.json").write_text("{}")
    tiny.edit_json(folder / "vocab.json", **{letter: i for i, letter in enumerate(letters)})
    tokenizer = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json")
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    transformers.Wav2Vec2Processor(extractor, tokenizer).save_pretrained(folder)
    return folder


def save_vision_chat(folder, seed=0, heads=4):
    torch.manual_seed(seed)
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    tower = transformers.CLIPVisionConfig(
        hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=heads,
        image_size=32, patch_size=16, initializer_range=0.2,
    )  # fmt: skip
    text = tiny.llama(vocab_size=len(tokenizer), head_dim=32 // heads).config
    config = transformers.LlavaConfig(
        vision_config=tower, text_config=text, image_token_index=len(tokenizer) - 1
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    template = (
        "{% for m in messages %}<s>{{ m.role }}: "
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
        "{{ eos_token }}{% endfor %}"
    )
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    transformers.LlavaProcessor(
        images, tokenizer, patch_size=16, vision_feature_select_strategy="default",
        num_additional_image_tokens=1, chat_template=template,
    ).save_pretrained(folder)  # fmt: skip
    return folder


def save_reward_model(folder):
    """Saves a value head with a bias, as LLaMA-Factory does. Returns how it scores token ids."""
    model, head = tiny.llama(), torch.nn.Linear(32, 1).requires_grad_(False)
    head.bias.fill_(3.0)
    tiny.save_base(folder, model)
    tensors = {f"v_head.summary.{name}": each for name, each in head.state_dict().items()}
    save_file(tensors, folder / "value_head.safetensors")
    return lambda ids: head(model.model(torch.tensor([ids])).last_hidden_state[0, -1]).item()


SAVE = {
    "text-generation": lambda folder, seed=0: tiny.save_base(folder, tiny.llama(seed=seed)),
    "image-text-to-text": save_vision_chat,
    "feature-extraction": save_embedder,
    "text-ranking": save_reranker,
    "text-classification": save_text_classifier,
    "token-classification": save_token_classifier,
    "image-classification": save_image_classifier,
    "automatic-speech-recognition": save_speech_recogniser,
}
