"""These need Transformers and its kin. `.ci/check-cuda-build` runs them. They reach no hub but one of their own."""

import json
from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("trl") else ["test_*.py"]


@pytest.fixture(autouse=True)
def tiny(tmp_path, monkeypatch):
    """A folder with a config and no weights, whose sizes are in sizes.py. Programs run beside it."""
    from tests.libraries.sizes import CONFIG

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny" / "config.json").write_text(json.dumps(CONFIG))
    return "tiny"
