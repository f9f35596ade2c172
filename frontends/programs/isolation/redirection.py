"""Sends Python's file functions, and the usual native writers, through the shadow tree."""

import builtins
import contextlib
import importlib
import io
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal
from urllib.parse import quote, unquote

from floodmark.frontends.programs.isolation.scratch import Scratch
from floodmark.frontends.programs.isolation.shadow import Shadow
from floodmark.frontends.tracing.patching import Original, when_imported, wrap

# What a function does with a path: reads or changes what it leads to, or looks at or replaces the entry itself.
Use = Literal["read", "look", "replace", "change", "overwrite"]

WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# The uses of a function's first arguments, by their names.
_OF_OS: dict[str, dict[str, Use]] = {
    **{name: {"path": "read"} for name in "stat access listdir statvfs getxattr listxattr".split()},
    **{name: {"path": "replace"} for name in "mkdir rmdir remove unlink mkfifo mknod".split()},
    **{name: {"path": "change"} for name in "chmod chown utime truncate setxattr removexattr chdir".split()},
    **{name: {"src": "replace", "dst": "replace"} for name in ("rename", "replace")},
    "lstat": {"path": "look"},
    "link": {"src": "change", "dst": "replace"},
}
_TF_FILES = "tensorflow.python.lib.io._pywrap_file_io"
_OF_LIBRARIES: dict[tuple[str, str], dict[str, Use]] = {
    **{(_TF_FILES, name): {"path": "read"} for name in "FileExists IsDirectory GetChildren Stat".split()},
    **{(_TF_FILES, name): {"path": "replace"} for name in ("DeleteFile", "CreateDir", "RecursivelyCreateDir")},
    (_TF_FILES, "BufferedInputStream"): {"path": "read"},
    (_TF_FILES, "RenameFile"): {"src": "replace", "dst": "replace"},
    (_TF_FILES, "CopyFile"): {"src": "read", "dst": "overwrite"},
    ("tensorflow.python.ops.gen_io_ops", "write_file"): {"filename": "overwrite"},
    ("tensorflow.python.lib.io.tf_record", "TFRecordWriter.__init__"): {"self": "read", "path": "overwrite"},
    ("tensorflow.python.data.ops.dataset_ops", "DatasetV2.cache"): {"self": "read", "filename": "replace"},
    ("tensorflow.python.data.ops.dataset_ops", "DatasetV2.save"): {"self": "read", "path": "replace"},
    ("tensorflow", "io.write_file"): {"filename": "overwrite"},
    ("safetensors", "serialize_file"): {"tensor_dict": "read", "filename": "overwrite"},
    ("cv2", "imwrite"): {"filename": "overwrite"},
}
_BESIDE_A_DATABASE = "-journal", "-wal", "-shm"


class _Thread(threading.local):
    is_raw = False  # the functions of `os` act on the real paths
    is_opening = False  # inside `open`, which reports the path that it was given


thread = _Thread()


@contextlib.contextmanager
def raw() -> Iterator[None]:
    outer, thread.is_raw = thread.is_raw, True
    try:
        yield
    finally:
        thread.is_raw = outer


class Redirection:
    def __init__(self, scratch: Scratch) -> None:
        self.shadow = Shadow(scratch)
        self._opened: dict[int, tuple[str, os.stat_result]] = {}  # by descriptor

    def install(self) -> None:
        wrappers: dict[str, Callable[..., Any]] = {name: partial(self._call, uses) for name, uses in _OF_OS.items()}
        wrappers |= {"open": self._open, "scandir": self._scan, "symlink": self._link, "readlink": self._read_link}
        for name in filter(vars(os).__contains__, wrappers):
            original = getattr(os, name)
            wrap((os, name), partial(_unless_raw, wrappers[name]))
            for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
                able.update([getattr(os, name)] * (original in able))
        for name, function in (("fchmod", os.chmod), ("fchdir", os.chdir)):
            setattr(os, name, function)
        wrap((io, "open"), partial(_unless_raw, self._open_file))
        builtins.open = io.open
        if "tempfile" in sys.modules:  # it has kept the real os.unlink
            importlib.reload(sys.modules["tempfile"])
        self._install_in_libraries()
        os.chdir(os.curdir)  # into the view, so that native code and other programs see it by relative paths

    def _install_in_libraries(self) -> None:
        wrappers: dict[tuple[str, str], Callable[..., Any]] = {
            **{hook: partial(self._call, uses) for hook, uses in _OF_LIBRARIES.items()},
            (_TF_FILES, "WritableFile"): self._open_natively,
            (_TF_FILES, "DeleteRecursively"): self._delete_tree,
            ("h5py", "File.__init__"): self._open_hdf5,
            ("sqlite3", "connect"): self._open_database,
            ("sqlite3", "dbapi2.connect"): self._open_database,
            ("_posixshmem", "shm_open"): lambda _, name, flags, mode=0o777: os.open(_shared(name), flags, mode),
            ("_posixshmem", "shm_unlink"): lambda _, name: os.unlink(_shared(name)),
        }
        for (module, name), wrapper in wrappers.items():
            when_imported(module, name, wrapper)

    def locate(self, given: object, use: Use, folder: int | None = None, follow: bool = True) -> Any:
        """The path to use in place of the given one. What is no path of a file comes back as it is."""
        if type(given) is int and use in ("read", "change"):
            given = self._path_of(given) or given
        if not isinstance(given, str | bytes | os.PathLike) or not (path := os.fsdecode(given)) or "://" in path:
            return given
        if folder is not None:
            path = os.path.join(self._path_of(folder) or f"/proc/self/fd/{folder}", path)
        with raw():
            if use in ("read", "look"):
                found = self.shadow.to_read(path, follow and use == "read")
            elif use == "replace":
                found = self.shadow.to_replace(path)
            else:
                found = self.shadow.to_change(path, follow, keep_content=use == "change")
        return os.fsencode(found) if isinstance(given, bytes) else found

    def _path_of(self, descriptor: int) -> str | None:
        """A descriptor may be open on a real file, for which the view has a copy by now."""
        path, facts = self._opened.get(descriptor, (None, None))
        is_same = facts and os.path.samestat(facts, now := os.fstat(descriptor)) and now.st_nlink
        return path if is_same else None

    def _call(self, uses: dict[str, Use], original: Original, /, *arguments: Any, **options: Any) -> Any:
        listed, named = list(arguments), {}
        for at, (name, use) in enumerate(uses.items()):
            folder = options.pop("dir_fd" if name == "path" else f"{name}_dir_fd", None)
            holder, key = (listed, at) if at < len(listed) else (options, name)
            if holder is listed or name in options:
                given = holder[key]  # type: ignore[index]
                holder[key] = found = self.locate(given, use, folder, options.get("follow_symlinks", True))  # type: ignore[index]
                named[id(found)] = given
        try:
            return original(*listed, **options)
        except OSError as error:
            for attribute in ("filename", "filename2"):
                if isinstance(given := named.get(id(getattr(error, attribute))), str | os.PathLike):
                    setattr(error, attribute, os.fspath(given))
            raise

    def _open(self, original: Original, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        use: Use = "read" if not flags & WRITES else "overwrite" if flags & os.O_TRUNC else "change"
        use = "replace" if flags & os.O_EXCL and flags & os.O_CREAT else use
        follow = not flags & getattr(os, "O_NOFOLLOW", 0)
        descriptor: int = self._call(
            {"path": use}, lambda found, **_: original(found, flags, mode), path, dir_fd=dir_fd, follow_symlinks=follow
        )
        start = os.getcwd() if dir_fd is None else self._path_of(dir_fd)
        if start:
            self._opened[descriptor] = os.path.join(start, os.fsdecode(path)), os.fstat(descriptor)
        return descriptor

    def _open_file(
        self, original: Original, file: object, *arguments: object, opener: object = None, **options: object
    ) -> object:
        outer, thread.is_opening = thread.is_opening, True
        try:
            return original(file, *arguments[:6], opener=opener or partial(os.open, mode=0o666), **options)
        finally:
            thread.is_opening = outer

    def _scan(self, original: Original, path: Any = None) -> Any:
        named = os.curdir if path is None else "" if type(path) is int else os.fspath(path)
        with self._call({"path": "read"}, original, path or os.curdir) as entries:
            return _Entries([_Entry(entry, named, self.shadow) for entry in entries])

    def _link(
        self, original: Original, src: Any, dst: Any, *more: object, dir_fd: int | None = None, **options: object
    ) -> None:
        original(self.shadow.in_view(os.fsdecode(src)), self.locate(dst, "replace", dir_fd), *more, **options)

    def _read_link(self, original: Original, path: object, **options: object) -> object:
        target = self._call({"path": "look"}, original, path, **options)
        return self.shadow.as_named(target) if isinstance(target, str) else target

    def _open_natively(
        self, original: Original, path: object, mode: str | bytes, *arguments: object, **options: object
    ) -> object:
        uses: dict[str, Use] = {"r": "read", "w": "overwrite", "w+": "overwrite", "x": "replace", "w-": "replace"}
        found = self.locate(path, uses.get(os.fsdecode(mode).replace("b", ""), "change"))
        return original(found, mode, *arguments, **options)

    def _delete_tree(self, original: Original, path: bytes) -> None:
        """TensorFlow's own would follow the borrowed links, and empty the real folders."""
        if not os.path.lexists(path):
            return original(self.locate(path, "replace"))  # type: ignore[no-any-return]  # for its error
        return shutil.rmtree(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)

    def _open_hdf5(
        self, original: Original, file: object, name: object, mode: str = "r", *more: object, **options: object
    ) -> None:
        self._open_natively(partial(original, file), name, mode, *more, **options)

    def _open_database(self, original: Original, database: object, *arguments: object, **options: object) -> object:
        path, query = database_file(database, options)
        if not path:
            return original(database, *arguments, **options)
        if "immutable=1" in query:
            found = self.locate(path, "read")
        else:
            found = self.locate(path, "change")
            for suffix in _BESIDE_A_DATABASE:
                self.locate(found + suffix, "change")
        return original(f"file:{quote(found)}?{query}", *arguments, **options | {"uri": True})


def database_file(database: Any, options: dict[str, Any]) -> tuple[str, str]:
    """The path and the query in what sqlite3.connect was given. The path is empty for a database in memory."""
    path, query = os.fsdecode(database), ""
    if options.get("uri") and path.startswith("file:"):
        path, _, query = path.removeprefix("file:").partition("?")
        path = unquote(path.removeprefix("//"))
    return ("" if path == ":memory:" or "mode=memory" in query else path), query


def _unless_raw(wrapper: Callable[..., Any], original: Original, /, *arguments: object, **options: object) -> object:
    return original(*arguments, **options) if thread.is_raw else wrapper(original, *arguments, **options)


def _shared(name: str) -> str:
    """The file behind a named block of shared memory. Where the system keeps none, any private folder will do."""
    return os.path.join("/dev/shm" if os.path.isdir("/dev/shm") else os.environ["TMPDIR"], name.lstrip("/"))


class _Entry:
    """An os.DirEntry under the program's name for its folder. A borrowed link passes for what it leads to."""

    def __init__(self, entry: os.DirEntry[Any], folder: Any, shadow: Shadow) -> None:
        self.name, self.path = entry.name, os.path.join(folder, entry.name)
        self._entry, self._shadow = entry, shadow

    def __fspath__(self) -> Any:
        return self.path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def is_symlink(self) -> bool:
        with raw():
            return self._entry.is_symlink() and not self._shadow.lender(os.fsdecode(self._entry.path))

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._entry.is_dir(follow_symlinks=follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._entry.is_file(follow_symlinks=follow_symlinks or not self.is_symlink())

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return self._entry.stat(follow_symlinks=follow_symlinks or not self.is_symlink())


class _Entries(contextlib.AbstractContextManager["_Entries"], Iterator[_Entry]):
    """What os.scandir returns."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close
