import os
import signal

os.environ["DO_NOT_TRACK"] = "1"
os.environ["PREFECT_SERVER_ANALYTICS_ENABLED"] = "false"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")
for name in ("PREFECT_API_URL", "PREFECT_API_KEY", "PREFECT_PROFILE"):
    os.environ.pop(name, None)  # Tests never reach a server that they did not start.

import pytest  # noqa: E402

pytest_plugins = [
    "tiny_fixtures",
    "training_fixtures",
    "prefect_server",
    "fake_hub",
    "gating",
    "browser",
]

# A script's background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Gives weightship an empty cache, but keeps the Hub's, so that models download once."""
    cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))  # noqa: PTH111
    os.environ.setdefault("HF_HOME", f"{cache}/huggingface")
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI, a test that lacks its program fails."""
    report = yield
    if report.skipped and os.environ.get("CI") and "missing program" in str(report.longrepr):
        report.outcome = "failed"
    return report
