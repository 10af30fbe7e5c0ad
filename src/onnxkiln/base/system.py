"""Every call that differs between operating systems. Only the Linux branches have been run."""

import ctypes
import mmap
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

if sys.platform != "win32":
    import fcntl

RENAMES_OPEN_FOLDERS = sys.platform != "win32"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Usage(NamedTuple):
    cpu_ticks: int
    private_bytes: int


def user_cache_folder() -> Path:
    """The platform's usual place. Importing platformdirs would add a fifth to a warm start."""
    if sys.platform == "win32":
        folder = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        folder = "~/Library/Caches"
    else:
        folder = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    try:
        return Path(folder).expanduser()
    except RuntimeError:  # A user with no home, as in some containers.
        return Path("/nonexistent")


def is_trusted(status: os.stat_result) -> bool:
    """Say whether this user or root owns a file, and strangers cannot change it."""
    if sys.platform == "win32":
        return True
    return not owned_by_stranger(status) and not status.st_mode & stat.S_IWOTH


def owned_by_stranger(status: os.stat_result) -> bool:
    return sys.platform != "win32" and status.st_uid not in (0, os.geteuid())


def map_file(path: Path) -> memoryview:
    """Map a file read-only. The mapping ends when the last view of it is dropped."""
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size == 0:
            return memoryview(b"")
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    is_folder = path.is_dir()
    if sys.platform == "win32" and is_folder:
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not is_folder:  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def hold(path: Path) -> int:
    """Mark a file as in use, until the returned descriptor is closed or the process ends."""
    descriptor = os.open(path, os.O_RDONLY)
    if sys.platform != "win32":
        with suppress(OSError):  # A file system without locks.
            fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


@contextmanager
def unless_held(path: Path) -> Iterator[None]:
    """Keep `hold` waiting for the block, or raise BlockingIOError if the file is held.

    Windows needs no lock: it refuses to rename a folder that has an open file in it.
    """
    if sys.platform == "win32":
        yield
        return
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def after_fork(callback: Callable[[], None]) -> None:
    """Call this in every forked child, where there is such a thing."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=callback)


def python_executable() -> str | None:
    """Find the interpreter. Servers that embed Python put themselves in `sys.executable`."""
    if getattr(sys, "frozen", False):
        return None
    if Path(sys.executable or "").name.lower().startswith("python"):
        return sys.executable
    names = ("bin/python{}.{}".format(*sys.version_info), "python.exe", "Scripts/python.exe")
    found = (Path(sys.exec_prefix, name) for name in names)
    return next((str(path) for path in found if path.exists()), sys.executable or None)


def become_expendable() -> None:
    """Die with the parent, and be the first to go when memory runs out."""
    if sys.platform == "linux":
        import ctypes
        import signal

        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, ctypes.c_ulong(signal.SIGKILL))
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


def return_freed_memory() -> None:
    """Hand the C heap's free pages back, so that one phase's peak does not add to the next."""
    if sys.platform == "linux":
        with suppress(AttributeError):  # Only glibc has it.
            ctypes.CDLL(None).malloc_trim(0)


def keep_heap_small() -> None:
    """For a process of our own. glibc would keep up to 64 MiB of freed tensors in each heap."""
    if sys.platform == "linux":
        with suppress(AttributeError):
            for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
                ctypes.CDLL(None).mallopt(setting, 4 << 20)


def usage_of(pid: int) -> Usage | None:
    """Read what another process has used, where the system tells."""
    try:
        after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        resident, shared = map(int, Path(f"/proc/{pid}/statm").read_text().split()[1:3])
        return Usage(sum(map(int, after_name[11:15])), (resident - shared) * mmap.PAGESIZE)
    except (OSError, ValueError):
        return None


def total_memory() -> int | None:
    """The machine's memory, or a cgroup's limit if that is lower."""
    if sys.platform == "win32":
        return None
    sizes = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for folder in cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                sizes.append(int((folder / name).read_bytes()))
    return min(sizes)


def cgroups(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it. The limits of each one apply.

    A container may see its own cgroup at the top, and then the others do not exist.
    """
    try:
        lines = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    except OSError:
        return
    for _, controllers, own in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):  # Version 2, or version 1.
            top, path = root / "sys/fs/cgroup" / (controllers and controller), Path(own.lstrip("/"))
            yield from (top / each for each in (path, *path.parents) if ".." not in each.parts)


def sysctl(name: str) -> str:
    """One of macOS's facts about the machine that are text, or "" if it has no such fact."""
    text = ctypes.create_string_buffer(1024)
    size = ctypes.c_size_t(len(text))
    ctypes.CDLL(None).sysctlbyname(name.encode(), text, ctypes.byref(size), None, ctypes.c_size_t())
    return text.value.decode()


def c_function(name: str) -> int:
    """The address of a function of the C library or its maths library."""
    return ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value or 0


def protect(address: int, length: int, rights: int) -> None:
    """Set what may be done with whole pages of memory, as `mmap.PROT_*` flags."""
    mprotect = ctypes.CDLL(None, use_errno=True).mprotect
    if mprotect(ctypes.c_void_p(address), ctypes.c_size_t(length), rights):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def flush_instructions(address: int, length: int) -> None:
    """Have the cores fetch code that was just written. Arm's instruction caches do not notice."""
    start = ctypes.c_void_p(address)
    if sys.platform == "darwin":
        ctypes.CDLL(None).sys_icache_invalidate(start, ctypes.c_size_t(length))
    elif sys.platform == "linux" and os.uname().machine == "aarch64":
        # Without libgcc there is still the kernel, which flushes a page that becomes executable.
        with suppress(OSError):
            ctypes.CDLL("libgcc_s.so.1")["__clear_cache"](start, ctypes.c_void_p(address + length))


def utf8_path(path: Path | str) -> str:
    """Spell a path for a library or a process that encodes it as UTF-8, whatever our locale."""
    return os.fsencode(path).decode(errors="surrogateescape")


def local_name(name: str) -> str:
    """Spell a file's name, such as one that a model holds, so that an ASCII locale can open it."""
    try:
        return os.fsdecode(os.fsencode(name))
    except UnicodeEncodeError:
        return os.fsdecode(name.encode(errors="surrogateescape"))
