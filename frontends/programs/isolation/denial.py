"""The second level: Linux denies every write outside scratch, by Landlock, and by seccomp what Landlock leaves open."""

import errno
import os
import socket

from floodmark.frontends.programs.isolation.scratch import Scratch
from floodmark.frontends.tracing.patching import Original, wrap

# Landlock does not guard a file's mode, owner, times or attributes, and seccomp cannot read a path. So these calls do
# nothing, unless they name _KEY as their folder: the redirected ones do, with an absolute path, for which it is unused.
_KEY = 0x7F100D
_CHANGE_FACTS_AT = "fchmodat fchmodat2 fchownat utimensat".split()
_CHANGE_FACTS = """chmod fchmod chown fchown lchown utime utimes futimesat
    setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr""".split()
_TYPE_OF_SOCKET = 0xF  # the other bits are flags
_GUARDS_TRUNCATION = 3  # Landlock's version


def enter(scratch: Scratch) -> None:
    import pyseccomp
    from py_landlock import AccessFs, Landlock

    rules = Landlock(strict=False).allow_read("/").allow_execute("/")
    rules.add_path_rule(scratch.own(), access=~(AccessFs.MAKE_CHAR | AccessFs.MAKE_BLOCK))
    rules.add_path_rule("/dev/null", "/dev/zero", access=AccessFs.WRITE_FILE | AccessFs.TRUNCATE)
    rules.allow_write("/dev/shm")  # the C library keeps its semaphores there
    if scratch.gateway:
        rules.allow_network(scratch.gateway, bind=False).allow_network(0, connect=False)
    else:
        rules.allow_all_network()
    rules.apply()

    calls, do_nothing, refuse = (
        pyseccomp.SyscallFilter(pyseccomp.ALLOW),
        pyseccomp.ERRNO(0),
        pyseccomp.ERRNO(errno.EACCES),
    )
    for name in _CHANGE_FACTS:
        calls.add_rule(do_nothing, name)
    for name in _CHANGE_FACTS_AT:
        if pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name) >= 0:
            calls.add_rule(do_nothing, name, pyseccomp.Arg(0, pyseccomp.NE, _KEY))
    if rules.abi_version < _GUARDS_TRUNCATION:
        calls.add_rule(refuse, "truncate")
    for family in (socket.AF_INET, socket.AF_INET6) if scratch.gateway else ():
        is_datagram = pyseccomp.Arg(1, pyseccomp.MASKED_EQ, _TYPE_OF_SOCKET, socket.SOCK_DGRAM)
        calls.add_rule(refuse, "socket", pyseccomp.Arg(0, pyseccomp.EQ, family), is_datagram)
    calls.load()


def let_python_change_facts() -> None:
    """It must come before the redirection, which gives it paths in scratch only."""

    def with_key(original: Original, path: object, *arguments: object, **options: object) -> object:
        return original(path, *arguments, **(options if isinstance(path, int) else options | {"dir_fd": _KEY}))

    for name in ("chmod", "chown", "utime"):
        wrap((os, name), with_key)
