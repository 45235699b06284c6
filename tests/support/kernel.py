"""Has the Linux kernel treat this process as an awkward mount would. There is no way back, so it is
for a process of its own."""

import ctypes
import platform
import struct
import sys

import pytest

_CALLS = {
    "x86_64": {
        "fsync": [74, 75],
        "rename": [82, 264, 316],
        "renameat2": [316],
        "link": [86, 265],
        "pread": [17, 295, 327],
        "pwrite": [18, 296, 328],
        "fallocate": [285],
        "lock": [73],
        "close": [3],
    },
    "aarch64": {
        "fsync": [82, 83],
        "rename": [38, 276],
        "renameat2": [276],
        "link": [37],
        "pread": [67, 69, 286],
        "pwrite": [68, 70, 287],
        "fallocate": [47],
        "lock": [32],
        "close": [57],
    },
}
needs_linux = pytest.mark.skipif(
    sys.platform != "linux" or platform.machine() not in _CALLS, reason="it needs Linux"
)

_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 22, 38, 2
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_CAPABILITY_VERSION_3 = 0x20080522


def _call(name, *args):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*args):
        raise OSError(ctypes.get_errno(), f"{name} failed")


def fail_calls(**codes):
    """From now on each kind of system call fails with its errno, in new programs too."""
    steps = [(_LOAD, 0, 0, 0)]
    for kind, code in codes.items():
        for number in _CALLS[platform.machine()][kind]:
            steps += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _ERRNO | code)]
    steps.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    _call("prctl", _PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _call("prctl", _PR_SET_SECCOMP, ctypes.c_ulong(_MODE_FILTER), program)


def obey_permissions():
    """Give up the capabilities by which root writes where the mode forbids it."""
    _call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))


def moved_by(call):
    """The bytes that this process read and wrote."""

    def counters():
        with open("/proc/self/io") as file:
            return [int(it) for it in file.read().split()[1:4:2]]

    before = counters()
    call()
    return [now - then for now, then in zip(counters(), before, strict=True)]
