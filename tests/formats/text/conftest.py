import pytest

import stoker


@pytest.fixture
def opened(tmp_path):
    """Writes text or bytes to a file of that name, and opens it."""

    def write_and_open(name, content, **options):
        content, path = content.encode() if isinstance(content, str) else content, tmp_path / name
        if not path.exists() or path.read_bytes() != content:
            path.write_bytes(content)
        return stoker.open(path, **options)

    return write_and_open
