import shutil

import pytest


@pytest.fixture
def empty_chunks(cache):
    """A function that forgets what was downloaded, and keeps the indexes."""
    return lambda: shutil.rmtree(cache / "chunks-v1")
