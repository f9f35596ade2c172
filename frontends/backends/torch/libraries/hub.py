"""huggingface_hub and safetensors. Weights are not fetched, and those that have no values are saved as shapes."""

import errno
import os
import zipfile
from collections.abc import Callable
from fnmatch import fnmatch
from typing import Any

import torch

from floodmark.frontends.backends.torch import faking
from floodmark.frontends.backends.torch.libraries.calls import Calls
from floodmark.frontends.programs.dry_run import Ended
from floodmark.frontends.tracing.hubs import why_not_fetched
from floodmark.frontends.tracing.patching import Original, when_imported

_WEIGHTS = [f"*.{x}" for x in "safetensors gguf ckpt pth pt msgpack h5 ot onnx onnx_data".split()] + ["*model*.bin"]


def watch(calls: Calls) -> None:
    when_imported("huggingface_hub.file_download", "hf_hub_download", _download)
    when_imported("huggingface_hub._snapshot_download", "snapshot_download", _download_all)
    when_imported("safetensors.torch", "save_file", _save)
    when_imported("safetensors.torch", "load_file", _load)


def fetching(name: object, load: Callable[[], Any]) -> Any:
    """No model can be sized without its config, so the program ends, with the reason."""
    try:
        return load()
    except Exception as error:
        if reason := why_not_fetched(name, error):
            raise Ended(reason) from None
        raise


def _download(original: Original, repo_id: str, filename: str, **options: Any) -> object:
    """The program goes on as it does without any other file."""
    if options.get("repo_type") in (None, "model") and any(fnmatch(filename, x) for x in _WEIGHTS):
        raise FileNotFoundError(errno.ENOENT, "floodmark fetches no weights", f"{repo_id}/{filename}")
    return original(repo_id, filename, **options)


def _download_all(original: Original, repo_id: str, **options: Any) -> object:
    if options.get("repo_type") in (None, "model"):
        ignored = options.get("ignore_patterns") or []
        options["ignore_patterns"] = [*([ignored] if isinstance(ignored, str) else ignored), *_WEIGHTS]
    return original(repo_id, **options)


def _save(original: Original, tensors: dict[str, Any], filename: Any, *others: object, **options: object) -> None:
    if any(map(faking.is_fake, tensors.values())):
        torch.save({name: x.cpu() for name, x in tensors.items()}, filename)
    else:
        original(tensors, filename, *others, **options)


def _load(original: Original, filename: Any, device: object = "cpu", **options: object) -> object:
    is_ours = os.path.isfile(filename) and zipfile.is_zipfile(filename)  # noqa: PTH113
    with open(filename, "rb") as file:  # noqa: PTH123 (by its name, torch.load would hand it back to safetensors)
        tensors = torch.load(file) if is_ours else original(filename, **options)
    return {name: x.to(device) for name, x in tensors.items()}
