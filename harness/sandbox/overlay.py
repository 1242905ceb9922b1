"""The tree of files that a command sees: the real one, with the command's changes laid over it.

Each folder that the command has changed has a numbered scratch folder, which holds the files that
it wrote there. A real file is copied only when the command writes into it. Deleting and renaming
change nothing but this tree, so rotating large checkpoints costs no time and no space.

Methods raise the `OSError` that the kernel would have given the command.
"""

import contextlib
import enum
import errno
import os
import pickle
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterator
from typing import NamedTuple, NoReturn

from harness.sandbox import libraries
from harness.sandbox.caches import is_bookkeeping, is_compile_cache, is_hub_repository

SHARED_MEMORY = "/dev/shm"
_MOST_LINKS = 40
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class Unsafe(Exception):
    """The command must be stopped before this call. The message says why."""


class Written(enum.Enum):
    IN_SCRATCH = enum.auto()  # the scratch folder has this file, or else there is none


class Folder:
    def __init__(self, parent: "Folder | None", name: str, real: str | None) -> None:
        self.parent, self.name = parent or self, name
        self.real = real  # where its unchanged files lie; None if the command made it
        self.scratch: str | None = None  # set once it has been changed
        self.is_moved = real is None
        self.is_shared = False  # writes go to the real folder
        # In a cache, only new names are really written to. These are the ones so far.
        self.is_cache, self.added = False, set[str]()
        self.first_changed_by = 0  # a thread's id
        # A string is the real path of a file that was renamed to this name.
        self.entries: dict[str, Folder | str | Written] = {}
        self.placeholders: set[str] = set()  # in `scratch`, only so that it can be listed

    @property
    def path(self) -> str:
        return "/" if self.parent is self else os.path.join(self.parent.path, self.name)

    def contents(self) -> dict[str, int]:
        """Each name in it, with the type of what bears it."""
        names = set(self.entries) - {""}
        for location in filter(None, (self.real, self.scratch)):
            names.update(os.listdir(location))
        return {name: kind for name in names if (kind := Place(self, name).kind)}


class Place(NamedTuple):
    folder: Folder
    name: str

    @property
    def path(self) -> str:
        return os.path.join(self.folder.path, self.name)

    @property
    def entry(self) -> Folder | str | Written | None:
        """None for what is as it really is."""
        folder = self.folder
        return folder.entries.get(self.name, None if folder.real else Written.IN_SCRATCH)

    @property
    def is_shared(self) -> bool:
        """Whether what is here, or would be made here, is really changed."""
        entry = self.entry
        return entry.is_shared if isinstance(entry, Folder) else self.has_a_shared_name

    @property
    def has_a_shared_name(self) -> bool:
        """Whether this name is really added, removed or renamed."""
        folder = self.folder
        if not folder.is_cache or self.name in folder.added:
            return folder.is_shared or folder.is_cache
        return self.entry is None and (self.kind is None or is_bookkeeping(self.path))

    @property
    def location(self) -> str:
        """The real path that shows what the command should see here."""
        entry = self.entry
        if entry is None:
            return f"{self.folder.real}/{self.name}".replace("//", "/")
        if isinstance(entry, Folder):
            return entry.scratch or str(entry.real)
        return f"{self.folder.scratch}/{self.name}" if entry is Written.IN_SCRATCH else entry

    @property
    def kind(self) -> int | None:
        """Its type, as `stat.S_IFMT` has it, or None if there is nothing."""
        try:
            return stat.S_IFMT(os.lstat(self.location).st_mode)
        except FileNotFoundError:
            return None


def fail(code: int) -> NoReturn:
    raise OSError(code, os.strerror(code))


class Lookup:
    """Follows one path of one thread through the tree."""

    def __init__(self, overlay: "Overlay", thread: int) -> None:
        self._overlay, self._thread, self._links = overlay, thread, 0
        self.is_diverted = False  # the kernel would not find the same by itself
        self._is_personal = False  # it led through /proc, where paths differ by the process

    def place(self, start: Folder, path: str, follow: bool) -> Place:
        head, slash, name = (path.rstrip("/") or "/").rpartition("/")
        folder = self.folder(start, head + slash)
        if name in ("", ".", ".."):
            folder = self._enter(folder, name)
            return Place(folder.parent, folder.name)
        place = Place(folder, name)
        entry = place.entry
        if isinstance(entry, Folder):
            self.is_diverted |= entry.is_moved
            return Place(entry.parent, entry.name)
        self.is_diverted |= entry is not None
        if follow and (target := self._link_target(place)):
            return self.place(folder, target, follow)
        return place

    def folder(self, start: Folder, path: str) -> Folder:
        known = self._overlay.known_folders
        if (start, path) in known:
            folder, is_diverted = known[start, path]
            self.is_diverted |= is_diverted
            return folder
        was_diverted, self.is_diverted = self.is_diverted, False
        folder = self._overlay.root if path.startswith("/") else start
        for name in path.split("/"):
            folder = self._enter(folder, name)
        if not self._is_personal:
            known[start, path] = folder, self.is_diverted
        self.is_diverted |= was_diverted
        return folder

    def _enter(self, folder: Folder, name: str) -> Folder:
        if name in ("", "."):
            return folder
        if name == "..":
            return folder.parent
        return self._overlay.folder_at(self.place(folder, name, follow=True))

    def _link_target(self, place: Place) -> str | None:
        location = place.location
        try:
            target = os.readlink(location)
        except OSError:
            return None
        self._links += 1
        if self._links > _MOST_LINKS:
            fail(errno.ELOOP)
        if location.startswith("/proc/"):
            self._is_personal = True
            if location in ("/proc/self", "/proc/thread-self"):
                return str(self._thread)
            # Only the kernel can follow the link to a pipe, a socket or a file without a name.
            if ":" in target.partition("/")[0] or target.endswith(" (deleted)"):
                return None
        return target


class Overlay:
    def __init__(self, scratch: str, shared: str, caches: Collection[str]) -> None:
        """Writes below `shared`, where `scratch` lies, are real. The `caches` may only grow."""
        self._scratch, self._shared = scratch, {shared, "/proc", "/sys", "/dev"}
        self._caches = caches
        self._memory_scratch: str | None = None
        self._count = self.acting_thread = 0
        self.root = Folder(None, "", "/")
        self.root.entries[""] = self.root
        self.known_folders: dict[tuple[Folder, str], tuple[Folder, bool]] = {}
        self._scratch_folders: list[str] = []
        self._marked = b""

    def mark(self) -> None:
        """Keeps a copy of the tree and of the written files, for `rewind`."""
        self._marked = pickle.dumps((self.root, self._scratch_folders))
        for folder in self._scratch_folders:
            shutil.copytree(folder, f"{folder}.marked", symlinks=True)

    def rewind(self) -> None:
        """Undoes each change since `mark`, other than those to caches, which were real."""
        for folder in self._scratch_folders:
            shutil.rmtree(folder)
        self.root, self._scratch_folders = pickle.loads(self._marked)
        self.known_folders.clear()
        for folder in self._scratch_folders:
            shutil.copytree(f"{folder}.marked", folder, symlinks=True)

    def folder_at(self, place: Place) -> Folder:
        if isinstance(entry := place.entry, Folder):
            return entry
        location = place.location
        if not stat.S_ISDIR(os.stat(location).st_mode):
            fail(errno.ENOTDIR)
        folder = place.folder.entries[place.name] = Folder(place.folder, place.name, location)
        folder.is_shared = self._is_shared(place, location)
        folder.is_cache = not folder.is_shared and self._is_cache(place.folder, location)
        return folder

    def _is_shared(self, place: Place, path: str) -> bool:
        parent = place.folder
        if parent.is_moved or path == SHARED_MEMORY:
            return False
        is_ours = path in self._shared or path == self._memory_scratch
        return parent.is_shared or place.name in parent.added or is_ours or is_compile_cache(path)

    def _is_cache(self, parent: Folder, path: str) -> bool:
        if parent.is_moved:
            return False
        return parent.is_cache or path in self._caches or is_hub_repository(path)

    def scratch_of(self, folder: Folder) -> str:
        if folder.scratch is None:
            if libraries.is_in_a_library(f"{folder.path}/"):
                os.close(os.open(f"{self._scratch}/{libraries.CHANGED}", os.O_CREAT, 0o600))
            self._count += 1
            home, name = self._scratch_home(folder), str(self._count)
            with _room_for(folder.path):
                os.mkdir(f"{home}/{name}")
            folder.scratch, folder.first_changed_by = f"{home}/{name}", self.acting_thread
            self._scratch_folders.append(folder.scratch)
            if folder.real:
                real = os.stat(folder.real)
                os.chmod(folder.scratch, real.st_mode | stat.S_IRWXU)
                os.utime(folder.scratch, ns=(real.st_atime_ns, real.st_mtime_ns))
            # So a descriptor or a working directory in the scratch folder leads back here.
            Lookup(self, 0).folder(self.root, home).entries[name] = folder
        return folder.scratch

    def _scratch_home(self, folder: Folder) -> str:
        """NCCL and data loaders need their shared memory to be memory, and not a disk."""
        if not f"{folder.path}/".startswith(f"{SHARED_MEMORY}/"):
            return self._scratch
        if self._memory_scratch is None:
            self._memory_scratch = tempfile.mkdtemp(prefix="shardcheck-", dir=SHARED_MEMORY)
            os.symlink(self._memory_scratch, f"{self._scratch}/memory")
        return self._memory_scratch

    def prepare_listing(self, folder: Folder) -> None:
        """The kernel lists the scratch folder, so it needs an entry of each name and type."""
        for name, kind in folder.contents().items():
            if name in folder.placeholders or Place(folder, name).entry is Written.IN_SCRATCH:
                continue
            placeholder = f"{folder.scratch}/{name}"
            with _room_for(folder.path), _times_kept(str(folder.scratch)):
                if kind == stat.S_IFDIR:
                    os.mkdir(placeholder)
                elif kind == stat.S_IFLNK:
                    os.symlink("placeholder", placeholder)
                else:
                    os.close(os.open(placeholder, os.O_CREAT, 0o600))
            folder.placeholders.add(name)

    def for_writing(self, place: Place, keep_content: bool = True) -> str:
        """The path at which the command may change what is there."""
        kind, location = place.kind, place.location
        if kind is None:
            fail(errno.ENOENT)
        if kind == stat.S_IFDIR:
            folder = self.folder_at(place)
            return location if folder.is_shared else self.scratch_of(folder)
        if place.is_shared or place.entry is Written.IN_SCRATCH:
            return location
        if kind not in (stat.S_IFREG, stat.S_IFLNK):  # a device or a pipe, which stores nothing
            return location
        scratch = self.scratch_of(place.folder)
        copy = f"{scratch}/{place.name}"
        with _room_for(place.path), _times_kept(scratch):
            self._drop_placeholder(place)
            if keep_content:
                shutil.copy2(location, copy, follow_symlinks=False)
            else:
                os.close(os.open(copy, os.O_CREAT, stat.S_IMODE(os.stat(location).st_mode)))
        place.folder.entries[place.name] = Written.IN_SCRATCH
        return copy

    def for_creating(self, place: Place) -> str:
        """The path at which the command may make a new file."""
        if place.kind is not None:
            fail(errno.EEXIST)
        self._claim(place)
        return place.location

    def _claim(self, place: Place) -> None:
        """The name is about to be given to a file of the command's."""
        if place.has_a_shared_name:
            place.folder.added.add(place.name)
        else:
            self._set(place, Written.IN_SCRATCH)

    def make_folder(self, place: Place, mode: int) -> None:
        if place.kind is not None:
            fail(errno.EEXIST)
        path = place.path
        if place.has_a_shared_name:
            os.mkdir(self.for_creating(place), mode)
            return
        leads_to_a_cache = any(f"{cache}/".startswith(f"{path}/") for cache in self._caches)
        is_untouched = place.entry is None and not place.folder.is_moved
        if is_untouched and (leads_to_a_cache or is_hub_repository(path) or is_compile_cache(path)):
            os.mkdir(place.location, mode)
            return
        folder = Folder(place.folder, place.name, None)
        self._set(place, folder)
        os.chmod(self.scratch_of(folder), mode & ~_UMASK | stat.S_IRWXU)

    def remove(self, place: Place, is_folder: bool) -> None:
        kind = place.kind
        if kind is None:
            fail(errno.ENOENT)
        if is_folder != (kind == stat.S_IFDIR):
            fail(errno.ENOTDIR if is_folder else errno.EISDIR)
        if kind != stat.S_IFREG:
            self.known_folders.clear()
        if place.has_a_shared_name:
            (os.rmdir if is_folder else os.unlink)(place.location)
            self._forget(place)
        elif is_folder and self.folder_at(place).contents():
            fail(errno.ENOTEMPTY)
        elif place.entry is Written.IN_SCRATCH:
            os.unlink(place.location)
        else:
            self._set(place, Written.IN_SCRATCH)

    def rename(self, old: Place, new: Place) -> None:
        kind = old.kind
        if kind is None:
            fail(errno.ENOENT)
        if old == new:
            return
        if kind != stat.S_IFREG or new.kind == stat.S_IFLNK:
            self.known_folders.clear()
        if old.has_a_shared_name and new.has_a_shared_name:
            os.rename(old.location, new.location)
            new.folder.added.add(new.name)
            for place in (old, new):
                self._forget(place)
            return
        is_folder = kind == stat.S_IFDIR
        leaves_or_enters_a_cache = old.has_a_shared_name or new.has_a_shared_name
        if is_folder and leaves_or_enters_a_cache:
            fail(errno.EXDEV)  # so the caller copies it
        if is_folder and new.path.startswith(f"{old.path}/"):
            fail(errno.EINVAL)
        for place in (old, new):
            _require_permission(place.folder)
        if is_folder or not (leaves_or_enters_a_cache or old.entry is Written.IN_SCRATCH):
            self._rename_in_the_tree(old, new, is_folder)
            return
        if new.kind == stat.S_IFDIR:
            fail(errno.EISDIR)
        source = self.for_writing(old)
        if kind not in (stat.S_IFREG, stat.S_IFLNK) and old.entry is not Written.IN_SCRATCH:
            fail(errno.EXDEV)  # a real pipe or socket must stay where it is
        self._claim(new)
        with _room_for(new.path):
            _move(source, new.location)
        if old.has_a_shared_name:
            self._forget(old)

    def _rename_in_the_tree(self, old: Place, new: Place, is_folder: bool) -> None:
        entry = self.folder_at(old) if is_folder else old.location
        if new.kind is not None:
            self.remove(new, is_folder)
        self._set(old, Written.IN_SCRATCH)
        self._set(new, entry)
        if isinstance(entry, Folder):
            entry.parent, entry.name = new
            self._mark_moved(entry)

    def _mark_moved(self, folder: Folder) -> None:
        """A descriptor of the real folder would lead back to its old name."""
        folder.is_moved, folder.is_shared, folder.is_cache = True, False, False
        self.scratch_of(folder)
        for name, kind in folder.contents().items():
            if kind == stat.S_IFDIR:
                self._mark_moved(self.folder_at(Place(folder, name)))

    def _set(self, place: Place, entry: Folder | str | Written) -> None:
        _require_permission(place.folder)
        os.utime(self.scratch_of(place.folder))
        self._drop_placeholder(place)
        place.folder.entries[place.name] = entry

    def _forget(self, place: Place) -> None:
        """What bore this name has really changed."""
        place.folder.entries.pop(place.name, None)
        self._drop_placeholder(place)

    def _drop_placeholder(self, place: Place) -> None:
        if place.name in place.folder.placeholders:
            place.folder.placeholders.remove(place.name)
            path = f"{place.folder.scratch}/{place.name}"
            (os.rmdir if os.path.isdir(path) else os.unlink)(path)

    def written(self, folder: Folder | None = None) -> Iterator[tuple[str, str]]:
        """Each file that the command has written or renamed: its path for the command, and ours."""
        folder = folder or self.root
        names = {*folder.entries, *(os.listdir(folder.scratch) if folder.scratch else ())} - {""}
        for place in (Place(folder, name) for name in sorted(names)):
            if isinstance(entry := place.entry, Folder):
                if entry.parent is folder:  # and not one of the ways back from a scratch folder
                    yield from self.written(entry)
            elif entry is not None and place.kind in (stat.S_IFREG, stat.S_IFLNK):
                yield place.path, place.location


def _require_permission(folder: Folder) -> None:
    """What would really fail must fail here too, as libraries then write elsewhere."""
    if folder.real and not os.access(folder.real, os.W_OK):
        fail(errno.EACCES)


def _move(source: str, target: str) -> None:
    """Not `shutil.move`, which would follow a target that is a link, into a real folder."""
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # Under another name first, so that a cache never holds half a file.
        partial = f"{target}.{os.getpid()}.partial"
        shutil.copy2(source, partial, follow_symlinks=False)
        os.rename(partial, target)
        os.unlink(source)


@contextlib.contextmanager
def _times_kept(folder: str) -> Iterator[None]:
    """A script may take the newest folder for its latest checkpoint."""
    before = os.stat(folder)
    yield
    os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))


@contextlib.contextmanager
def _room_for(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise Unsafe(
            f"it was about to write to {path}, and the disk for its private copy is full: "
            "make room, or set TMPDIR"
        ) from None


_UMASK = os.umask(0o077)
os.umask(_UMASK)
