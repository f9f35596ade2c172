"""The strongest level: the program gets its own files, processes and network from Linux's namespaces.

Its root is a copy of the machine's tree of mounts, in which each mount is an overlay whose changes go to scratch.
"""

import contextlib
import fcntl
import os
import shutil
import socket
import stat
import struct
from dataclasses import replace
from itertools import count
from pathlib import PurePath

import psutil

from floodmark.analyzer.units import MIB
from floodmark.frontends.programs.isolation import linux
from floodmark.frontends.programs.isolation.linux import MS_BIND, MS_PRIVATE, MS_REC, mount
from floodmark.frontends.programs.isolation.scratch import Scratch

_NEW_MOUNTS, _NEW_IPC, _NEW_USER, _NEW_PIDS, _NEW_NETWORK = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
_OVER_FILES_AND_USERS = 0x4FF  # root's capabilities from CAP_CHOWN to CAP_SETUID, and CAP_NET_BIND_SERVICE
_SET_INTERFACE_FLAGS, _INTERFACE_IS_UP = 0x8914, 1
_DETACH = 2
_DEVICES = "null", "zero", "full", "random", "urandom"
_LINKS = {"fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2", "ptmx": "pts/ptmx"}
_LARGEST_COPY = MIB


def enter(scratch: Scratch, keeper: socket.socket) -> Scratch:
    """Returns in a descendant of this process, inside the namespaces. The keeper is sent the gateway's socket."""
    folder, user, group = os.getcwd(), os.getuid(), os.getgid()
    is_writable, owner = os.access(folder, os.W_OK), os.stat(folder)
    is_root = _unshare(_NEW_MOUNTS | _NEW_IPC | _NEW_PIDS | (_NEW_NETWORK if scratch.gateway else 0), user, group)
    linux.die_with_parent()
    with keeper:
        if scratch.gateway:
            _listen_for(keeper, scratch.gateway)
    _continue_in_child()  # which is process 1 of its namespace: when it ends, the kernel ends all others
    linux.die_with_parent()
    tree = _Tree(scratch, is_root)
    tree.build([folder, os.path.expanduser("~"), os.path.dirname(scratch.root), "/var/tmp"])
    os.chdir(tree.root)
    linux.call("pivot_root", ".", ".")
    linux.call("umount2", ".", _DETACH)
    os.chdir(folder)
    linux.keep_capabilities(_OVER_FILES_AND_USERS if user == 0 else 0)
    _continue_in_child()  # process 1 would ignore its own signals, and must reap the orphans
    # Without root's rights an overlay cannot copy what another user or group owns, nor cover a folder with a mount.
    is_foreign = is_writable and not is_root and (owner.st_uid, owner.st_gid) != (user, group)
    return replace(scratch, redirects=is_foreign or folder in tree.split)


def _unshare(kinds: int, user: int, group: int) -> bool:
    """Whether this is the machine's own root, for whom overlays can do more."""
    try:
        linux.call("unshare", kinds)
    except PermissionError:
        linux.call("unshare", kinds | _NEW_USER)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    with open("/proc/self/uid_map") as file:
        return file.read().split() == ["0", "0", str(2**32 - 1)]


def _listen_for(keeper: socket.socket, port: int) -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_IS_UP))
    with socket.create_server(("127.0.0.1", port)) as listener:
        socket.send_fds(keeper, [b"gateway"], [listener.fileno()])


def _continue_in_child() -> None:
    """The parent only waits, and ends as the child does."""
    if child := os.fork():
        while (ended := os.wait())[0] != child:
            pass
        status = os.waitstatus_to_exitcode(ended[1])
        os._exit(status if status >= 0 else 128 - status)


class _Tree:
    def __init__(self, scratch: Scratch, is_root: bool) -> None:
        self.root = os.path.join(scratch.layers, "root")
        self.split: set[str] = set()  # the folders that are mirrored entry by entry
        self._scratch, self._numbers = scratch, count()
        # With these, root renames a folder or a large file without copying it.
        self._options = "redirect_dir=on,metacopy=on" if is_root else "userxattr"
        self._mounts = sorted({each.mountpoint for each in psutil.disk_partitions(all=True)})
        self._written: list[PurePath] = []

    def build(self, written: list[str]) -> None:
        """`written` are the folders in which programs usually write."""
        self._written = [PurePath(os.path.realpath(path)) for path in written if os.path.isdir(path)]
        os.makedirs(self.root)
        mount("none", "/", flags=MS_REC | MS_PRIVATE)
        mount(self._scratch.root, self._scratch.root, flags=MS_BIND)
        linux.set_read_only("/", True)  # and so is all that is bound below, for want of an overlay
        linux.set_read_only(self._scratch.root, False)
        os.chdir(self._scratch.layers)
        mount(self.root, self.root, flags=MS_BIND)  # only a mount can become the root
        self._mirror("/")
        self._bind("/sys")
        mount("proc", f"{self.root}/proc", "proc")
        self._bind("/proc/sys")
        self._make_devices()
        self._bind(self._scratch.own())

    def _mirror(self, path: str) -> None:
        if path in ("/proc", "/sys", "/dev"):
            return
        below = [each for each in self._mounts if each != path and each.startswith(os.path.join(path, ""))]
        try:
            self._overlay(path)
        except OSError:  # it is a file, or its file system allows no overlay, or the mounts below it forbid one
            (self._split if below else self._bind)(path)
            return
        for each in below:
            if not any(each.startswith(f"{other}/") for other in below):
                with contextlib.suppress(OSError):  # it is hidden by another mount, or closed to this user
                    self._mirror(each)

    def _overlay(self, path: str) -> None:
        layer = str(next(self._numbers))
        os.makedirs(f"{layer}/work")
        # The way to a folder of the user's may lead through others', which the overlay could not copy.
        on_the_way = {
            each for folder in self._written for each in (folder, *folder.parents) if each.is_relative_to(path)
        }
        for folder in sorted({PurePath(path), *on_the_way}):
            _make_like(folder, PurePath(layer, "upper", folder.relative_to(path)))
        lower = os.open(path, os.O_PATH)  # its name may hold a comma or a colon
        try:
            layers = f"lowerdir=/proc/self/fd/{lower},upperdir={layer}/upper,workdir={layer}/work"
            mount("overlay", self.root + path, "overlay", options=f"{layers},volatile,{self._options}")
        finally:
            os.close(lower)

    def _split(self, folder: str) -> None:
        """Linux lets only root put an overlay on a folder that has a mount below it, for that would uncover files."""
        if folder != "/":
            stand_in = str(next(self._numbers))
            _make_like(folder, stand_in)
            mount(stand_in, self.root + folder, flags=MS_BIND)
        self.split.add(folder)
        for entry in os.scandir(folder):
            with contextlib.suppress(OSError):  # closed to this user
                target = self.root + entry.path
                if entry.is_symlink():
                    os.symlink(os.readlink(entry), target)
                elif entry.is_dir():
                    os.mkdir(target)
                    self._mirror(entry.path)
                elif entry.is_file() and entry.stat().st_size <= _LARGEST_COPY:
                    shutil.copy2(entry, target)
                elif entry.is_file():
                    os.mknod(target)
                    self._bind(entry.path)

    def _bind(self, path: str) -> None:
        if os.path.exists(path) and not stat.S_ISSOCK(os.stat(path).st_mode):  # a socket would lead to its server
            mount(path, self.root + path, flags=MS_BIND | MS_REC)

    def _make_devices(self) -> None:
        """Disks and terminals are left out."""
        devices = f"{self.root}/dev"
        mount("tmpfs", devices, "tmpfs", options="size=1m,mode=755")
        for name in _DEVICES:
            os.mknod(f"{devices}/{name}")
            self._bind(f"/dev/{name}")
        for name, target in _LINKS.items():
            os.symlink(target, f"{devices}/{name}")
        for name in ("pts", "shm"):
            os.mkdir(f"{devices}/{name}")
        mount("devpts", f"{devices}/pts", "devpts", options="newinstance,ptmxmode=666")
        self._mirror("/dev/shm")


def _make_like(folder: str | PurePath, copy: str | PurePath) -> None:
    facts = os.stat(folder)
    os.mkdir(copy)
    os.chmod(copy, stat.S_IMODE(facts.st_mode) | stat.S_IRWXU)
    with contextlib.suppress(OSError):  # only root can
        os.chown(copy, facts.st_uid, facts.st_gid)
