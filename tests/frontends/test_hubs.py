"""What is said of a model that cannot be fetched."""

from types import SimpleNamespace

import pytest

import floodmark
from floodmark.frontends.programs.named import has_transformers, is_hub_name
from floodmark.frontends.tracing.hubs import fetch_file


def keras_hub_after(cause):
    """KerasHub's get_file, which turns each of the hub's errors into this one."""

    def get_file(preset, path):
        try:
            raise cause
        except OSError:
            raise FileNotFoundError(path)  # noqa: B904

    return get_file


def http_error(status):
    error = OSError(f"{status} Error")
    error.response = SimpleNamespace(status_code=status)
    return error


@pytest.mark.parametrize(
    ("cause", "path", "words"),
    [
        (http_error(503), "task.json", r"unreachable \(HTTP 503\)"),
        (ConnectionError(), "task.json", "unreachable"),
        (http_error(403), "config.json", "gated or private"),
        (http_error(404), "config.json", "has no model"),
    ],
)
def test_a_failure_of_the_hub_is_not_taken_for_a_missing_file(cause, path, words):
    with pytest.raises(floodmark.FloodmarkError, match=words):
        fetch_file(keras_hub_after(cause), "a_preset", path)


def test_a_preset_may_lack_a_task():
    with pytest.raises(FileNotFoundError):
        fetch_file(keras_hub_after(http_error(404)), "a_preset", "task.json")


def test_a_mistyped_path_is_no_name_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert all(map(is_hub_name, ("openai-community/gpt2", "Qwen/Qwen2.5-0.5B")))
    assert not any(map(is_hub_name, ("models/gpt2", "runs/net.onnx", "./gpt2", "/tmp/gpt2", "a/b/c", "gpt2")))


@pytest.mark.skipif(has_transformers(), reason="it is installed")
def test_without_transformers_the_error_says_what_to_install():
    with pytest.raises(floodmark.FloodmarkError, match=r'pip install "\.\[transformers\]"'):
        floodmark.analyze("owner/name")
