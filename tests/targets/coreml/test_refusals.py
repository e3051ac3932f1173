"""Bad input is refused while planning, before anything is written."""

import json
import random
import shutil

import pytest

from tests.targets.coreml.packages import (
    GRAPH,
    WEIGHTS,
    editing_graph,
    editing_json,
    operations,
    sample,
    save_encoder,
)
from weightship.errors import InputError
from weightship.recipe.loading import load_recipe
from weightship.targets.coreml.conversion.convert import plan_conversion
from weightship.targets.coreml.ctc import vocabulary_mismatch
from weightship.targets.coreml.package import read_package

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
ENCODER_WEIGHTS = f"Encoder.mlpackage/{WEIGHTS}"


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        (ENCODER_WEIGHTS, lambda old: old[:-1], "out of bounds"),
        (ENCODER_WEIGHTS, lambda old: old[:100], "out of bounds"),
        (ENCODER_WEIGHTS, lambda old: old[:72] + b"\xff" * 8 + old[80:], "out of bounds"),
        (ENCODER_WEIGHTS, lambda old: old[:72] + bytes(8) + old[80:], "has 0 bytes, not"),
        (ENCODER_WEIGHTS, lambda old: bytes(len(old)), "none starts there"),
        (ENCODER_WEIGHTS, lambda old: LFS_POINTER, "weight.bin is a Git LFS pointer"),
        (f"Preprocessor.mlpackage/{WEIGHTS}", lambda old: old[:130], "Preprocessor.*out of bounds"),
        (f"Encoder.mlpackage/{GRAPH}", lambda old: old[:200], "damaged, or no Core ML model"),
        ("Encoder.mlpackage/Manifest.json", lambda old: b"{}", "names no root model"),
        *(
            ("Encoder.mlpackage/Manifest.json", lambda old, new=new: new, "names no root model")
            for new in (
                b'{"itemInfoEntries": "", "rootModelIdentifier": 0}',
                b'{"itemInfoEntries": [{"path": "com.apple.CoreML/model.mlmodel"}],'
                b' "rootModelIdentifier": 0}',
            )
        ),
        ("vocab.json", lambda old: b'["a"]', "11 classes need 10 or 11 tokens, and it has 1"),
        ("vocab.json", lambda old: old.replace(b'"3"', b'"30"'), "differ at id 3"),
        ("vocab.json", lambda old: b'{"a": 0, "b": 0}', "one id to several tokens"),
        ("vocab.json", lambda old: b"[1, null]", "not a vocabulary"),
        ("config.json", lambda old: old[:-1], "not valid JSON"),
        ("config.json", lambda old: b"[]", "must hold a JSON object"),
        ("config.json", lambda old: b"{}", "`models` must map"),
        ("config.json", lambda old: b'{"models": {}}', "must describe Encoder.mlmodelc"),
        ("config.json", lambda old: old.replace(b": 10", b": 11"), "blank's id, 11"),
        ("config.json", lambda old: old.replace(b": 10", b': "10"'), "`blank_id` must be"),
    ],
)
def test_a_damaged_file(bundle, plan, name, spoil, message):
    (bundle / name).write_bytes(spoil((bundle / name).read_bytes()))
    with pytest.raises(InputError, match=message):
        plan(bundle)


@pytest.mark.parametrize(
    "name",
    ["config.json", "vocab.json", "Encoder.mlpackage", "Preprocessor.mlpackage", ENCODER_WEIGHTS],
)
def test_a_missing_part(bundle, plan, name, tmp_path):
    (bundle / name).rename(tmp_path / "gone")
    with pytest.raises(InputError, match=f"(has no|lacks).*{name.rpartition('/')[2]}"):
        plan(bundle)


def test_outputs_as_a_list_in_the_config(bundle, plan):
    with editing_json(bundle / "config.json") as config:
        config["models"]["Encoder.mlmodelc"]["outputs"] = ["ctc_probs", "encoder_proj"]
    with pytest.raises(InputError, match=r"`outputs` of Encoder\.mlmodelc must map"):
        plan(bundle)


def test_an_unknown_output_lists_the_ones_there(bundle, plan):
    with pytest.raises(InputError, match=r"(?s)no output named proj.*ctc_probs\n  encoder_length"):
        plan(bundle, drop_outputs="proj")


def test_dropping_the_head_or_every_output(bundle, plan):
    with pytest.raises(InputError, match="no CTC head"):
        plan(bundle, drop_outputs="ctc_probs")
    with pytest.raises(InputError, match="with no output"):
        plan(bundle, drop_outputs=["ctc_probs", "encoder_length", "encoder_proj"])


def test_a_head_is_known_by_its_structure_and_not_by_its_width_alone(bundle, plan, tmp_path):
    vocabulary = bundle / "vocab.json"
    assert plan(save_encoder(tmp_path / "a.mlpackage", head="bare"), vocabulary=vocabulary)
    with pytest.raises(InputError, match=r"(?s)no CTC head.*hidden"):
        plan(save_encoder(tmp_path / "b.mlpackage", head=None), vocabulary=vocabulary)


def test_the_blank_may_be_any_class_with_or_without_a_token():
    assert vocabulary_mismatch({0, 1, 2}, 3, blank_id=0) is None
    assert vocabulary_mismatch({1, 2}, 3, blank_id=0) is None
    assert vocabulary_mismatch({0, 1}, 3, blank_id=None) is None
    assert "differ at id 2" in vocabulary_mismatch({0, 1}, 3, blank_id=0)


def test_an_already_derived_source(bundle, plan, derive):
    derived = derive(bundle).folder
    for source in (derived, derived / "Encoder.mlpackage"):
        with pytest.raises(InputError, match="already derived"):
            plan(source)


@pytest.mark.parametrize("field", ["predictedFeatureName", "predictedProbabilitiesName"])
@pytest.mark.parametrize(("output", "message"), [("encoder_proj", "dangling"), ("x", "not an out")])
def test_a_dangling_classifier_field(bundle, encoder, plan, field, output, message):
    with editing_graph(encoder) as spec:
        setattr(spec.description.functions[1], field, output)
    with pytest.raises(InputError, match=f"{field}.*{message}"):
        plan(bundle)


def test_a_dangling_default_function(bundle, encoder, plan):
    with editing_graph(encoder) as spec:
        spec.description.defaultFunctionName = "main"
    with pytest.raises(InputError, match="default function 'main' is not one of"):
        plan(bundle)


def test_an_op_that_reads_what_nothing_defines(encoder):
    with editing_graph(encoder) as spec:
        operations(spec, "silu", "long")[0].inputs["x"].arguments[0].name = "ghost"
    with pytest.raises(InputError, match="long uses 'ghost'"):
        read_package(encoder)


def test_a_compiled_model(bundle, encoder, plan):
    shutil.rmtree(encoder)
    compiled = bundle / "Encoder.mlmodelc"
    compiled.mkdir()
    (compiled / "coremldata.bin").touch()
    for source in (bundle, compiled):
        with pytest.raises(InputError, match="is a compiled model"):
            plan(source)


def test_an_old_neural_network_model(bundle, encoder, plan):
    with editing_graph(encoder) as spec:
        spec.neuralNetwork.layers.add().name = "layer"
    for source in (bundle, encoder / GRAPH):
        with pytest.raises(InputError, match="old neural-network model"):
            plan(source)


def test_a_package_cannot_name_files_outside_itself(bundle, encoder):
    with editing_graph(encoder) as spec:
        for constant in operations(spec, "const", "long"):
            if constant.attributes["val"].HasField("blobFileValue"):
                constant.attributes["val"].blobFileValue.fileName = "@model_path/../../../LICENSE"
    with pytest.raises(InputError, match="lacks the weight file"):
        read_package(encoder)


def test_the_sample_with_an_lfs_pointer_is_refused_by_name(plan):
    with pytest.raises(InputError, match=r"lfs-pointer-encoder.*weight\.bin is a Git LFS pointer"):
        plan(sample("lfs-pointer-encoder.mlpackage"))


@pytest.mark.parametrize("name", [GRAPH, WEIGHTS, "Manifest.json"])
def test_random_damage_is_planned_or_refused_but_never_crashes(bundle, encoder, plan, name):
    original, generator, refused = (encoder / name).read_bytes(), random.Random(0), 0
    for _ in range(120):
        damaged = bytearray(original)
        for _ in range(generator.randint(1, 3)):
            damaged[generator.randrange(len(damaged))] = generator.randrange(128)
        (encoder / name).write_bytes(damaged)
        try:
            plan(bundle)
        except InputError:
            refused += 1
    assert 0 < refused < 120


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_name": "x"}, "either source or convert"),
        ({"source": "a", "convert": True}, "either source or convert"),
        ({"source": "a", "precision": "fp32"}, "precision can only be used with convert"),
        ({"convert": True, "drop_outputs": "x"}, "drop_outputs can only be used with source"),
        ({"convert": True, "windows": [1, 2], "minimum_target": "iOS17"}, "several windows need"),
        ({"convert": True, "windows": 0}, "coreml.windows"),
        ({"source": "a", "files": {"encoder": "../E.mlpackage"}}, "files.encoder: should be a"),
        ({"source": "a", "files": {"config": "release.json"}}, "files.config"),
        ({"source": "a", "files": {"config": "Vocab.json"}}, "same name"),
    ],
)
def test_settings_that_make_no_sense(settings, message):
    with pytest.raises(InputError, match=message):
        load_recipe({"checkpoint": "./model", "coreml": settings, "output": "out"})


def test_converting_needs_a_ctc_model_and_real_sound(tmp_path):
    (tmp_path / "clip.wav").write_text(json.dumps("not sound"))
    coreml = {"convert": True, "audio": tmp_path / "clip.wav"}
    recipe = load_recipe({"checkpoint": "./model", "coreml": coreml, "output": "out"})
    with pytest.raises(InputError, match="CTC head, and this is LlamaForCausalLM"):
        plan_conversion(recipe.coreml, "LlamaForCausalLM")
    with pytest.raises(InputError, match=r"clip\.wav cannot be read as sound"):
        plan_conversion(recipe.coreml, "HubertForCTC")
