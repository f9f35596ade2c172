import tempfile

import pytest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The user's folder. The scratch goes to a folder of the test's own, whose path is short enough for sockets."""
    (tmp_path / "work").mkdir()
    with tempfile.TemporaryDirectory() as temporary:
        monkeypatch.setenv("TMPDIR", temporary)
        yield tmp_path / "work"
