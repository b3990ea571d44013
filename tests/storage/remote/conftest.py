import os
import shutil
from textwrap import dedent

import pytest

from stoker.storage.remote import connection
from stoker.storage.remote.protocol import CHUNK_FOLDER

from servers.mocks import Mock, Web

# The fetcher runs this first. It stops Python's sockets, and the proxy stops obstore's.
LOOPBACK_ONLY = """
import sys
def guard(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[1][0] if event == "socket.connect" else arguments[0]
        if host not in ("127.0.0.1", "localhost"):
            raise SystemExit(f"A test tried to reach {host}.")
sys.addaudithook(guard)
"""


@pytest.fixture
def empty_chunks(cache):
    """A function that forgets what was downloaded, and keeps the indexes."""
    return lambda: shutil.rmtree(cache / CHUNK_FOLDER)


@pytest.fixture(scope="session")
def end_any_fetcher():
    return lambda: connection._fetcher and connection._retire(connection._fetcher)


@pytest.fixture(scope="module")
def outside_world(tmp_path_factory, end_any_fetcher):
    """A mock that gets every request for another host, from a fetcher that has no credentials."""
    with Mock(Web, {}) as sink, pytest.MonkeyPatch.context() as patch:
        sink.intercept = lambda request: (403,)
        prefixes = ("AWS_", "GOOGLE_", "AZURE_", "HF_", "CLOUDSDK_", "IDENTITY_", "XDG_", "BOTO")
        for name in list(os.environ):
            if name.startswith(prefixes) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        host = sink.url.removeprefix("http://")
        settings = {
            "HOME": str(tmp_path_factory.mktemp("home")),
            "NO_PROXY": "127.0.0.1,localhost",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_GCE_CHECK": "true",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
        }
        settings |= dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "HF_ENDPOINT"], sink.url)
        settings |= dict.fromkeys(["AWS_METADATA_ENDPOINT", "AZURE_MSI_ENDPOINT"], sink.url)
        settings |= dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP"], host)
        for name, value in settings.items():
            patch.setenv(name, value)
        patch.setattr(connection, "_BOOT", LOOPBACK_ONLY + connection._BOOT)
        end_any_fetcher()
        yield sink
        end_any_fetcher()


@pytest.fixture
def offline(outside_world, cache):
    """Fails a test that has asked for anything but its own servers."""
    outside_world.log.clear()
    yield
    assert outside_world.log == []


@pytest.fixture
def fetcher_with(offline, monkeypatch, end_any_fetcher):
    """A function that has the next fetcher run some code as it starts."""

    def restart(code):
        start = "from stoker.storage.remote.fetcher"
        monkeypatch.setattr(
            connection, "_BOOT", connection._BOOT.replace(start, dedent(code) + start)
        )
        end_any_fetcher()

    yield restart
    end_any_fetcher()
