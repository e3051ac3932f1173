import math

import pyarrow.parquet as pq
import pytest
import torch

from tests.checkpoints.formats.hct_files import every_layout, lossless, write_folder
from tests.inspection.looking import as_json, invoke, save_model, save_word_tokenizer
from weightship.errors import InputError
from weightship.inspection.plots import change_grid
from weightship.tensors.lazy import TILE_ELEMENTS

SEEDED = torch.Generator().manual_seed(0)
TENSORS = {
    "embed.weight": torch.randn(7, 13, generator=SEEDED),
    **{f"layers.{n}.q_norm.weight": torch.randn(13, generator=SEEDED) for n in range(8)},
}
LAST = "layers.7.q_norm.weight"


@pytest.fixture
def diff(tmp_path):
    def run(a, b, *options, status):
        sides = save_model(tmp_path / "a", a), save_model(tmp_path / "b", b)
        return as_json("diff", *sides, *options, status=status)

    return run


def test_the_same_tensors_in_another_format_are_no_difference(tmp_path):
    torch.save(TENSORS, tmp_path / "a.pt")
    found = as_json("diff", tmp_path / "a.pt", save_model(tmp_path / "b", TENSORS), "--values")
    assert (found["common"], found["differences"], found["hybrid"]) == (list(TENSORS), [], None)


def test_wrappers_and_a_state_keys_prefix_are_no_difference(diff):
    wrapped = {f"module._orig_mod.{name}": tensor for name, tensor in TENSORS.items()}
    both = {f"{key}.{name}": t for key in ("model", "ema") for name, t in TENSORS.items()}
    assert diff(wrapped, both, "--state-key-b", "ema", status=0)["common"] == list(TENSORS)
    with pytest.raises(InputError, match="state_key 'typo'"):
        diff(wrapped, both, "--state-key-b", "typo", status=2)


def test_names_shapes_and_dtypes_of_every_tensor_are_compared(diff, tmp_path):
    other = TENSORS | {LAST: TENSORS[LAST].half(), "embed.weight": torch.ones(13, 7)}
    a, b = TENSORS | {"old": torch.ones(())}, other | {"new": torch.ones(1)}
    found = diff(a, b, "--out", tmp_path / "rows.parquet", status=1)
    assert (found["only_in_a"], found["only_in_b"]) == (["old"], ["new"])
    assert found["mismatched"] == ["embed.weight", LAST]
    assert pq.read_table(tmp_path / "rows.parquet").to_pylist() == found["tensors"]
    assert "[13] float16" in invoke("diff", tmp_path / "a", tmp_path / "b").stdout


def test_streamed_errors_equal_those_of_whole_tensors_worst_first(diff):
    a = {name: torch.randn(3, TILE_ELEMENTS // 2, generator=SEEDED) for name in "xyz"}
    b = {"x": a["x"], "y": a["y"] + 0.1 * a["x"], "z": a["z"] - a["x"]}
    assert diff(a, b, status=1)["beyond_tolerance"] == ["y", "z"]
    found = diff(a, b, "--values", status=1)
    assert [row["name"] for row in found["tensors"]] == ["z", "y", "x"]
    for row in found["tensors"]:
        x, y = a[row["name"]].double().flatten(), b[row["name"]].double().flatten()
        expected = [
            (y - x).abs().max(),
            (y - x).norm() / x.norm(),
            torch.cosine_similarity(x, y, 0),
        ]
        figures = [row[key] for key in ("max_error", "relative_error", "cosine")]
        assert figures == pytest.approx([float(value) for value in expected])


def test_the_tolerance_decides_the_exit_status(diff):
    rounded = {name: tensor.bfloat16() for name, tensor in TENSORS.items()}
    largest = max(float((TENSORS[name] - rounded[name]).abs().max()) for name in TENSORS)
    diff(TENSORS, rounded, "--tolerance", largest, status=0)
    assert diff(TENSORS, rounded, "--tolerance", largest * 0.999, status=1)["beyond_tolerance"]
    with pytest.raises(InputError, match="tolerance"):
        diff(TENSORS, rounded, "--tolerance", "nan", status=2)


@pytest.mark.parametrize(
    ("a", "b", "status"),
    [
        ([1.0, math.nan, -math.inf], [1.0, math.nan, -math.inf], 0),
        ([1.0, 2.0], [1.0, math.nan], 1),
        ([math.inf], [-math.inf], 1),
        ([0.0], [0.0], 0),
        ([0.0], [1.0], 1),
        ([2**60], [2**60 + 1], 1),
        ([1 + 1j], [1 + 2j], 1),
    ],
)
def test_awkward_values_cannot_hide_a_difference(diff, a, b, status):
    diff({"w": torch.tensor(a)}, {"w": torch.tensor(b)}, "--tolerance", 0.5, status=status)


def test_a_grown_embedding_is_compared_in_its_old_rows(diff):
    grown = torch.cat([TENSORS["embed.weight"], torch.ones(2, 13)])
    found = diff({"e": TENSORS["embed.weight"]}, {"e": grown}, "--values", status=1)
    assert (found["differences"], found["tensors"][0]["max_error"]) == (["shapes"], 0)


def test_config_and_vocabulary_changes_are_shown(tmp_path):
    config = {"rope": {"theta": 1}, "limit": math.inf, "transformers_version": "4"}
    a = save_word_tokenizer(save_model(tmp_path / "a", TENSORS, config=config), added=["x", "y"])
    config = {"rope": {"theta": 2}, "transformers_version": "5"}
    b = save_model(tmp_path / "b", TENSORS, config=config, generation_config={})
    save_word_tokenizer(b, added=["y", "<laugh>"], template="other")
    found = as_json("diff", a, b, status=1)
    assert [(c["key"], c["b"]) for c in found["config"]] == [
        ("limit", None),
        ("rope.theta", 2),
        ("chat_template", "other"),
    ]
    changes = [found["vocabulary"][kind] for kind in ("added", "removed", "moved")]
    assert changes == [{"<laugh>": 4}, {"x": 3}, {"y": [4, 3]}]
    assert found["files_only_in_b"] == ["generation_config.json"]
    assert "1 added: '<laugh>' 4" in invoke("diff", a, b).stdout

    (b / "tokenizer.json").write_text('{"model": 3}')
    with pytest.raises(InputError, match=r"b/tokenizer.json is damaged"):
        invoke("diff", a, b)


def test_the_plot_puts_a_change_at_its_layer_and_module(diff, tmp_path):
    a, odd = TENSORS | {r"$\no$": torch.zeros(1)}, {r"$\no$": torch.ones(1)}
    b = TENSORS | odd | {LAST: TENSORS[LAST] * 1.5}
    found = diff(a, b, "--plot", tmp_path / "plot.png", status=1)
    modules, layers, grid = change_grid(found["tensors"])
    assert list(grid[modules.index("layers.*.q_norm"), 1:]) == pytest.approx([0] * 7 + [0.5])
    assert layers == [None, *range(8)]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(InputError, match=r"\.png, \.svg or \.pdf"):
        diff(a, b, "--plot", tmp_path / "plot.txt", status=2)


def test_says_whether_a_hybrid_load_would_be_complete(tmp_path):
    base = save_model(tmp_path / "base", {name: t.bfloat16() for name, t in TENSORS.items()})
    files = {"embed.weight": every_layout()["bundle"][0], LAST: lossless(TENSORS[LAST].bfloat16())}
    folder = write_folder(tmp_path / "hct", files)
    for sides in [(folder, base), (base, folder)]:
        found = as_json("diff", *sides, status=1)
        assert found["hybrid"] == {"complete": True, "from_hct": 2, "from_base": 7, "obstacles": []}
        assert (found["common"], found["mismatched"]) == (list(files), [])

    write_folder(folder, {LAST: lossless(torch.ones(5)), "stray": lossless(torch.ones(1))})
    hybrid = as_json("diff", folder, base, status=1)["hybrid"]
    assert [obstacle.split()[0] for obstacle in hybrid["obstacles"]] == ["stray", LAST]
    assert "A hybrid load would be incomplete" in invoke("diff", folder, base).stdout
