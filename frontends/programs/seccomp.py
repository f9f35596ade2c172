"""Has Linux refuse the system calls that change files or reach other machines, in every thread and child, for good."""

import ctypes
import errno
import os
import platform
import struct
import sys

# For each machine: its AUDIT_ARCH, the number of seccomp, the calls that open with the position of their flags, and the
# calls that are refused. The numbers are those of the kernel's asm/unistd_64.h and asm-generic/unistd.h.
_MACHINES = {
    "x86_64": (
        0xC000003E,
        317,
        {2: 1, 257: 2},
        [
            *(76, 82, 83, 84, 85, 86, 87, 88, 133, 258, 259, 263, 264, 265, 266, 304, 316),  # make, cut, move, delete
            *(90, 91, 92, 93, 94, 132, 188, 189, 190, 197, 198, 199, 235, 260, 261, 268, 280),  # owners, modes, times
            *(30, 41, 42, 49, 62, 68, 101, 165, 166, 169, 240, 311),  # sockets, other processes, the machine
        ],
    ),
    "aarch64": (
        0xC00000B7,
        277,
        {56: 2},
        [
            *(33, 34, 35, 36, 37, 38, 45, 265, 276),
            *(5, 6, 7, 14, 15, 16, 52, 53, 54, 55, 88),
            *(39, 40, 117, 129, 142, 180, 186, 196, 198, 200, 203, 271),
        ],
    ),
}
_FIRST_RECENT = 424  # from here on, as with io_uring and openat2, a call seems unknown, and libraries use an older one
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in struct seccomp_data
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_NO_NEW_PRIVILEGES, _SET_FILTER, _ALL_THREADS = 38, 1, 1


def forbid_changes() -> bool:
    """False where this system cannot."""
    if sys.platform != "linux" or platform.machine() not in _MACHINES:
        return False
    architecture, seccomp, opens, refused = _MACHINES[platform.machine()]
    refuse, allow = (_RETURN, 0, 0, _FAIL | errno.EACCES), (_RETURN, 0, 0, _ALLOW)
    rules = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), refuse, (_LOAD, 0, 0, _NUMBER)]
    rules += [(_IF_AT_LEAST, 0, 1, _FIRST_RECENT), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    for number in refused:
        rules += [(_IF_EQUAL, 0, 1, number), refuse]
    for number, position in opens.items():
        writes = _IF_ANY_BIT, 0, 1, os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
        rules += [(_IF_EQUAL, 0, 4, number), (_LOAD, 0, 0, _ARGUMENTS + 8 * position), writes, refuse, allow]
    rules.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program, libc, long = struct.pack("HP", len(rules), ctypes.addressof(code)), ctypes.CDLL(None), ctypes.c_long
    libc.prctl(_NO_NEW_PRIVILEGES, long(1), long(0), long(0), long(0))
    return bool(libc.syscall(long(seccomp), long(_SET_FILTER), long(_ALL_THREADS), program) == 0)
