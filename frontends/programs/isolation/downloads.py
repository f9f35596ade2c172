"""Keeps the files that the frameworks have finished downloading, so that the next run need not fetch them again."""

import contextlib
import glob
import os
import shutil
import uuid
from functools import partial
from typing import Any

from floodmark.frontends.programs.isolation.scratch import Scratch
from floodmark.frontends.programs.isolation.shadow import Shadow
from floodmark.frontends.tracing.patching import Original, when_imported

# Functions that download to the path in their second argument, with its name.
_DOWNLOADERS = {
    ("keras.src.utils.file_utils", "urlretrieve"): "filename",
    ("tf_keras.src.utils.data_utils", "urlretrieve"): "filename",
    ("torch.hub", "download_url_to_file"): "dst",
}


def install(scratch: Scratch) -> None:
    """In the program's processes."""

    def download(name: str, original: Original, /, *arguments: Any, **options: Any) -> Any:
        result = original(*arguments, **options)
        _hand_over(scratch, os.fspath(arguments[1] if arguments[1:] else options[name]))
        return result

    def from_hub(original: Original, /, *arguments: object, **options: object) -> object:
        """The result is a link to a blob, in the snapshot of a commit that a ref may name."""
        if isinstance(link := original(*arguments, **options), str) and os.path.islink(link):
            repository = link.rpartition(f"{os.sep}snapshots{os.sep}")[0]
            for path in (os.path.realpath(link), link, *glob.glob(os.path.join(glob.escape(repository), "refs", "*"))):
                _hand_over(scratch, path)
        return link

    for (module, function), name in _DOWNLOADERS.items():
        when_imported(module, function, partial(download, name))
    when_imported("huggingface_hub.file_download", "hf_hub_download", from_hub)


def _hand_over(scratch: Scratch, path: str) -> None:
    with contextlib.suppress(OSError):  # it is then fetched again
        if os.lstat(path).st_mtime_ns < scratch.started():
            return
        parcel = scratch.own("tmp", uuid.uuid4().hex)
        os.mkdir(parcel)
        with open(os.path.join(parcel, "path"), "wb") as label:
            label.write(os.fsencode(os.path.abspath(path)))
        shutil.copy(path, os.path.join(parcel, "file"), follow_symlinks=False)
        os.rename(parcel, scratch.own("downloads", os.path.basename(parcel)))


def keep(scratch: Scratch) -> None:
    """In the keeper: moves what was handed over to its cache. It replaces no file, and writes in no other folder."""
    for name in os.listdir(scratch.own("downloads")):
        parcel = scratch.own("downloads", name)
        with contextlib.suppress(OSError), open(os.path.join(parcel, "path"), "rb") as label:
            folder, file = os.path.split(Shadow(scratch).as_named(os.fsdecode(label.read())))
            target = os.path.join(folder := os.path.realpath(folder), file)
            if target.startswith(_caches()) and not os.path.lexists(target):
                os.makedirs(folder, exist_ok=True)
                _move_whole(os.path.join(parcel, "file"), target)
        shutil.rmtree(parcel, ignore_errors=True)


def _move_whole(source: str, target: str) -> None:
    draft = f"{target}.{uuid.uuid4().hex[:8]}.incomplete"
    try:
        shutil.move(source, draft)
        os.rename(draft, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def _caches() -> tuple[str, ...]:
    """As the user's own variables name them, whatever the program sets."""
    variables = os.environ.get
    shared = variables("XDG_CACHE_HOME", "~/.cache")
    folders = (
        variables("KERAS_HOME", "~/.keras"),
        variables("TORCH_HOME", f"{shared}/torch"),
        variables("HF_HUB_CACHE", variables("HF_HOME", f"{shared}/huggingface")),
    )
    return tuple(os.path.join(os.path.realpath(os.path.expanduser(each)), "") for each in folders if each)
