import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Tests must not contact a cloud's metadata service or send telemetry.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    RAY_ENABLE_AUTO_CONNECT="0",
    RAY_USAGE_STATS_ENABLED="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    XLA_PYTHON_CLIENT_PREALLOCATE="false",
)
# Ignore the rank that a launcher may have set for this process.
for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
    os.environ.pop(name, None)

# A shell starts background jobs with Ctrl-C ignored, which the tests' children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """Keeps every test away from the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOKER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """An empty cache folder for this test alone."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("STOKER_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def shared():
    """The folder of real files written by other projects. It is kept outside this repository."""
    default_folder = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("STOKER_TEST_DATA", default_folder))
    if not folder.is_dir():
        pytest.skip(f"no real sample files in {folder}; set STOKER_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def s3_server():
    from servers import s3

    with s3.running() as server:
        yield server


@pytest.fixture
def s3(s3_server, cache, monkeypatch):
    """The S3 server behind a fresh proxy, with an empty cache. Open URLs with `s3.open`."""
    from servers.s3 import Bucket

    monkeypatch.setenv("STOKER_CACHE_SIZE", "10GB")
    with Bucket(s3_server) as bucket:
        yield bucket
