"""`weightship.run` leaves its caller's process as it was, and does not depend on its settings."""

import contextlib
import gc
import logging
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub.utils as hub
import numpy as np
import pytest
import threadpoolctl
import tiny
import torch
import transformers
from transformers import initialization

import weightship
from weightship.checks import per_module


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """An adapter's folder, and the live model. Its head is tied."""
    folder = tmp_path_factory.mktemp("caller")
    base = tiny.save_base(folder / "base", tiny.llama(tie_word_embeddings=True))
    return folder / "adapter", tiny.save_adapter(folder / "adapter", base)


@pytest.fixture
def own_settings():
    """None of them the default, so that putting back a default does not pass."""
    threads, verbosity = torch.get_num_threads(), transformers.logging.get_verbosity()
    torch.set_num_threads(3)
    transformers.logging.set_verbosity(logging.NOTSET)
    transformers.logging.enable_progress_bar()
    hub.disable_progress_bars()
    yield
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity(verbosity)
    transformers.logging.disable_progress_bar()


def state():
    return {
        "tie_weights": transformers.PreTrainedModel.tie_weights,
        "init_weights": transformers.PreTrainedModel.init_weights,
        "torch.nn.init": dict(vars(torch.nn.init)),
        "torch.linspace": torch.linspace,
        "dtype and device": (torch.get_default_dtype(), torch.get_default_device()),
        "modes": (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")),
        "torch's random state": hash(torch.get_rng_state().numpy().tobytes()),
        "NumPy's random state": hash(repr(np.random.get_state())),
        "Python's random state": hash(random.getstate()),
        "torch's threads": torch.get_num_threads(),
        "BLAS's threads": [each["num_threads"] for each in threadpoolctl.threadpool_info()],
        "NumPy's errors": np.geterr(),
        "warnings": (list(warnings.filters), warnings.showwarning),
        "logging": [
            (logger.level, list(logger.handlers))
            for logger in map(logging.getLogger, ("", "transformers", "weightship"))
        ],
        "bars": (transformers.logging.is_progress_bar_enabled(), hub.are_progress_bars_disabled()),
        "kind of bar": type(transformers.logging.tqdm(disable=True)),
        "collector": (gc.isenabled(), gc.get_threshold()),
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "open files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "imports": list(sys.path),
    }


@contextlib.contextmanager
def leaving_all_as_it_was():
    before = state()
    yield
    assert state() == before


@pytest.mark.usefixtures("own_settings")
def test_a_run_and_a_failed_run_change_nothing(adapted, tmp_path, monkeypatch):
    with leaving_all_as_it_was():
        tiny.release(adapted[0], tmp_path / "good")
    monkeypatch.setattr(per_module, "prepare", lambda pair: 1 / 0)
    with leaving_all_as_it_was(), pytest.raises(weightship.InputError, match="division by zero"):
        tiny.release(adapted[0], tmp_path / "bad")


@pytest.mark.usefixtures("own_settings")
def test_runs_in_threads_change_nothing_and_are_right(adapted, tmp_path, monkeypatch):
    """If two runs can be inside transformers' patch at once, the first to come leaves first."""
    patch, arrivals = initialization.no_tie_weights, []
    second_has_come, first_has_left = threading.Event(), threading.Event()

    @contextlib.contextmanager
    def overlapping():
        with patch():
            arrivals.append(None)
            if len(arrivals) == 1:
                second_has_come.wait(2)
            else:
                second_has_come.set()
                first_has_left.wait()
            yield
        first_has_left.set()

    monkeypatch.setattr(initialization, "no_tie_weights", overlapping)
    with leaving_all_as_it_was(), ThreadPoolExecutor() as pool:
        releases = list(pool.map(lambda name: tiny.release(adapted[0], tmp_path / name), "ab"))
    for release in releases:
        tiny.assert_same_logits(release.path, adapted[1])
    with ThreadPoolExecutor() as pool:
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads()


def test_a_model_that_draws_numbers_leaves_the_random_states(tmp_path):
    """It draws from torch as it is built, and its adapter from NumPy as it runs."""
    config = transformers.Wav2Vec2Config(
        hidden_size=16, intermediate_size=16, num_attention_heads=2, num_hidden_layers=1,
        conv_dim=[8] * 7, num_conv_pos_embedding_groups=2, add_adapter=True,
    )  # fmt: skip
    transformers.Wav2Vec2ForCTC(config).save_pretrained(tmp_path / "model")
    with leaving_all_as_it_was():
        tiny.release(tmp_path / "model", tmp_path / "release")


@pytest.mark.parametrize(
    "setting",
    [
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        lambda: transformers.modeling_utils.local_torch_dtype(torch.bfloat16),
    ],
    ids=["autocast", "default device", "default dtype"],
)
def test_the_callers_settings_neither_change_nor_spoil_a_release(adapted, tmp_path, setting):
    with setting(), leaving_all_as_it_was():
        release = tiny.release(adapted[0], tmp_path / "release")
    tiny.assert_same_logits(release.path, adapted[1])


def test_the_limit_on_open_files_is_raised_for_a_checkpoint_of_many_files(tmp_path):
    live = tiny.llama(num_hidden_layers=12)
    tiny.save_base(tmp_path / "model", live, max_shard_size=1)
    gc.collect()
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    low = (len(os.listdir("/dev/fd")) + 60, usual[1])  # noqa: PTH208
    resource.setrlimit(resource.RLIMIT_NOFILE, low)
    try:
        release = tiny.release(tmp_path / "model", tmp_path / "release")
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        assert soft > low[0] and hard == low[1]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
    tiny.assert_same_logits(release.path, live)


FIRST_RUNS = """
import gc, sys, weakref, weightship
from concurrent.futures import ThreadPoolExecutor

class Cycle:
    def __init__(self):
        self.itself = self

cycle = Cycle()
watched = weakref.ref(cycle)
with ThreadPoolExecutor() as pool:
    recipes = [{"checkpoint": sys.argv[1], "output": output} for output in sys.argv[2:]]
    list(pool.map(weightship.run, recipes))
del cycle
gc.collect()
assert watched() is None
assert gc.isenabled()
"""


@pytest.mark.slow
def test_the_runs_that_load_the_libraries_leave_the_collector_at_work(adapted, tmp_path):
    outputs = [tmp_path / name for name in ("one", "two", "three")]
    subprocess.run([sys.executable, "-c", FIRST_RUNS, adapted[0], *outputs], check=True)
    for output in outputs:
        tiny.assert_same_logits(output, adapted[1])
