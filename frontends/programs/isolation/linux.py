"""The calls of Linux that Python's os module lacks. The constants are those of the kernel's uapi headers."""

import ctypes
import os
import signal
import struct

MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000
_PR_SET_PDEATHSIG, _PR_CAPBSET_DROP, _PR_SET_CHILD_SUBREAPER = 1, 24, 36
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1  # one number on every processor
_CAPABILITY_VERSION_3 = 0x20080522


def call(name: str, *arguments: str | bytes | int | None) -> None:
    """Calls a function of the C library, and raises its error."""
    words = [ctypes.c_long(x) if isinstance(x, int) else x and os.fsencode(x) for x in arguments]
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*words) == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def mount(source: str, target: str, kind: str | None = None, flags: int = 0, options: str | None = None) -> None:
    call("mount", source, target, kind, flags, options)


def set_read_only(path: str, read_only: bool) -> None:
    """For the mount at `path`, and all below it."""
    changes = (_MOUNT_ATTR_RDONLY, 0) if read_only else (0, _MOUNT_ATTR_RDONLY)
    attributes = struct.pack("4Q", *changes, 0, 0)
    call("syscall", _MOUNT_SETATTR, _AT_FDCWD, path, _AT_RECURSIVE, attributes, len(attributes))


def keep_capabilities(mask: int) -> None:
    """Gives up all others, for this process and for the programs that it starts. `mask` has 32 bits."""
    with open("/proc/sys/kernel/cap_last_cap") as last:
        for number in range(int(last.read()) + 1):
            if not mask >> number & 1:
                call("prctl", _PR_CAPBSET_DROP, number, 0, 0, 0)
    with open("/proc/self/status") as status:
        mask &= int(status.read().partition("CapPrm:")[2].split()[0], 16)
    call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), struct.pack("6I", mask, mask, 0, 0, 0, 0))


def die_with_parent() -> None:
    call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def adopt_orphans() -> None:
    """A descendant whose parent has ended becomes a child of this process, so that it can be found."""
    call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
