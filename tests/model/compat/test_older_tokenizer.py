"""Whoever reads a release's tokenizer gets what training's live one gave."""

import json
from fnmatch import fnmatch

import huggingface_hub
import pytest
import sentencepiece
import tiny
import tokenizers
import transformers
from pieces import sentencepiece_model

from tests.model.compat import reading

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FROM_THE_HUB = {
    "smol": (SMOL, "merges.txt"),
    "whisper": ("openai/whisper-tiny", "normalizer.json"),
    "t5": ("google-t5/t5-small", "spiece.model"),
    "bert": ("google-bert/bert-base-uncased", "vocab.txt"),
}
UNMERGED = {"lora": {"merge": False}}
LAUGH = {"vocab": {"add_tokens": ["<laugh>"]}}
NEW_EOS = {"vocab": {"add_special_tokens": ["<laugh>"], "eos_token": "<laugh>"}}


def sentencepiece_base(folder, **settings):
    """As transformers 4 saved Llama 2."""
    tiny.llama(vocab_size=336).save_pretrained(folder)
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "pad_token": "<unk>"}
    config |= {"bos_token": "<s>", "eos_token": "</s>", "chat_template": tiny.CHAT}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | settings))
    backend = transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer
    backend.save(str(folder / "tokenizer.json"))
    return folder


def hub_base(folder, name):
    """A real tokenizer, and a model that does no more than have a row for each token."""
    patterns = ["*token*.json", "vocab.*", "merges.txt", "*.model", "normalizer.json"]
    for file in (sibling.rfilename for sibling in huggingface_hub.model_info(name).siblings):
        if "/" not in file and any(fnmatch(file, pattern) for pattern in patterns):
            huggingface_hub.hf_hub_download(name, file, local_dir=folder)
    if "bert" in name:  # Only config.json tells its tokenizer's class.
        config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
        config.vocab_size += 8
        transformers.BertForMaskedLM(config).save_pretrained(folder)
    else:
        tiny.llama(vocab_size=52000, hidden_size=8).save_pretrained(folder)
    return folder


def train(base, edit=None, **options):
    """Saves an adapter and the tokenizer as a Trainer does, and returns the live tokenizer."""
    folder = base.with_name("adapter")
    tiny.save_adapter(folder, base, target_modules=["q_proj", "query"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, **options)
    if edit:
        edit(tokenizer)
    tokenizer(reading.TEXTS, truncation=True, padding="max_length", max_length=6)
    tokenizer.save_pretrained(folder)
    return tokenizer


def laugh(tokenizer):
    tokenizer.add_tokens([tokenizers.AddedToken("<laugh>", normalized=False)])


def special_tokens(tokenizer):
    tokenizer.add_special_tokens({"extra_special_tokens": ["<laugh>"]})


def left_padding(tokenizer):
    tokenizer.padding_side = "left"


def other_template(tokenizer):
    tokenizer.chat_template = "{{ messages[0].content }}!"


def plain_base(folder):
    return tiny.save_base(folder, tiny.llama(vocab_size=272))


# The base, how training loaded and changed its tokenizer, and the recipe.
CASES = {
    "plain": (plain_base, {}, {}),
    "plain, special tokens": (plain_base, {"edit": special_tokens}, UNMERGED),
    "plain, padded left": (plain_base, {"edit": left_padding}, {}),
    "plain, own role": (plain_base, {"extra_special_tokens": {"image_token": "<laugh>"}}, {}),
    "llama": (sentencepiece_base, {}, {}),
    "llama, other template": (sentencepiece_base, {"edit": other_template}, UNMERGED),
    "llama, trained token": (sentencepiece_base, {"edit": laugh}, {}),
    "llama, added token": (sentencepiece_base, {}, LAUGH),
    "llama, no BOS but EOS": (
        sentencepiece_base,
        {"add_bos_token": False, "add_eos_token": True},
        LAUGH | UNMERGED,
    ),
    "llama, appends EOS, new EOS": (sentencepiece_base, {"add_eos_token": True}, NEW_EOS),
    "llama, no prefix": (sentencepiece_base, {"add_prefix_space": False}, {}),
    "llama, prefix": (sentencepiece_base, {"add_prefix_space": True, "edit": laugh}, {}),
}
for case, (name, _) in FROM_THE_HUB.items():
    CASES[case] = (lambda folder, name=name: hub_base(folder, name), {}, UNMERGED)
    CASES[f"{case}, trained token"] = (CASES[case][0], {"edit": laugh}, {})


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    root, live = tmp_path_factory.mktemp("tokenizers"), {}
    for case, (build, training, recipe) in CASES.items():
        tokenizer = train(build(root / case / "base"), **training)
        if recipe is NEW_EOS:
            tokenizer.add_special_tokens({"eos_token": "<laugh>"})
        elif "vocab" in recipe:
            laugh(tokenizer)
        live[case] = reading.habits_of(tokenizer)
        tiny.release(root / case / "adapter", root / case / "out", **recipe)
    folders = [root / case / "out" for case in CASES]
    older = reading.in_transformers_4(reading.read_habits, folders, root)
    return {f.parent.name: (f, live[f.parent.name], older[f]) for f in folders}


@pytest.mark.slow
@pytest.mark.xdist_group("older tokenizers")
class TestWithTransformers4:
    @pytest.mark.parametrize("case", CASES)
    def test_every_reader_gives_the_live_ids(self, case, answers):
        folder, live, older = answers[case]
        assert older == live
        assert reading.read_habits(folder) == live
        raw = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        assert raw.encode(reading.TEXTS[0]).ids == live["encoded"][0]["input_ids"]

    @pytest.mark.parametrize("case", FROM_THE_HUB)
    def test_files_that_training_lost_come_from_the_base(self, case, answers):
        lost = FROM_THE_HUB[case][1]
        for name, files in ((case, [lost, "tokenizer.json"]), (f"{case}, trained token", [lost])):
            out = answers[name][0]
            for file in files:
                assert (out / file).read_bytes() == (out.with_name("base") / file).read_bytes()


def released(tmp_path, **recipe):
    return tiny.release(tmp_path / "adapter", tmp_path / "out", **recipe).path


def test_unchanged_tokenizer_keeps_the_bases_bytes(tmp_path):
    base = sentencepiece_base(tmp_path / "base")
    train(base)
    out = released(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json", "tokenizer.model"):
        assert (out / name).read_bytes() == (base / name).read_bytes()


@pytest.mark.parametrize("recipe", [{}, UNMERGED], ids=["merged", "unmerged"])
def test_sentencepiece_readers_get_the_tokens_and_the_template(recipe, tmp_path):
    train(sentencepiece_base(tmp_path / "base"), laugh)
    out = released(tmp_path, vocab={"add_tokens": ["<sigh>"]}, **recipe)
    assert len(sentencepiece.SentencePieceProcessor(str(out / "tokenizer.model"))) == 320
    assert tiny.read_json(out / "added_tokens.json") == {"<laugh>": 320, "<sigh>": 321}
    assert tiny.read_json(out / "tokenizer_config.json")["chat_template"] == tiny.CHAT
    content = tiny.read_json(out / "tokenizer.json")
    assert (content["truncation"], content["padding"]) == (None, None)


@pytest.mark.parametrize("part", ["vocab", "merges"])
def test_bases_files_are_left_where_training_changed_the_pieces(part, tmp_path):
    train(sentencepiece_base(tmp_path / "base"))
    content = tiny.read_json(tmp_path / "adapter/tokenizer.json")
    if part == "vocab":
        content["model"]["vocab"]["é"] = 320
    else:
        content["model"]["merges"].pop()
    tiny.edit_json(tmp_path / "adapter/tokenizer.json", **content)
    out = released(tmp_path)
    assert not (out / "tokenizer.model").exists()
    assert tiny.read_json(out / "tokenizer.json")["model"] == content["model"]


@pytest.mark.parametrize("holder", ["base", "adapter"])
def test_paths_and_credentials_are_dropped(holder, tmp_path):
    train(sentencepiece_base(tmp_path / "base"))
    paths = ("name_or_path", "tokenizer_file", "special_tokens_map_file", "cache_dir")
    private = dict.fromkeys(paths, "/home/ada/x") | {"token": "hf_ada", "use_auth_token": "hf_ada"}
    if holder == "base":
        for file in (tmp_path / "adapter").glob("tokenizer*"):
            file.unlink()
    tiny.edit_json(tmp_path / holder / "tokenizer_config.json", **private, model_max_length=99)
    text = (released(tmp_path) / "tokenizer_config.json").read_text()
    assert "ada" not in text
    assert json.loads(text)["model_max_length"] == 99
