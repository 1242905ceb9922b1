"""What the tracer does with each system call that names a file."""

import ctypes
import errno
import os
import socket
import stat
import struct
from collections.abc import Callable
from typing import NamedTuple

from harness.sandbox.kernel import AT_EMPTY_PATH, NUMBERS, WRITING_FLAGS, Thread
from harness.sandbox.overlay import Folder, Lookup, Overlay, Place, Unsafe, Written, fail

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_REMOVEDIR, _AT_SYMLINK_FOLLOW = -100, 0x100, 0x200, 0x400
_RENAME_NOREPLACE = 1
# They have a daemon or another machine do the work, where the tracer cannot follow.
_OUT_OF_REACH = ("docker", "podman", "kubectl", "sbatch", "ssh", "scp", "pdsh")
_LONGEST_SHEBANG = 256
_SHELLS = ("sh", "bash", "dash", "zsh")


class PathArgument(NamedTuple):
    """Which of a call's arguments make up a path."""

    path: int
    descriptor: int | None = None  # of the folder that a relative path starts from
    flags: int | None = None  # of the AT_ kind
    follows_links: bool = True


class Found(NamedTuple):
    place: Place
    is_diverted: bool  # the kernel would find something else


class Calls:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._socket_folders: dict[str, int] = {}
        # In a dry run, programs other than shells succeed without running. This is told of each.
        self.dry_run: Callable[[list[str]], None] | None = None

    def handle(self, thread: Thread) -> None:
        method, *details = _BY_NUMBER[thread.begin_call()]
        self._overlay.acting_thread = thread.id
        try:
            method(self, thread, *details)
        except OSError as error:
            thread.answer(-(error.errno or errno.EIO))

    def _find(self, thread: Thread, at: PathArgument, follow: bool | None = None) -> Found:
        flags = 0 if at.flags is None else thread.arguments[at.flags]
        if follow is None:
            follow = at.follows_links and not flags & _AT_SYMLINK_NOFOLLOW
        descriptor = _AT_FDCWD if at.descriptor is None else _int(thread.arguments[at.descriptor])
        path = thread.text_at(thread.arguments[at.path])
        if not path:
            if not flags & AT_EMPTY_PATH:
                fail(errno.ENOENT)
            path, follow = _link_to(thread, descriptor), True
        return self._look_up(thread, path, follow, descriptor)

    def _look_up(
        self, thread: Thread, path: str, follow: bool, descriptor: int = _AT_FDCWD
    ) -> Found:
        lookup, start, is_diverted = Lookup(self._overlay, thread.id), self._overlay.root, False
        if not path.startswith("/"):
            real = os.readlink(_link_to(thread, descriptor))
            start = lookup.folder(start, real)
            is_diverted = real == start.scratch
        place = lookup.place(start, path, follow)
        if path.endswith("/") and follow and place.kind not in (None, stat.S_IFDIR):
            fail(errno.ENOTDIR)
        entry = place.entry
        is_changed = isinstance(entry, Folder) and entry.scratch is not None
        return Found(place, is_diverted or is_changed or lookup.is_diverted)

    def _redirect(self, thread: Thread, at: PathArgument, location: str) -> None:
        thread.point_argument_at(at.path, os.fsencode(location) + b"\0")

    def read(self, thread: Thread, at: PathArgument) -> None:
        place, is_diverted = self._find(thread, at)
        if is_diverted:
            self._redirect(thread, at, place.location)

    def open(self, thread: Thread, at: PathArgument, flags_index: int | None) -> None:
        flags = os.O_CREAT | os.O_WRONLY | os.O_TRUNC
        if flags_index is not None:
            flags = thread.arguments[flags_index]
        must_be_new = flags & os.O_CREAT and flags & os.O_EXCL
        place, is_diverted = self._find(thread, at, not (must_be_new or flags & os.O_NOFOLLOW))
        location = place.location
        writes = flags & WRITING_FLAGS
        if writes and (place.folder.is_cache or not place.is_shared):
            kind, is_diverted = place.kind, True
            if must_be_new or (kind is None and flags & os.O_CREAT):
                location = self._overlay.for_creating(place)
            elif kind == stat.S_IFREG and not os.access(location, os.W_OK):
                fail(errno.EACCES)
            else:
                location = self._overlay.for_writing(place, keep_content=not flags & os.O_TRUNC)
        elif isinstance(folder := place.entry, Folder) and folder.scratch:
            self._overlay.prepare_listing(folder)
            # `rm -r` and `chmod -R` climb back by "..", and must find the inode that they left.
            if folder.real and folder.first_changed_by == thread.id and _climbs(thread, at):
                location = folder.real
        if is_diverted:
            self._redirect(thread, at, location)

    def change(self, thread: Thread, at: PathArgument) -> None:
        """A file's size, mode, owner, times or attributes."""
        if not thread.arguments[at.path] and at.descriptor is not None:
            self.change_open_file(thread)
            return
        place, _ = self._find(thread, at)
        if place.kind in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK) or _is_ours(place):
            self._redirect(thread, at, self._overlay.for_writing(place))
        else:
            thread.answer(0 if place.kind else -errno.ENOENT)

    def change_open_file(self, thread: Thread) -> None:
        """If the descriptor is of a real file, it is for reading, and the change is dropped."""
        link = _link_to(thread, _int(thread.arguments[0]))
        place = self._look_up(thread, link, follow=True).place
        is_in_scratch = _is_ours(place) and os.path.samefile(link, place.location)
        if not is_in_scratch:
            thread.answer(0)

    def create(self, thread: Thread, at: PathArgument) -> None:
        self._redirect(
            thread, at, self._overlay.for_creating(self._find(thread, at, follow=False).place)
        )

    def make_folder(self, thread: Thread, at: PathArgument) -> None:
        mode = thread.arguments[at.path + 1] & 0o7777
        self._overlay.make_folder(self._find(thread, at, follow=False).place, mode)
        thread.answer(0)

    def remove(self, thread: Thread, at: PathArgument, is_folder: bool | None) -> None:
        if is_folder is None:
            is_folder = bool(thread.arguments[2] & _AT_REMOVEDIR)
        self._overlay.remove(self._find(thread, at, follow=False).place, is_folder)
        thread.answer(0)

    def rename(
        self, thread: Thread, old_at: PathArgument, new_at: PathArgument, has_flags: bool = False
    ) -> None:
        old, new = (self._find(thread, at, follow=False).place for at in (old_at, new_at))
        flags = _int(thread.arguments[4]) if has_flags else 0
        if flags & ~_RENAME_NOREPLACE:
            fail(errno.EINVAL)  # as from a file system that cannot swap two files
        if flags and old.kind and new.kind:
            fail(errno.EEXIST)
        self._overlay.rename(old, new)
        thread.answer(0)

    def link(self, thread: Thread, old_at: PathArgument, new_at: PathArgument) -> None:
        """To a copy, or a write through the new name would change the real file."""
        follow = old_at.flags is not None and thread.arguments[old_at.flags] & _AT_SYMLINK_FOLLOW
        old = self._find(thread, old_at, bool(follow)).place
        new = self._find(thread, new_at, follow=False).place
        self._redirect(thread, old_at, self._overlay.for_writing(old))
        self._redirect(thread, new_at, self._overlay.for_creating(new))

    def change_directory(self, thread: Thread, at: PathArgument) -> None:
        """Into the real folder where there is one, so that /proc shows the usual path."""
        place, is_diverted = self._find(thread, at)
        folder = self._overlay.folder_at(place)
        if is_diverted:
            self._redirect(thread, at, str(folder.scratch if folder.is_moved else folder.real))

    def get_directory(self, thread: Thread) -> None:
        real = os.readlink(_link_to(thread, _AT_FDCWD))
        folder = Lookup(self._overlay, thread.id).folder(self._overlay.root, real)
        if real == folder.scratch:
            path = os.fsencode(folder.path) + b"\0"
            if len(path) > thread.arguments[1]:
                fail(errno.ERANGE)
            thread.write(thread.arguments[0], path)
            thread.answer(len(path))

    def execute(self, thread: Thread, at: PathArgument) -> None:
        place, is_diverted = self._find(thread, at)
        if place.kind is not None:
            pointers = thread.pointers_at(thread.arguments[at.path + 1])
            words = list(map(thread.text_at, pointers)) or [place.name]
            name = os.path.basename(words[0])
            if self.dry_run and name not in _SHELLS and not name.endswith(".sh"):
                self.dry_run([place.location, *words])
                thread.exit_instead()
                return
            if name in _OUT_OF_REACH:
                raise Unsafe(
                    f"it was about to run {place.path}, whose writes cannot be kept from your "
                    f"files: run shardcheck where the training runs, without {name}"
                )
            if self._start_interpreter(thread, at, Found(place, is_diverted)):
                return
        if is_diverted:
            self._redirect(thread, at, place.location)

    def _start_interpreter(self, thread: Thread, at: PathArgument, script: Found) -> bool:
        """Of a `#!`. The kernel would seek it in the real files, and give it our copy's path."""
        location, path = script.place.location, thread.arguments[at.path]
        if script.place.kind != stat.S_IFREG or not os.access(location, os.R_OK | os.X_OK):
            return False
        with open(location, "rb") as file:
            line = file.readline(_LONGEST_SHEBANG)
        words = line[2:].strip().split(maxsplit=1)
        if not (line.startswith(b"#!") and words and thread.text_at(path)):
            return False
        interpreter = self._look_up(thread, os.fsdecode(words[0]), follow=True)
        if not (script.is_diverted or interpreter.is_diverted):
            return False
        pointers = [thread.push(word + b"\0") for word in words]
        pointers += [path, *thread.pointers_at(thread.arguments[at.path + 1])[1:], 0]
        thread.point_argument_at(at.path + 1, struct.pack(f"{len(pointers)}P", *pointers))
        self._redirect(thread, at, interpreter.place.location)
        return True

    def use_socket(self, thread: Thread, binds: bool) -> None:
        address = thread.read(thread.arguments[1], min(_int(thread.arguments[2]), 128))
        family, path = address[:2], os.fsdecode(address[2:].partition(b"\0")[0])
        if family != struct.pack("H", socket.AF_UNIX):
            if self.dry_run and not binds:
                fail(errno.ENETUNREACH)
        elif path:  # or else the socket is no file
            place, is_diverted = self._look_up(thread, path, follow=not binds)
            if binds and place.kind:
                fail(errno.EADDRINUSE)
            if binds or is_diverted:
                location = self._overlay.for_creating(place) if binds else place.location
                address = family + os.fsencode(self._shortened(location)) + b"\0"
                thread.point_argument_at(1, address)
                thread.set_argument(2, len(address))

    def _shortened(self, location: str) -> str:
        """A socket's path has at most 107 bytes, which a scratch folder's alone may exceed."""
        folder, name = os.path.split(location)
        if folder not in self._socket_folders:
            self._socket_folders[folder] = os.open(folder, os.O_PATH)
        return f"/proc/{os.getpid()}/fd/{self._socket_folders[folder]}/{name}"

    def forget_socket_folders(self) -> None:
        """After the scratch folders have been made anew."""
        while self._socket_folders:
            os.close(self._socket_folders.popitem()[1])

    def refuse_container(self, thread: Thread) -> None:
        program = os.readlink(f"/proc/{thread.id}/exe")
        raise Unsafe(
            f"{program} was about to start a container, whose writes cannot be kept from your "
            "files: run shardcheck inside the container"
        )


def _climbs(thread: Thread, at: PathArgument) -> bool:
    if at.descriptor is None or _int(thread.arguments[at.descriptor]) == _AT_FDCWD:
        return False
    return thread.text_at(thread.arguments[at.path]) == ".."


def _is_ours(place: Place) -> bool:
    entry = place.entry
    is_changed_folder = isinstance(entry, Folder) and entry.scratch is not None
    return place.is_shared or is_changed_folder or entry is Written.IN_SCRATCH


def _int(register: int) -> int:
    return ctypes.c_int(register).value


def _link_to(thread: Thread, descriptor: int) -> str:
    return f"/proc/{thread.id}/" + ("cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}")


_FIRST, _SECOND = PathArgument(0), PathArgument(1)
_LINK_ITSELF = PathArgument(0, follows_links=False)
_AT, _SECOND_AT = PathArgument(1, descriptor=0), PathArgument(3, descriptor=2)
# By the names of the calls, a method and the arguments that follow the thread.
_METHODS: dict[str, tuple] = {
    "open": (Calls.open, _FIRST, 1),
    "creat": (Calls.open, _FIRST, None),
    "openat": (Calls.open, _AT, 2),
    "stat statfs access getxattr listxattr": (Calls.read, _FIRST),
    "lstat readlink lgetxattr llistxattr": (Calls.read, _LINK_ITSELF),
    "newfstatat faccessat2": (Calls.read, _AT._replace(flags=3)),
    "statx": (Calls.read, _AT._replace(flags=2)),
    "faccessat": (Calls.read, _AT),
    "readlinkat": (Calls.read, _AT._replace(follows_links=False)),
    "inotify_add_watch": (Calls.read, _SECOND),
    "truncate chmod chown utime utimes setxattr removexattr": (Calls.change, _FIRST),
    "lchown lsetxattr lremovexattr": (Calls.change, _LINK_ITSELF),
    "fchmodat futimesat": (Calls.change, _AT),
    "fchownat": (Calls.change, _AT._replace(flags=4)),
    "utimensat": (Calls.change, _AT._replace(flags=3)),
    "fchmod fchown fsetxattr fremovexattr": (Calls.change_open_file,),
    "mknod": (Calls.create, _FIRST),
    "mknodat": (Calls.create, _AT),
    "symlink": (Calls.create, _SECOND),
    "symlinkat": (Calls.create, PathArgument(2, descriptor=1)),
    "mkdir": (Calls.make_folder, _FIRST),
    "mkdirat": (Calls.make_folder, _AT),
    "rmdir": (Calls.remove, _FIRST, True),
    "unlink": (Calls.remove, _FIRST, False),
    "unlinkat": (Calls.remove, _AT, None),
    "rename": (Calls.rename, _FIRST, _SECOND),
    "renameat": (Calls.rename, _AT, _SECOND_AT),
    "renameat2": (Calls.rename, _AT, _SECOND_AT, True),
    "link": (Calls.link, _FIRST, _SECOND),
    "linkat": (Calls.link, _AT._replace(flags=4), _SECOND_AT),
    "chdir": (Calls.change_directory, _FIRST),
    "getcwd": (Calls.get_directory,),
    "execve": (Calls.execute, _FIRST),
    "execveat": (Calls.execute, _AT._replace(flags=4)),
    "bind": (Calls.use_socket, True),
    "connect": (Calls.use_socket, False),
    "mount move_mount chroot pivot_root setns": (Calls.refuse_container,),
}
_BY_NUMBER = {
    NUMBERS[name]: method
    for names, method in _METHODS.items()
    for name in names.split()
    if name in NUMBERS
}
