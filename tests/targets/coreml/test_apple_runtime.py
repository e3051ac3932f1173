"""Apple's runtime is replaced by a stand-in here: these cover the decisions, not the runtime."""

import platform
from unittest import mock

import numpy as np
import pytest

from tests.targets.coreml.packages import ct, mb, save_program
from weightship.errors import CheckFailed
from weightship.release.manifest import Need
from weightship.targets.coreml import apple_runtime, target
from weightship.targets.coreml.apple_runtime import check_on_apple_runtime
from weightship.targets.coreml.package import read_package


@pytest.fixture
def runtime(monkeypatch):
    monkeypatch.setattr(apple_runtime, "_macos_with_runtime", lambda: 15)
    with (
        mock.patch.object(ct.models.utils, "compile_model", autospec=True),
        mock.patch.object(ct.models, "CompiledMLModel", autospec=True) as model_class,
    ):
        model_class.return_value.predict.return_value = {"ctc_probs": np.ones(3)}
        yield model_class


def test_off_a_mac_the_check_is_not_run(encoder, monkeypatch):
    monkeypatch.setattr(platform, "mac_ver", lambda: ("", ("", "", ""), ""))
    check = check_on_apple_runtime([read_package(encoder)])
    assert check.status == "not run"
    assert "macOS" in check.detail


def test_every_function_predicts_at_three_lengths(encoder, runtime):
    assert check_on_apple_runtime([read_package(encoder)]).status == "passed"
    assert [call.kwargs["function_name"] for call in runtime.call_args_list] == ["short", "long"]
    calls = runtime.return_value.predict.call_args_list
    assert [call.args[0]["mel_length"].item() for call in calls] == [20, 12, 1, 30, 18, 1]


def test_nan_or_a_refusal_from_the_runtime_fails(encoder, runtime):
    runtime.return_value.predict.return_value = {"ctc_probs": np.array([np.nan])}
    with pytest.raises(CheckFailed, match="predicts NaN"):
        check_on_apple_runtime([read_package(encoder)])
    runtime.side_effect = RuntimeError("no plan")
    with pytest.raises(CheckFailed, match=r"cannot run .*no plan"):
        check_on_apple_runtime([read_package(encoder)])


def test_a_mac_older_than_the_target_does_not_run_it(encoder, monkeypatch):
    monkeypatch.setattr(apple_runtime, "_macos_with_runtime", lambda: 14)
    assert check_on_apple_runtime([read_package(encoder)]).status == "not run"


@pytest.mark.parametrize(
    ("macos", "needs"),
    [(None, Need(runtime="Core ML")), (11, Need(runtime="Core ML")), (26, None)],
    ids=["no Mac", "a Mac that is too old", "a Mac that runs it"],
)
def test_a_graph_that_numpy_cannot_run_needs_core_ml_unless_that_has_run_it(
    macos, needs, runtime, derive, tmp_path, monkeypatch
):
    def branching(x):
        flag = mb.greater(x=mb.reduce_sum(x=x), y=0.0)
        chosen = mb.cond(pred=flag, _true_fn=lambda: mb.tanh(x=x), _false_fn=lambda: mb.abs(x=x))
        return mb.relu(x=chosen, name="kept"), mb.relu(x=x, name="encoder_proj")

    monkeypatch.setattr(apple_runtime, "_macos_with_runtime", lambda: macos)
    # On a real Mac the check has a process of its own, which the stand-in would not reach.
    monkeypatch.setattr(target, "run_isolated", lambda check, packages, **_: check(packages))
    source = save_program(tmp_path / "b.mlpackage", branching, [mb.TensorSpec((1, 4))])
    checks = {check.name: check for check in derive(source).manifest.checks}
    assert checks["coreml-apple-runtime"].status == ("not run" if needs else "passed")
    assert (checks["coreml-values"].status, checks["coreml-values"].needs) == ("not run", needs)
