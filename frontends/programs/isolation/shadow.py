"""A private view of the machine's files, kept as a tree of links in scratch.

A folder is opened up when something in it is to change: its link becomes a real folder, with a borrowed link to each of
the real entries. Deleting or renaming then moves only a link, and a file is copied only to be changed. As all of this
state is on the disk, the program's processes share it, and native code can read through it.
"""

import contextlib
import errno
import os
import shutil
import stat
import threading
import uuid
from pathlib import PurePath

from floodmark.frontends.programs.isolation.scratch import Scratch

_MOST_LINKS = 40
_NO_FILES = ("proc", "sys", "dev")  # their entries are the kernel's, but for those of /dev/shm


class Shadow:
    """Its methods take a path as the program names it, and need the unchanged functions of `os`."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self._root, self._lock = scratch, scratch.own("view"), threading.RLock()
        os.makedirs(self._root, exist_ok=True)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def to_read(self, path: str, follow: bool = True) -> str:
        """Where its content is: in scratch, or the real file."""
        return self._walk(path, follow)[-1][1]

    def to_replace(self, path: str, follow: bool = False) -> str:
        """Its entry in scratch, which may be made, deleted or renamed."""
        *folders, (name, found) = self._walk(path, follow)
        if not name:
            return found
        if folders and self._scratch.is_own(folders[-1][1]):
            entry, names = folders[-1][1], [name]
        else:
            entry, names = self._root, [*(each for each, _ in folders), name]
        for each in names:
            self._open_up(entry := self._entry(entry, each))
        return entry

    def to_change(self, path: str, follow: bool = True, keep_content: bool = True) -> str:
        """Its own copy in scratch."""
        entry = self.to_replace(path, follow)
        with self._lock:
            if (real := self.lender(entry)) and os.path.isfile(real):
                copy = f"{os.path.dirname(entry)}{os.sep}.{uuid.uuid4().hex}"
                with open(real, "rb") as source, open(copy, "wb") as target:
                    if keep_content:
                        shutil.copyfileobj(source, target)
                _copy_facts(real, copy)
                os.replace(copy, entry)
        return entry

    def lender(self, entry: str) -> str | None:
        """The real file or folder that a borrowed link stands for. The program's own links all lead into the view."""
        target = _target(entry) if self._scratch.is_own(entry) else None
        return target if target and os.path.isabs(target) and not self._is_in_view(target) else None

    def in_view(self, path: str) -> str:
        """A path by which native code sees what the program sees. A relative one does so already."""
        if not os.path.isabs(path) or self._is_in_view(path):
            return path
        drive, rest = os.path.splitdrive(path)
        return os.path.join(self._root, _folder_for(drive)) + rest

    def as_named(self, path: str) -> str:
        """The reverse of `in_view`."""
        if not self._is_in_view(path):
            return path
        drive, _, rest = path[len(self._root) + 1 :].partition(os.sep)
        return _drive_of(drive) + os.sep + rest

    def _is_in_view(self, path: str) -> bool:
        return path.startswith(self._root + os.sep)

    def _walk(self, path: str, follow: bool) -> list[tuple[str, str]]:
        """Each name on the way from the root, with where its content is. Links are resolved."""
        pending = self._parts(path if os.path.isabs(path) else os.path.join(os.getcwd(), path))
        trail: list[tuple[str, str]] = []
        links = 0
        while pending:
            name = pending.pop()
            if os.path.isabs(name):
                trail = [self._top(name)]
            elif name == os.pardir:
                if os.name == "posix" and not os.path.isdir(trail[-1][1]):  # any use of this path fails as it should
                    return [("", os.path.join(trail[-1][1], name, *reversed(pending)))]
                del trail[max(len(trail) - 1, 1) :]
            elif len(trail) == 1 and name in _NO_FILES and pending[-1:] != ["shm"]:
                return [("", os.path.join(os.sep, name, *reversed(pending)))]
            elif (target := _target(entry := self._entry(trail[-1][1], name))) is None:
                trail.append((name, entry))
            elif real := self.lender(entry):
                trail.append((name, real))
            elif not (pending or follow):
                trail.append((name, entry))
            elif (links := links + 1) > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            else:
                pending += self._parts(target)
        return trail

    def _parts(self, path: str) -> list[str]:
        """The last first."""
        return list(reversed(PurePath(self.as_named(path)).parts))

    def _top(self, anchor: str) -> tuple[str, str]:
        name = _folder_for(os.path.splitdrive(anchor)[0])
        if not os.path.lexists(top := os.path.join(self._root, name)):
            with contextlib.suppress(FileExistsError):
                os.symlink(anchor, top, target_is_directory=True)
        return name, self.lender(top) or top

    def _entry(self, folder: str, name: str) -> str:
        """A folder that may be entered but not listed, as /home often is, lends each entry when it is asked for."""
        entry = os.path.join(folder, name)
        if self._is_in_view(folder) and not os.path.lexists(entry):
            real = self.as_named(entry)
            if not os.access(os.path.dirname(real), os.R_OK) and os.path.lexists(real):
                self._lend(real, entry)
        return entry

    def _open_up(self, entry: str) -> None:
        with self._lock:
            if not ((real := self.lender(entry)) and os.path.isdir(real)):
                return
            os.mkdir(folder := f"{os.path.dirname(entry)}{os.sep}.{uuid.uuid4().hex}")
            for name in os.listdir(real) if os.access(real, os.R_OK) else ():
                self._lend(os.path.join(real, name), os.path.join(folder, name))
            _copy_facts(real, folder, stat.S_IRWXU)
            try:
                os.unlink(entry)
                os.rename(folder, entry)
            except OSError:  # another process was quicker
                shutil.rmtree(folder)

    def _lend(self, real: str, entry: str) -> None:
        target = _target(real)
        os.symlink(self.in_view(target) if target else real, entry, target_is_directory=os.path.isdir(real))


def _target(link: str) -> str | None:
    try:
        return os.readlink(link).removeprefix("\\\\?\\")  # as Windows writes it
    except (OSError, ValueError):
        return None


def _copy_facts(real: str, copy: str, more_rights: int = 0) -> None:
    facts = os.stat(real)
    os.chmod(copy, stat.S_IMODE(facts.st_mode) | more_rights)
    os.utime(copy, ns=(facts.st_atime_ns, facts.st_mtime_ns))


def _folder_for(drive: str) -> str:
    """A name for a drive or a share of Windows. Elsewhere the drive is empty."""
    return "_" + drive.encode().hex()


def _drive_of(folder: str) -> str:
    return bytes.fromhex(folder[1:]).decode()
