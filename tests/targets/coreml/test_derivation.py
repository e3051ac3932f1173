import hashlib
import json
import shutil

import numpy as np
import pytest

import weightship
from tests.targets.coreml.packages import (
    GRAPH,
    WEIGHTS,
    contents,
    ct,
    editing_graph,
    editing_json,
    mb,
    operations,
    sample,
    save_encoder,
    save_program,
    types,
    weight,
)
from weightship.errors import CheckFailed
from weightship.release.manifest import FileRecord
from weightship.targets.coreml import graph
from weightship.targets.coreml.derivation import check_structure, check_values, check_weights
from weightship.targets.coreml.derivation_plan import drop_outputs
from weightship.targets.coreml.evaluator import probe_inputs
from weightship.targets.coreml.package import read_package


def statuses(staged):
    return {check.name: check.status for check in staged.manifest.checks}


def as_mil(package):
    from coremltools.converters.mil.frontend.milproto.load import load

    model = ct.models.MLModel(str(package), skip_model_load=True)
    return load(model.get_spec(), model.get_spec().specificationVersion, model.weights_dir)


def test_a_bundle_loses_its_tdt_parts_and_nothing_else(bundle, derive):
    before = contents(bundle)
    staged = derive(bundle)
    after = contents(staged.folder)

    assert contents(bundle) == before
    assert {name: record.sha256 for name, record in staged.manifest.files.items()} == {
        name: hashlib.sha256(content).hexdigest() for name, content in after.items()
    }
    changed = {name for name in after if after[name] != before.get(name)}
    assert changed == {f"Encoder.mlpackage/{GRAPH}", "config.json", "derivation.json"}
    assert {name.split("/")[0] for name in before.keys() - after} == {"DecoderJoint.mlpackage"}
    assert json.loads(after["config.json"]) == {
        "model": "hybrid",
        "version": "1",
        "blank_id": 10,
        "models": {
            "Encoder.mlmodelc": {"outputs": {"ctc_probs": [1, 30, 11], "encoder_length": [1]}},
            "Preprocessor.mlmodelc": {},
        },
    }
    assert json.loads(after["derivation.json"]) == {
        "removed_output": "encoder_proj",
        "functions": ["long", "short"],
        "encoder_weight_sha256": hashlib.sha256(before[f"Encoder.mlpackage/{WEIGHTS}"]).hexdigest(),
        "weight_bytes_unchanged": True,
    }
    for name in ("vocabulary", "weights", "structure", "values"):
        assert statuses(staged)[f"coreml-{name}"] == "passed"
    assert "Left out of the bundle: DecoderJoint.mlpackage." in staged.manifest.changes


def test_the_sweep_leaves_what_coremltools_own_pass_leaves(encoder, derive):
    from coremltools.converters.mil.mil.passes.pass_registry import PASS_REGISTRY

    expected = as_mil(encoder)
    count = len(expected.functions["long"].operations)
    for function in expected.functions.values():
        function.set_outputs([v for v in function.outputs if v.name != "encoder_proj"])
    PASS_REGISTRY["common::dead_code_elimination"](expected)

    derived = as_mil(derive(encoder).folder / "Encoder.mlpackage")
    for name, function in expected.functions.items():
        kept = [op.op_type for op in derived.functions[name].operations]
        assert kept == [op.op_type for op in function.operations]
        assert len(kept) < count


def test_every_specialization_is_pruned(encoder):
    with editing_graph(encoder) as spec:
        blocks = spec.mlProgram.functions["short"].block_specializations
        blocks["CoreML9"].CopyFrom(blocks["CoreML8"])
    pruned = drop_outputs(read_package(encoder), ["encoder_proj"]).spec
    assert [list(block.outputs) for *_, block in graph.blocks(pruned)] == [
        ["ctc_probs", "encoder_length"]
    ] * 3


def test_bytes_and_id_depend_on_content_and_settings_but_not_on_the_folder(
    bundle, derive, tmp_path
):
    first = derive(bundle)
    moved = shutil.copytree(bundle, tmp_path / "elsewhere")
    (moved / "Encoder.mlpackage" / ".DS_Store").write_text("Finder was here")
    second = derive(moved)
    assert (contents(second.folder), second.id) == (contents(first.folder), first.id)
    (moved / "LICENSE").write_text("MIT")
    assert len({first.id, derive(moved).id, derive(bundle, version="2").id}) == 3


def test_file_names_and_files_as_people_save_them(bundle, derive):
    (bundle / "Encoder.mlpackage").rename(bundle / "Audio Encoder.mlpackage")
    shutil.rmtree(bundle / "Preprocessor.mlpackage")
    with editing_json(bundle / "config.json") as config:
        config["models"] = {"Audio Encoder.mlmodelc": config["models"]["Encoder.mlmodelc"]}
    (bundle / "metadata.json").write_text((bundle / "config.json").read_text(), "utf-8-sig")
    (bundle / "tokens.json").write_text(json.dumps(list("abcdefghié")), "utf-16")
    files = {
        "encoder": "Audio Encoder.mlpackage",
        "config": "metadata.json",
        "vocabulary": "tokens.json",
    }
    folder = derive(bundle, files=files, model_name="ctc").folder
    assert {path.name for path in folder.iterdir()} == {
        *files.values(),
        "LICENSE",
        "derivation.json",
    }
    assert json.loads((folder / "metadata.json").read_text("utf-8"))["model"] == "ctc"
    assert json.loads((folder / "tokens.json").read_text("utf-8"))[-1] == "é"


def test_a_single_package_gets_the_ctc_checks_only_with_a_vocabulary(bundle, encoder, derive):
    single = encoder.rename(bundle / "Speech.mlpackage")
    staged = derive(single, drop_outputs=["ctc_probs", "encoder_length"])
    assert {path.name for path in staged.folder.iterdir()} == {single.name, "derivation.json"}
    assert "coreml-vocabulary" not in statuses(staged)
    staged = derive(single, vocabulary=bundle / "vocab.json")
    assert statuses(staged)["coreml-vocabulary"] == "passed"
    assert (staged.folder / "vocab.json").is_file()


def test_a_state_that_only_the_dropped_output_read_is_kept_and_mentioned(tmp_path, derive):
    def stateful(x, memory):
        total = mb.add(x=mb.read_state(input=memory), y=x)
        updated = mb.coreml_update_state(state=memory, value=total)
        return mb.tanh(x=x, name="kept"), mb.relu(x=updated, name="encoder_proj")

    specs = [mb.TensorSpec((1, 4), types.fp16), mb.StateTensorSpec((1, 4), types.fp16)]
    staged = derive(save_program(tmp_path / "s.mlpackage", stateful, specs, precision="FLOAT16"))
    assert operations(read_package(staged.folder / "s.mlpackage").spec, "write_state")
    assert any("`memory`" in change for change in staged.manifest.changes)
    assert statuses(staged)["coreml-values"] == "passed"


def test_what_a_branch_reads_is_kept_and_an_unknown_op_is_named(tmp_path, derive):
    def branching(x):
        shared = mb.linear(x=x, weight=weight(4, 4))
        flag = mb.greater(x=mb.reduce_sum(x=x), y=0.0)
        chosen = mb.cond(
            pred=flag, _true_fn=lambda: mb.tanh(x=shared), _false_fn=lambda: mb.abs(x=x)
        )
        return mb.relu(x=chosen, name="chosen"), mb.relu(x=shared, name="plain")

    source = save_program(tmp_path / "b.mlpackage", branching, [mb.TensorSpec((1, 4))])
    staged = derive(source, drop_outputs="plain")
    assert as_mil(staged.folder / source.name).functions["main"].find_ops(op_type="linear")
    (values,) = (check for check in staged.manifest.checks if check.name == "coreml-values")
    assert values.status == "not run"
    assert "the op cond" in values.detail
    if statuses(staged)["coreml-apple-runtime"] == "not run":  # Nothing at all has run it.
        settings = {"source": source, "drop_outputs": "plain"}
        assert weightship.run({"coreml": settings, "output": tmp_path / "held"}).state == "held"
    assert statuses(derive(source, drop_outputs="chosen"))["coreml-values"] == "passed"


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_a_mask_that_gives_nan_on_padded_input_fails(tmp_path, derive):
    source = save_encoder(tmp_path / "e.mlpackage", masked_score=np.finfo(np.float32).min)
    with pytest.raises(CheckFailed, match="NaN or infinity in ctc_probs of main, at padded length"):
        derive(source)


def test_probes_cover_full_padded_and_shortest_length(encoder):
    probes = probe_inputs(read_package(encoder).spec, "long")
    assert [probe["mel_length"].item() for probe in probes.values()] == [30, 18, 1]
    assert [np.count_nonzero(probe["mel"][0, 0]) for probe in probes.values()] == [30, 18, 1]


def test_each_check_fails_on_a_changed_weight(encoder, tmp_path):
    spoilt = shutil.copytree(encoder, tmp_path / "spoilt.mlpackage")
    original = (encoder / WEIGHTS).read_bytes()
    (spoilt / WEIGHTS).write_bytes(original[:129] + bytes([original[129] ^ 4]) + original[130:])
    source, derived = read_package(encoder), read_package(spoilt)
    record = FileRecord(size=len(original), sha256=hashlib.sha256(original).hexdigest())
    with pytest.raises(CheckFailed, match="differs from the source's weights"):
        check_weights({WEIGHTS: record}, derived)
    with pytest.raises(CheckFailed, match="ctc_probs of long"):
        check_structure(source, derived, ())
    with pytest.raises(CheckFailed, match="differs from its source in ctc_probs"):
        check_values(source, derived)


def test_structure_and_values_fail_on_a_changed_op_in_one_function(encoder, tmp_path):
    spoilt = shutil.copytree(encoder, tmp_path / "spoilt.mlpackage")
    with editing_graph(spoilt) as spec:
        operations(spec, "silu", "short")[0].type = "tanh"
    source, derived = read_package(encoder), read_package(spoilt)
    with pytest.raises(CheckFailed, match="ctc_probs of short") as failure:
        check_structure(source, derived, ())
    assert "long" not in str(failure.value)
    assert "encoder_length" not in str(failure.value)
    with pytest.raises(CheckFailed, match="ctc_probs of short"):
        check_values(source, derived)


def test_the_sample_bundle_comes_out_as_from_the_reference_script(derive):
    source = sample("hybrid-bundle")
    staged = derive(source, model_name="parakeet-ctc-110m-coreml", version="1.1.0-ctc-candidate")
    # Of the config.json that the script writes for this bundle.
    assert (
        staged.manifest.files["config.json"].sha256
        == "687fdf63042ee3ae00c6598ca50d6c37931282d08cfb631193f0acebb91efe64"
    )
    weights = f"Encoder.mlpackage/{WEIGHTS}"
    assert (staged.folder / weights).read_bytes() == (source / weights).read_bytes()
    expected = read_package(source / "Encoder.mlpackage").spec.description
    for function in expected.functions:
        del function.output[2]
    loaded = ct.models.MLModel(str(staged.folder / "Encoder.mlpackage"), skip_model_load=True)
    assert loaded.get_spec().description == expected
    assert statuses(staged)["coreml-values"] == "passed"
