"""ptrace and seccomp through ctypes, on x86-64 and 64-bit Arm."""

import ctypes
import errno
import os
import struct
from typing import NamedTuple

from harness.sandbox.libraries import UNTRACED

# By name, a call's number on x86-64 and on Arm, which lacks the older ones.
_NUMBERS = {
    "open": (2, None), "creat": (85, None), "openat": (257, 56),
    "stat": (4, None), "lstat": (6, None), "newfstatat": (262, 79), "statx": (332, 291),
    "statfs": (137, 43), "access": (21, None), "faccessat": (269, 48), "faccessat2": (439, 439),
    "readlink": (89, None), "readlinkat": (267, 78), "inotify_add_watch": (254, 27),
    "getxattr": (191, 8), "lgetxattr": (192, 9), "listxattr": (194, 11), "llistxattr": (195, 12),
    "execve": (59, 221), "execveat": (322, 281), "chdir": (80, 49), "getcwd": (79, 17),
    "truncate": (76, 45), "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53),
    "chown": (92, None), "lchown": (94, None), "fchown": (93, 55), "fchownat": (260, 54),
    "utime": (132, None), "utimes": (235, None), "futimesat": (261, None), "utimensat": (280, 88),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7),
    "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16),
    "mknod": (133, None), "mknodat": (259, 33), "symlink": (88, None), "symlinkat": (266, 36),
    "mkdir": (83, None), "mkdirat": (258, 34), "rmdir": (84, None),
    "unlink": (87, None), "unlinkat": (263, 35), "link": (86, None), "linkat": (265, 37),
    "rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276),
    "bind": (49, 200), "connect": (42, 203),
    "mount": (165, 40), "move_mount": (429, 429), "chroot": (161, 51), "pivot_root": (155, 41),
    "setns": (308, 268), "exit_group": (231, 94),
    "io_uring_setup": (425, 425), "openat2": (437, 437), "open_by_handle_at": (304, 265),
}  # fmt: skip
# These could write unseen, as could any call newer than Linux 6.5. They fail as on a kernel that
# lacks them, and libraries then use the older calls.
_HIDDEN = ("io_uring_setup", "openat2", "open_by_handle_at")
_FIRST_UNKNOWN_NUMBER = 452
AT_EMPTY_PATH = 0x1000
WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class _Machine(NamedTuple):
    column: int  # of `_NUMBERS`
    audit_architecture: int
    # Places in the set of registers.
    number: int
    arguments: tuple[int, ...]
    result: int
    stack: int


_MACHINES = {
    "x86_64": _Machine(0, 0xC000003E, 15, (14, 13, 12, 7, 9, 8), 10, 19),
    "aarch64": _Machine(1, 0xC00000B7, 8, (0, 1, 2, 3, 4, 5), 0, 31),
}
IS_SUPPORTED = os.uname().sysname == "Linux" and os.uname().machine in _MACHINES
_MACHINE = _MACHINES.get(os.uname().machine, _MACHINES["x86_64"])
NUMBERS = {n: number for n, row in _NUMBERS.items() if (number := row[_MACHINE.column]) is not None}

CONTINUE, TO_END_OF_CALL, LISTEN = 7, 24, 0x4208
_GET_REGISTERS, _SET_REGISTERS, _SEIZE = 0x4204, 0x4205, 0x4206
_GENERAL_REGISTERS, _ARM_CALL_NUMBER = 1, 0x404
# Marks the ends of calls; follows fork, vfork, clone, exec and seccomp; kills all with the tracer.
_OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
_RED_ZONE = 128  # bytes below the stack pointer that a function may be using
_LONGEST_PATH = 4096

_libc = ctypes.CDLL(None, use_errno=True)
_ptrace = _libc.ptrace
_ptrace.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


def _checked(result: int) -> None:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def ptrace(request: int, thread: int, address: int = 0, data: int = 0) -> None:
    _checked(_ptrace(request, thread, address, data))


def prctl(option: int, first: int, second: int = 0) -> None:
    _checked(_libc.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))))


def seize(process: int) -> None:
    ptrace(_SEIZE, process, 0, _OPTIONS)


class _Instruction(NamedTuple):
    """Of classic BPF. A comparison skips some of the instructions that follow it."""

    operation: int
    skip_if_true: int
    skip_if_false: int
    value: int


_EQUALS, _IS_AT_LEAST, _HAS_ANY_BIT = 0x15, 0x35, 0x45
_ALLOW = [_Instruction(0x06, 0, 0, 0x7FFF0000)]
_TRACE = [_Instruction(0x06, 0, 0, 0x7FF00000)]
_FAIL_AS_UNKNOWN = [_Instruction(0x06, 0, 0, 0x50000 | errno.ENOSYS)]
_LOAD_NUMBER = [_Instruction(0x20, 0, 0, 0)]
_LOAD_ARCHITECTURE = [_Instruction(0x20, 0, 0, 4)]


def _load_argument(index: int) -> list[_Instruction]:
    return [_Instruction(0x20, 0, 0, 16 + 8 * index)]


def _if(comparison: int, value: int, then: list[_Instruction]) -> list[_Instruction]:
    """Compares what was loaded last. `then` must end with an answer."""
    return [_Instruction(comparison, 0, len(then), value), *then]


def _filter() -> list[_Instruction]:
    calls = _LOAD_NUMBER + _if(_IS_AT_LEAST, _FIRST_UNKNOWN_NUMBER, _FAIL_AS_UNKNOWN)
    # A stat needs no stop if it comes from `libraries`, or is an `fstat` with an empty path.
    for name, flags in (("newfstatat", 3), ("statx", 2)):
        stat = _load_argument(0) + _if(_EQUALS, UNTRACED, _ALLOW)
        stat += _load_argument(flags) + _if(_HAS_ANY_BIT, AT_EMPTY_PATH, _ALLOW)
        calls += _if(_EQUALS, NUMBERS[name], stat + _TRACE)
    # Nor does an open from there, unless it could write.
    opening = _load_argument(2) + _if(_HAS_ANY_BIT, WRITING_FLAGS, _TRACE)
    opening += _load_argument(0) + _if(_EQUALS, UNTRACED, _ALLOW)
    calls += _if(_EQUALS, NUMBERS["openat"], opening + _TRACE)
    for name, number in NUMBERS.items():
        if name in _HIDDEN:
            calls += _if(_EQUALS, number, _FAIL_AS_UNKNOWN)
        elif name != "exit_group":
            calls += _if(_EQUALS, number, _TRACE)
    ours = _if(_EQUALS, _MACHINE.audit_architecture, calls + _ALLOW)
    return _LOAD_ARCHITECTURE + ours + _FAIL_AS_UNKNOWN


def install_filter() -> None:
    """From now on, this thread and all that it starts stop for the tracer at each call on files."""
    program = _filter()
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    prctl(38, 1)  # PR_SET_NO_NEW_PRIVS, without which only root may install a filter
    prctl(22, 2, ctypes.addressof(header))  # PR_SET_SECCOMP


class Thread:
    """A thread of the command, which is stopped whenever one of these methods is called."""

    def __init__(self, id: int) -> None:
        self.id = id
        self._registers = (ctypes.c_long * 34)()
        self._vector = (ctypes.c_size_t * 2)(ctypes.addressof(self._registers), 34 * 8)
        self._memory = -1
        self._free_stack = 0
        self.arguments: list[int] = []
        self.is_rewritten = False  # so `end_call` must follow

    def begin_call(self) -> int:
        """Returns the call's number."""
        self._transfer(_GET_REGISTERS)
        registers = self._registers
        self.arguments = [registers[place] for place in _MACHINE.arguments]
        self._free_stack = registers[_MACHINE.stack] - _RED_ZONE
        return registers[_MACHINE.number]

    def end_call(self) -> None:
        """Compiled code counts on a call to leave its arguments' registers as they were."""
        self.is_rewritten = False
        self._transfer(_GET_REGISTERS)
        for place, value in zip(_MACHINE.arguments, self.arguments, strict=True):
            if place != _MACHINE.result:
                self._registers[place] = value
        self._transfer(_SET_REGISTERS)

    def set_argument(self, index: int, value: int) -> None:
        self._registers[_MACHINE.arguments[index]] = value
        self._transfer(_SET_REGISTERS)
        self.is_rewritten = True

    def point_argument_at(self, index: int, data: bytes) -> None:
        self.set_argument(index, self.push(data))

    def push(self, data: bytes) -> int:
        """Returns its address, on the thread's stack."""
        self._free_stack = (self._free_stack - len(data)) & ~15
        self.write(self._free_stack, data)
        return self._free_stack

    def answer(self, result: int) -> None:
        """The kernel skips the call, which returns this. An error is a negative errno."""
        self._registers[_MACHINE.result] = result
        self._change_call(-1)

    def exit_instead(self) -> None:
        self._registers[_MACHINE.arguments[0]] = 0
        self._change_call(NUMBERS["exit_group"])

    def _change_call(self, number: int) -> None:
        if _MACHINE is _MACHINES["aarch64"]:
            value = ctypes.c_int(number)
            vector = (ctypes.c_size_t * 2)(ctypes.addressof(value), ctypes.sizeof(value))
            ptrace(_SET_REGISTERS, self.id, _ARM_CALL_NUMBER, ctypes.addressof(vector))
        else:
            self._registers[_MACHINE.number] = number
        self._transfer(_SET_REGISTERS)

    def _transfer(self, request: int) -> None:
        ptrace(request, self.id, _GENERAL_REGISTERS, ctypes.addressof(self._vector))

    def read(self, address: int, size: int) -> bytes:
        """Fewer bytes where the mapped memory ends."""
        if address <= 0:
            raise OSError(errno.EFAULT, "bad address")
        return os.pread(self._opened_memory(), size, address)

    def write(self, address: int, data: bytes) -> None:
        os.pwrite(self._opened_memory(), data, address)

    def text_at(self, address: int) -> str:
        text, end, _ = self.read(address, 256).partition(b"\0")
        if not end:
            text = self.read(address, _LONGEST_PATH).partition(b"\0")[0]
        return os.fsdecode(text)

    def pointers_at(self, address: int) -> list[int]:
        """Of an array such as `argv`."""
        pointers = []
        while address and (pointer := struct.unpack("P", self.read(address, 8))[0]):
            pointers.append(pointer)
            address += 8
        return pointers

    def _opened_memory(self) -> int:
        if self._memory < 0:
            self._memory = os.open(f"/proc/{self.id}/mem", os.O_RDWR)
        return self._memory

    def close(self) -> None:
        if self._memory >= 0:
            os.close(self._memory)
