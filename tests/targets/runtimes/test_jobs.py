"""FP8, int8 and MLX folders do the model's own job, through the files that are shipped in them."""

import concurrent.futures
import json
import multiprocessing
import shlex
import shutil

import pytest
import task_models
import tiny
import torch
import transformers

import weightship
from tests.targets.gguf import kit
from weightship.targets.mlx import suitability
from weightship.targets.mlx import target as mlx

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick", "one_mlx_worker")]

THINKS_IF = kit.CHATML + "{% if CONDITION %}<think>{% endif %}"
WINDOWED = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 400,
    "head_dim": 16,
}


@pytest.fixture(scope="module")
def pool():
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
        yield executor


@pytest.fixture
def one_mlx_worker(pool, monkeypatch):
    """A worker for each call would spend seconds on importing mlx-lm."""
    for module in (mlx, suitability):
        monkeypatch.setattr(module, "run_isolated", lambda *call, **_: pool.submit(*call).result())


def statuses(release, folder):
    return {each.name: each.status for each in release.checks if each.name.startswith(folder)}


def editing(name, **changes):
    return lambda folder: tiny.edit_json(folder / name, **changes)


def with_template(template):
    def plant(folder):
        tiny.edit_json(folder / "tokenizer_config.json", chat_template=template)
        (folder / "chat_template.jinja").unlink()

    return plant


@pytest.fixture(scope="module")
def chat_tune(tmp_path_factory):
    """Its template ends a turn with a token that is not the tokenizer's EOS."""
    tokenizer = kit.bpe()
    tokenizer.eos_token = "<|endoftext|>"
    return kit.save_model(tmp_path_factory.mktemp("chat") / "model", tokenizer=tokenizer)


@pytest.mark.parametrize("name", ["fp8", "mlx"])
@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (editing("generation_config.json", eos_token_id=3), r"does not stop at the ids \[2\]"),
        (with_template(None), "does not prompt .* one question"),
        (with_template("{{ tools or '' }}" + kit.CHATML), "does not prompt .* tool definitions"),
    ],
    ids=["no EOS", "no template", "other tools"],
)
def test_a_lost_stop_or_template(name, plant, message, chat_tune, stopped):
    stopped(name, chat_tune, message, before=plant)


def test_a_stop_that_only_the_tokenizer_has(decoder, stopped):
    plant = editing("generation_config.json", eos_token_id=None)
    stopped("fp8", decoder, "In fp8/: The model would never stop", before=plant)


def mlx_prompt(folder, variables):
    from mlx_lm.utils import load_tokenizer

    chat = [{"role": "user", "content": "Hi"}]
    return load_tokenizer(folder).apply_chat_template(chat, add_generation_prompt=True, **variables)


@pytest.mark.parametrize(
    ("condition", "tokens", "has_option"),
    [
        ("enable_thinking", ["<think>", "</think>"], True),
        ("enable_thinking is not false", ["<think>", "</think>"], False),
        ("enable_thinking is not false", [], True),
    ],
)
def test_the_printed_mlx_command_serves_the_trained_prompt(
    condition, tokens, has_option, pool, tmp_path, out
):
    tokenizer = kit.bpe(template=THINKS_IF.replace("CONDITION", condition))
    tokenizer.add_tokens(tokens)
    model = kit.save_model(tmp_path / "model", tokenizer=tokenizer)
    release = tiny.release(model, out, mlx={"bits": "none"})
    (note,) = (note for note in release.notes if "mlx_lm.server" in note)
    options = shlex.split(note.split("`")[1])[3:]
    assert bool(options) == has_option
    assert shlex.join(options) in (out / "mlx/README.md").read_text()
    variables = json.loads(options[1]) if options else {}
    chat = [{"role": "user", "content": "Hi"}]
    trained = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert pool.submit(mlx_prompt, out / "mlx", variables).result() == trained


def test_a_window_that_mlx_lm_lacks_is_refused_unless_the_context_fits_it(tmp_path, out, refused):
    model = kit.save_model(tmp_path / "model", "mistral", sliding_window=400)
    refused(model, "wrongly beyond 400 tokens", "mlx.context_length to 400", mlx=True)
    refused(model, "wrongly beyond 400 tokens", mlx={"context_length": 401})
    tiny.release(model, out, mlx=True, config={"max_position_embeddings": 400})


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return kit.save_model(tmp_path_factory.mktemp("windowed") / "model", "olmo3", **WINDOWED)


def test_a_window_that_both_runtimes_keep(windowed, out):
    release = tiny.release(windowed, out, mlx=True, compressed=True)
    for name in ("mlx", "fp8"):
        assert statuses(release, name)[f"{name} attention window"] == "passed"


@pytest.mark.parametrize("name", ["fp8", "mlx"])
@pytest.mark.parametrize(
    "change", [{"sliding_window": 500}, {"layer_types": WINDOWED["layer_types"][::-1]}], ids=str
)
def test_a_lost_window(name, change, windowed, stopped):
    stopped(name, windowed, "lost the attention window", before=editing("config.json", **change))


@pytest.fixture(scope="module")
def embedder(decoder):
    """As sentence-transformers saves a decoder: without its head."""
    import sentence_transformers
    from sentence_transformers.sentence_transformer import modules

    body = modules.Transformer(str(decoder))
    body.tokenizer.pad_token = "<|endoftext|>"
    parts = [body, modules.Pooling(64, "lasttoken"), modules.Dense(64, 16), modules.Normalize()]
    model = sentence_transformers.SentenceTransformer(modules=parts, prompts=task_models.PROMPTS)
    model.save(str(decoder.with_name("embedder")), create_model_card=False)
    return decoder.with_name("embedder")


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    import sentence_transformers

    folder = tmp_path_factory.mktemp("reranker")
    torch.manual_seed(0)
    model = transformers.LlamaForSequenceClassification(tiny.llama(num_labels=1).config)
    body = tiny.save_base(folder / "body", model.to(torch.bfloat16))
    (body / "chat_template.jinja").unlink()
    sentence_transformers.CrossEncoder(str(body)).save(str(folder / "m"), create_model_card=False)
    return folder / "m"


@pytest.mark.parametrize("kind", ["embedder", "embedder with a head", "reranker"])
def test_embedders_and_rerankers_are_proven_by_their_answers(
    kind, embedder, reranker, decoder, tmp_path, out, refused
):
    model = shutil.copytree(reranker if kind == "reranker" else embedder, tmp_path / "model")
    if kind == "embedder with a head":
        for name in ("config.json", "model.safetensors"):
            shutil.copy(decoder / name, model)
    refused(model, "mlx/ cannot serve", mlx=True)
    release = tiny.release(model, out, compressed={"schemes": ["fp8", "int8"]})
    details = {each.name: each.detail for each in release.checks}
    for name in ("fp8 in transformers", "fp8 quality", "int8 quality"):
        assert details[name].startswith(release.manifest.model.task)


@pytest.mark.parametrize(
    "plant",
    [
        editing("1_Pooling/config.json", pooling_mode="mean"),
        editing("config_sentence_transformers.json", prompts={"query": "", "document": ""}),
    ],
    ids=["other pooling", "no prompts"],
)
def test_an_embedder_that_is_read_otherwise(plant, embedder, stopped):
    stopped("fp8", embedder, "does not answer like its own weights", before=plant)


def test_a_reranker_without_its_activation(reranker, stopped):
    plant = editing("config_sentence_transformers.json", activation_fn="torch.nn.Identity")
    stopped("fp8", reranker, "does not answer like its own weights", before=plant)


def test_a_limit_on_an_embedders_quality(embedder, out):
    with pytest.raises(weightship.CheckFailed, match=r"has lost too much(?s:.*)compressed\.max_kl"):
        tiny.release(embedder, out, compressed={"max_kl": {"fp8": 1e-6}})


def test_encoders_and_classifiers_are_refused(reranker, tmp_path, refused):
    refused(task_models.save_embedder(tmp_path / "bert"), "for text decoders", compressed=True)
    refused(reranker, "fp8/ cannot serve", compressed=True, task="text-classification")


@pytest.fixture(scope="module")
def vision_chat(tmp_path_factory):
    return task_models.save_vision_chat(tmp_path_factory.mktemp("vision") / "base")


def test_a_picture_goes_through_the_folders_own_processor(vision_chat, out):
    assert (
        statuses(tiny.release(vision_chat, out, compressed=True), "fp8")["fp8 examples"] == "passed"
    )


def test_other_normalisation_of_pictures(vision_chat, stopped):
    def plant(folder):
        images = tiny.read_json(folder / "processor_config.json")["image_processor"]
        tiny.edit_json(
            folder / "processor_config.json", image_processor=images | {"image_mean": [0.5] * 3}
        )

    stopped("fp8", vision_chat, "does not answer like its own weights: .* picture", before=plant)


@pytest.mark.parametrize("part", ["vision_tower", "language_model"])
def test_mlx_refuses_a_trained_tower(part, vision_chat, tmp_path, out, refused):
    base = shutil.copytree(vision_chat, tmp_path / "base")
    # As Pixtral has it: a template that mlx-lm would not find.
    template = (base / "chat_template.jinja").read_text()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (base / "chat_template.jinja").unlink()
    tiny.save_adapter(tmp_path / "adapter", base, target_modules=rf".*{part}.*\.q_proj")
    if part == "vision_tower":
        refused(tmp_path / "adapter", "mlx would lose part of the training", part, mlx=True)
    else:
        release = tiny.release(tmp_path / "adapter", out, mlx={"bits": "none"})
        assert set(statuses(release, "mlx").values()) == {"passed"}
        assert (out / "mlx/chat_template.jinja").read_text() == template
