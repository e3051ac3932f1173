import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints.formats.checkpoint_samples import assert_same, read
from weightship.checkpoints.formats.torch_file import read_torch_file
from weightship.errors import InputError
from weightship.storage.files import LocalFile
from weightship.tensors.lazy import stored_parts

OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"


@pytest.fixture
def copy_of(zero_saves, tmp_path):
    def copy(case):
        shutil.copytree(zero_saves / case / "checkpoint", tmp_path / "run")
        return tmp_path / "run" / "global_step2"

    return copy


@pytest.mark.parametrize(
    "case",
    ["stage1"]
    + [f"stage{n}{kind}" for n in (2, 3) for kind in ("", "-bf16", "-lora", "-three-ranks")],
)
def test_the_ranks_give_the_live_weights_with_frozen_and_shared_ones(zero_saves, case):
    weights = read(zero_saves / case / "checkpoint")
    assert_same(weights.tensors, load_file(zero_saves / case / "live.safetensors"))
    sources = {part.file.name for part in stored_parts(*weights.tensors.values())}
    assert any("rank_1_mp_rank_00_optim" in name for name in sources)


def test_a_save_without_frozen_parameters_gives_only_the_trained_ones(zero_saves):
    live = load_file(zero_saves / "stage3-lora-only" / "live.safetensors")
    weights = read(zero_saves / "stage3-lora-only" / "checkpoint")
    assert_same(weights.tensors, {name: live[name] for name in live if "lora_" in name})


@pytest.mark.parametrize("case", ["stage2", "stage3"])
def test_a_shared_parameter_is_one_tensor_under_both_names(zero_saves, case):
    tensors = read(zero_saves / case / "checkpoint").tensors
    assert tensors["lm_head.weight"] == tensors["model.embed_tokens.weight"]


def test_the_moments_are_not_read(zero_saves, copy_of):
    tag = copy_of("stage3")
    for path in tag.glob("*_optim_states.pt"):
        saved = read_torch_file(LocalFile(path))["optimizer_state_dict"]["optimizer_state_dict"]
        moments = [state[k] for state in saved["state"].values() for k in ("exp_avg", "exp_avg_sq")]
        assert moments
        with path.open("r+b") as file:
            for moment in moments:
                file.seek(moment.offset)
                file.write(b"\xff" * moment.nbytes)
    assert_same(read(tag).tensors, load_file(zero_saves / "stage3" / "live.safetensors"))


@pytest.mark.parametrize("named", ["..", ".", MODEL.format(0), OPTIMIZER.format(1)])
@pytest.mark.parametrize("latest", ["\ufeffglobal_step2\r\n", None])
def test_every_way_to_name_a_save_finds_it(zero_saves, copy_of, named, latest):
    tag = copy_of("stage3")
    (tag.parent / "latest").unlink()
    if latest:
        (tag.parent / "latest").write_text(latest)
    assert_same(read(tag / named).tensors, load_file(zero_saves / "stage3" / "live.safetensors"))


def test_stage_2_needs_no_optimizer_files_when_all_are_gone(zero_saves, copy_of):
    tag = copy_of("stage2-bf16")
    for path in tag.glob("*_optim_states.pt"):
        path.unlink()
    assert_same(read(tag).tensors, load_file(zero_saves / "stage2-bf16" / "live.safetensors"))


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("stage1", OPTIMIZER.format(1)),
        ("stage2-three-ranks", OPTIMIZER.format(0)),
        ("stage3", OPTIMIZER.format(1)),
        ("stage3", MODEL.format(0)),
        ("stage3-three-ranks", MODEL.format(2)),
    ],
)
def test_a_missing_rank_is_named(copy_of, case, name):
    tag = copy_of(case)
    (tag / name).unlink()
    with pytest.raises(InputError, match=name):
        read(tag)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (OPTIMIZER.format(0), OPTIMIZER.format(1), "rank_1.* is a copy of the file of rank 0"),
        (MODEL.format(1), MODEL.format(0), "rank_0.* is a copy of the file of rank 1"),
        (OPTIMIZER.format(0), "bf16_" + OPTIMIZER.format(0), "holds both"),
        (MODEL.format(0), "zero_pp_rank_0_mp_rank_01_model_states.pt", "tensor, pipeline or exp"),
        (MODEL.format(0), "layer_01-model_states.pt", "tensor, pipeline or expert"),
    ],
)
def test_a_file_too_many_is_refused(copy_of, source, target, message):
    tag = copy_of("stage3")
    shutil.copy(tag / source, tag / target)
    with pytest.raises(InputError, match=message):
        read(tag)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(("rank", "message"), [(2, "files of more"), (1, r"holds? \d+ values")])
def test_a_rank_of_a_larger_run_is_refused(zero_saves, copy_of, stage, rank, message):
    tag = copy_of(f"stage{stage}")
    other = zero_saves / f"stage{stage}-three-ranks" / "checkpoint" / "global_step2"
    shutil.copy(other / OPTIMIZER.format(rank), tag)
    with pytest.raises(InputError, match=message):
        read(tag)


def test_ranks_of_different_steps_are_refused(copy_of):
    path = copy_of("stage3") / MODEL.format(1)
    torch.save({"global_steps": 1}, path)
    with pytest.raises(InputError, match="different steps"):
        read(path.parent)


def test_a_truncated_rank_is_named(copy_of):
    path = copy_of("stage3") / OPTIMIZER.format(1)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{path.name}.*truncated"):
        read(path.parent)


def test_latest_must_name_a_save_and_decides_among_several(copy_of):
    tag = copy_of("stage2")
    shutil.copytree(tag, tag.with_name("global_step9"))
    assert all("global_step2" in file.label for file in read(tag.parent).files)
    (tag.parent / "latest").write_text("../elsewhere")
    with pytest.raises(InputError, match=r"names '../elsewhere'"):
        read(tag.parent)
    (tag.parent / "latest").unlink()
    with pytest.raises(InputError, match=r"(?s)several DeepSpeed saves.*global_step9"):
        read(tag.parent)


def test_reading_imports_neither_torch_nor_deepspeed(zero_saves):
    script = (
        "import sys; from weightship.checkpoints.formats import read_weights, Hints;"
        "from weightship.storage.locate import locate;"
        "assert read_weights(locate(sys.argv[1]), Hints()).tensors;"
        "assert not {'torch', 'deepspeed'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, zero_saves / "stage3/checkpoint"], check=True)


@pytest.mark.parametrize("case", ["stage2", "stage3"])
def test_optimizer_files_of_different_steps_are_refused(copy_of, case):
    path = copy_of(case) / OPTIMIZER.format(1)
    saved = read_torch_file(LocalFile(path))["optimizer_state_dict"]
    step = (saved.get("base_optimizer_state") or saved["optimizer_state_dict"])["state"][0]["step"]
    with path.open("r+b") as file:
        file.seek(step.offset)
        file.write(torch.tensor(7.0).numpy().tobytes())
    with pytest.raises(InputError, match="optimizer files of different steps"):
        read(path.parent)
