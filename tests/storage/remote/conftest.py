import os
import shutil
from textwrap import dedent

import pytest

from stoker import subprocesses
from stoker.storage.remote import connection
from stoker.storage.remote.protocol import CHUNK_FOLDER

from servers.mocks import Mock, Web

# The fetcher runs this first, to block other hosts for Python's sockets. obstore's requests are
# caught by the proxy that `outside_world` sets.
LOOPBACK_ONLY = """
import sys
def guard(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[1][0] if event == "socket.connect" else arguments[0]
        if host not in ("127.0.0.1", "localhost"):
            raise SystemExit(f"A test tried to reach {host}.")
sys.addaudithook(guard)
"""


def run_in_children(monkeypatch, code):
    """Makes Stoker's child processes run `code` before they import their main module."""
    start, escaped = "from {module}", dedent(code).replace("{", "{{").replace("}", "}}")
    assert start in subprocesses._PROGRAM
    program = subprocesses._PROGRAM.replace(start, escaped + start)
    monkeypatch.setattr(subprocesses, "_PROGRAM", program)


@pytest.fixture
def empty_chunks(cache):
    """A function that deletes the downloaded chunks and keeps the indexes."""
    return lambda: shutil.rmtree(cache / CHUNK_FOLDER)


@pytest.fixture(scope="session")
def end_any_fetcher():
    return lambda: connection._fetcher and connection._stop(connection._fetcher)


@pytest.fixture(scope="module")
def outside_world(tmp_path_factory, end_any_fetcher):
    """A mock that receives every request for another host. All credentials are unset too."""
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
        run_in_children(patch, LOOPBACK_ONLY)
        end_any_fetcher()
        yield sink
        end_any_fetcher()


@pytest.fixture
def offline(outside_world, cache):
    """Fails a test that makes a request to anything but its own servers."""
    outside_world.log.clear()
    yield
    assert outside_world.log == []


@pytest.fixture
def fetcher_with(offline, monkeypatch, end_any_fetcher):
    """A function that makes the next fetcher run some code when it starts."""

    def restart(code):
        run_in_children(monkeypatch, code)
        end_any_fetcher()

    yield restart
    end_any_fetcher()
